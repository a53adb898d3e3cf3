//! Finding the blocks of a PEM file, so that none is overlooked.
//!
//! A PEM parser takes any line that it does not know for a comment, even one with a marker in it. Files that were
//! joined, indented or saved with a byte order mark have such lines. So every marker here either bounds a block
//! or fails the file, unless its line begins with `#`.

use rustls::pki_types::{CertificateDer, pem::PemObject};

pub(super) struct Block<'a> {
    /// Of capitals, digits and spaces, so it can be shown.
    pub(super) label: &'a str,
    pub(super) line: usize,
    body: String,
}

const DASHES: &str = "-----";

impl Block<'_> {
    /// OpenSSL's older keys say so in a header.
    pub(super) fn is_encrypted(&self) -> bool {
        self.label.starts_with("ENCRYPTED") || self.body.contains(",ENCRYPTED")
    }

    /// The parser's own error is left out, since it can quote a line of a key.
    pub(super) fn decode(&self) -> Result<Vec<u8>, String> {
        let any = format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            self.body
        );
        let decoded = CertificateDer::from_pem_slice(any.as_bytes());
        decoded
            .map(|it| it.to_vec())
            .map_err(|_| damaged(self.line, "begins a block that is not base64"))
    }
}

pub(super) fn find(text: &str) -> Result<Vec<Block<'_>>, String> {
    let (mut blocks, mut open) = (Vec::new(), None::<Block<'_>>);
    for (mut rest, line) in text
        .split('\n')
        .zip(1..)
        .flat_map(|(text, line)| text.split('\r').map(move |it| (it, line)))
    {
        loop {
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if let Some(mut block) = open.take() {
                let Some((body, marker)) = rest.split_once(DASHES) else {
                    block.body += rest;
                    open = Some(block);
                    break;
                };
                block.body += body;
                let end = format!("END {}{DASHES}", block.label);
                rest = marker.strip_prefix(&end).ok_or_else(|| unended(&block))?;
                blocks.push(block);
            } else if let Some((label, after)) = beginning(rest) {
                let body = String::new();
                (open, rest) = (Some(Block { label, line, body }), after);
            } else if !rest.starts_with('#') && has_marker(rest) {
                return Err(damaged(
                    line,
                    "has a BEGIN or END that is misspelt or out of place",
                ));
            } else {
                break;
            }
        }
    }
    open.map_or(Ok(blocks), |block| Err(unended(&block)))
}

/// The label, and what follows the marker.
fn beginning(text: &str) -> Option<(&str, &str)> {
    let (label, after) = text.strip_prefix("-----BEGIN ")?.split_once(DASHES)?;
    let is_plain = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || " .".contains(c);
    (label.len() < 40 && label.chars().all(is_plain)).then_some((label, after))
}

/// A word processor turns some of the dashes into longer ones.
fn has_marker(text: &str) -> bool {
    let words = text.split(['-', '–', '—']).skip(1);
    words.map(str::trim).any(|it| {
        (it.starts_with("BEGIN ") || it.starts_with("END "))
            && ["CERTIFICATE", "KEY", "CRL", "PKCS7"]
                .iter()
                .any(|end| it.ends_with(end))
    })
}

fn unended(block: &Block<'_>) -> String {
    damaged(
        block.line,
        &format!("begins a {} block that has no END", block.label),
    )
}

fn damaged(line: usize, fault: &str) -> String {
    format!("is in a damaged PEM file: line {line} {fault}")
}
