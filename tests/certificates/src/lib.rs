//! The files that `build.rs` makes, for localhost, the lab's first guest and the name "server.test".

/// Where a file such as `server.pem` is.
pub fn path(file: &str) -> String {
    format!("{}/{file}", env!("OUT_DIR"))
}

/// Its content.
pub fn read(file: &str) -> Vec<u8> {
    std::fs::read(path(file)).unwrap_or_else(|error| panic!("cannot read {file}: {error}"))
}
