//! Refusing protobuf editions, which protox cannot parse and prost cannot generate code for.

/// The cause and the remedy, to follow a file's name.
pub(crate) const UNSUPPORTED: &str = "protobuf editions are not supported, because prost cannot \
    generate code for them, even from a descriptor set. For the same encoding, begin the file with \
    `syntax = \"proto3\";` and put `optional` on each field that is not repeated, a map or in a \
    oneof. If it sets `features` or defaults, or has extension ranges, say those in the terms of \
    proto2 or proto3 too";

/// The line of the `edition` statement that `source` begins with, if it does.
pub(crate) fn declared_at(source: &str) -> Option<usize> {
    let statement = skip_comments(source)?;
    let rest = skip_comments(statement.strip_prefix("edition")?)?;
    let before = &source[..source.len() - statement.len()];
    rest.starts_with('=')
        .then(|| before.matches('\n').count() + 1)
}

/// `None` if a comment runs to the end.
fn skip_comments(mut source: &str) -> Option<&str> {
    loop {
        source = source.trim_start();
        source = match source.split_at_checked(2) {
            Some(("//", comment)) => comment.split_once('\n')?.1,
            Some(("/*", comment)) => comment.split_once("*/")?.1,
            _ => return Some(source),
        };
    }
}
