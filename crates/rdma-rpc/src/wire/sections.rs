//! Metadata and statuses as sections of a record. A fault in one fails only its call.

use bytes::{Buf, BufMut, Bytes};

use crate::{
    Code, Status,
    metadata::{ENTRY_OVERHEAD, MetadataMap, check_entry},
};

/// The code and two lengths.
const STATUS_OVERHEAD: usize = 9;

fn over_limit(what: &str, size: usize, limit: usize) -> Result<(), Status> {
    match size > limit {
        true => Err(Status::over_limit(what, size, "max_metadata", limit)),
        false => Ok(()),
    }
}

fn put_entries(out: &mut Vec<u8>, metadata: &MetadataMap) -> Result<(), Status> {
    for (key, value) in metadata.iter() {
        check_entry(key, value.as_bytes()).map_err(Status::invalid_argument)?;
        out.put_u8(key.len() as u8);
        out.put_slice(key.as_bytes());
        put_counted(out, value.as_bytes());
    }
    Ok(())
}

fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

fn take(bytes: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= bytes.len()).then(|| bytes.split_to(len))
}

fn take_counted(bytes: &mut Bytes) -> Option<Bytes> {
    let len = bytes.try_get_u32_le().ok()?;
    take(bytes, len as usize)
}

fn malformed(what: &str) -> Status {
    Status::internal(format!("the peer sent malformed metadata: {what}"))
}

pub(crate) fn encode_metadata(metadata: &MetadataMap, limit: usize) -> Result<Bytes, Status> {
    let size = metadata.size();
    over_limit("metadata", size, limit)?;
    let mut out = Vec::with_capacity(size);
    put_entries(&mut out, metadata)?;
    Ok(out.into())
}

pub(crate) fn decode_metadata(mut bytes: Bytes, limit: usize) -> Result<MetadataMap, Status> {
    let mut metadata = MetadataMap::new();
    let mut size = 0;
    while let Ok(len) = bytes.try_get_u8() {
        let entry = take(&mut bytes, len.into()).zip(take_counted(&mut bytes));
        let (key, value) = entry.ok_or_else(|| malformed("an entry is cut short"))?;
        size += key.len() + value.len() + ENTRY_OVERHEAD;
        over_limit("metadata", size, limit)?;
        let key = String::from_utf8_lossy(&key);
        check_entry(&key, &value).map_err(|why| malformed(&why))?;
        metadata.push(key.into(), value.into());
    }
    Ok(metadata)
}

/// A status whose code is `Ok` carries the trailers of a clean end.
pub(crate) fn encode_status(status: &Status, limit: usize) -> Result<Bytes, Status> {
    let (message, details) = (status.message().as_bytes(), status.details());
    let size = STATUS_OVERHEAD + message.len() + details.len() + status.metadata().size();
    if size > limit {
        over_limit(
            &format!("a status ({}) with trailers", status.code()),
            size,
            limit,
        )?;
    }
    let mut out = Vec::with_capacity(size);
    out.put_u8(status.code() as u8);
    put_counted(&mut out, message);
    put_counted(&mut out, details);
    put_entries(&mut out, status.metadata())?;
    Ok(out.into())
}

/// The trailers of a clean end, or the error.
pub(crate) fn decode_status(mut bytes: Bytes, limit: usize) -> Result<MetadataMap, Status> {
    let mut fields = || {
        let code = Code::from_i32(bytes.try_get_u8().ok()?.into());
        Some((code, take_counted(&mut bytes)?, take_counted(&mut bytes)?))
    };
    let (code, message, details) = fields().ok_or_else(|| malformed("a status is cut short"))?;
    let trailers = decode_metadata(bytes, limit)?;
    if code == Code::Ok {
        return Ok(trailers);
    }
    let mut status = Status::with_details(code, String::from_utf8_lossy(&message), details);
    *status.metadata_mut() = trailers;
    Err(status)
}
