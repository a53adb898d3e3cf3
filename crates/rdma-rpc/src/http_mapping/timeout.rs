//! The `grpc-timeout` header: up to eight digits and a unit.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use crate::Status;

const NAME: &str = "grpc-timeout";
const LIMIT: u32 = 100_000_000;
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

/// The timeout in these headers, if they have one.
pub fn read(headers: &HeaderMap) -> Result<Option<Duration>, Status> {
    let Some(value) = super::headers::find(headers, NAME) else {
        return Ok(None);
    };
    let text = value.to_str().unwrap_or_default();
    let timeout = UNITS.iter().find_map(|&(letter, unit)| {
        let count: u32 = text.strip_suffix(letter)?.parse().ok()?;
        (count < LIMIT).then(|| unit * count)
    });
    timeout.map(Some).ok_or_else(|| {
        Status::internal(format!(
            "the {NAME} {value:?} is not up to 8 digits and one of H, M, S, m, u and n"
        ))
    })
}

/// Writes `timeout` in the finest unit that fits.
pub fn write(headers: &mut HeaderMap, timeout: Duration) {
    let value = UNITS.iter().find_map(|(letter, unit)| {
        let count = timeout.as_nanos() / unit.as_nanos();
        (count < LIMIT.into()).then(|| HeaderValue::try_from(format!("{count}{letter}")).ok())?
    });
    if let Some(value) = value {
        headers.insert(NAME, value);
    }
}
