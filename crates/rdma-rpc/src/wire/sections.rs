//! A status as a section of a record. A fault in one fails only its call.

use bytes::{Buf, BufMut, Bytes};

use crate::{Code, Status, metadata::MetadataMap};

/// The code and two lengths.
const STATUS_OVERHEAD: usize = 9;

fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

fn take_counted(bytes: &mut Bytes) -> Option<Bytes> {
    let len = bytes.try_get_u32_le().ok()?;
    (len as usize <= bytes.len()).then(|| bytes.split_to(len as usize))
}

pub(crate) fn malformed(what: &str) -> Status {
    Status::internal(format!("the peer sent malformed metadata: {what}"))
}

/// A status whose code is `Ok` carries the trailers of a clean end.
pub(crate) fn encode_status(status: &Status, limit: usize) -> Result<Bytes, Status> {
    let (message, details) = (status.message().as_bytes(), status.details());
    let size = STATUS_OVERHEAD + message.len() + details.len() + status.metadata().size();
    if size > limit {
        let what = format!("a status ({}) with trailers", status.code());
        return Err(Status::over_limit(&what, size, "max_metadata", limit));
    }
    let mut out = Vec::with_capacity(size);
    out.put_u8(status.code() as u8);
    put_counted(&mut out, message);
    put_counted(&mut out, details);
    out.put_slice(status.metadata().encoded(limit)?);
    Ok(out.into())
}

/// The trailers of a clean end, or the error.
pub(crate) fn decode_status(mut bytes: Bytes, limit: usize) -> Result<MetadataMap, Status> {
    let mut fields = || {
        let code = Code::from_i32(bytes.try_get_u8().ok()?.into());
        Some((code, take_counted(&mut bytes)?, take_counted(&mut bytes)?))
    };
    let (code, message, details) = fields().ok_or_else(|| malformed("a status is cut short"))?;
    let trailers = MetadataMap::decode(bytes, limit)?;
    if code == Code::Ok {
        return Ok(trailers);
    }
    let mut status = Status::with_details(code, String::from_utf8_lossy(&message), details);
    *status.metadata_mut() = trailers;
    Err(status)
}
