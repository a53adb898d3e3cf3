//! rustls's errors, in words that say whose certificate is at fault and what to do.

use std::fmt::Display;

use rustls::{AlertDescription as Alert, CertificateError as Fault, Error as Tls};

use crate::{Error, ErrorKind};

pub(crate) fn invalid(why: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot set up TLS: {why}"))
}

/// For this side's own certificate and key.
pub(crate) fn unusable(error: Tls) -> Error {
    match error {
        Tls::InconsistentKeys(_) => invalid(
            "the private key does not match the certificate, which must be the first in its file",
        ),
        Tls::InvalidCertificate(fault) => {
            invalid(format_args!("the certificate {}", describe(&fault)))
        }
        error => invalid(format_args!(
            "the private key must be RSA of 2,048 to 4,096 bits, ECDSA on P-256 or P-384, or Ed25519 ({error})"
        )),
    }
}

/// The text may quote names from the peer's certificate, so it is escaped.
pub(crate) fn failed(why: impl Display) -> Error {
    let mut text = String::from("the TLS handshake failed: ");
    for c in why.to_string().chars().take(1000) {
        match c {
            ' '..='~' => text.push(c),
            _ => text.extend(c.escape_default()),
        }
    }
    Error::new(ErrorKind::Tls, text)
}

/// `peer` is "the server" or "the client".
pub(crate) fn refused(peer: &str, error: &Tls) -> Error {
    let own = |why| format!("{peer} refused this side's certificate: {why}");
    failed(match error {
        Tls::InvalidCertificate(fault) => format!("{peer}'s certificate {}", describe(fault)),
        Tls::NoCertificatesPresented => {
            format!("{peer} showed no certificate, and one is required")
        }
        Tls::AlertReceived(Alert::CertificateRequired) => {
            format!("{peer} requires a certificate, and this side showed none")
        }
        Tls::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            own("it is from an unknown authority")
        }
        Tls::AlertReceived(Alert::CertificateExpired) => own("it has expired, or is not valid yet"),
        Tls::AlertReceived(Alert::CertificateRevoked) => own("it has been revoked"),
        Tls::AlertReceived(Alert::UnsupportedCertificate) => {
            own("its extendedKeyUsage is for another purpose")
        }
        Tls::AlertReceived(Alert::BadCertificate) => own("it is for another name, or is malformed"),
        Tls::AlertReceived(Alert::CertificateUnknown) => own("see its log for the reason"),
        error => error.to_string(),
    })
}

fn describe(fault: &Fault) -> String {
    let plainly = match fault {
        Fault::UnknownIssuer => return "is from an unknown authority, or lacks its intermediate certificates".into(),
        Fault::BadSignature => return "is from an unknown authority that has a trusted one's name, or is not its key's".into(),
        Fault::Expired | Fault::ExpiredContext { .. } => "has expired",
        Fault::NotValidYet | Fault::NotValidYetContext { .. } => "is not valid yet; check both clocks",
        Fault::NotValidForName | Fault::NotValidForNameContext { .. } => {
            "is for another name; only its subjectAltName counts"
        }
        Fault::Other(_) => "is not valid; it must be of version 3, and not an authority's own",
        _ => "is not valid",
    };
    format!("{plainly} ({fault})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_from_a_certificate_are_escaped() {
        let fault = Fault::NotValidForNameContext {
            expected: "node1".try_into().unwrap(),
            presented: vec!["a\n\x1b[2J".into()],
        };
        let text = refused("the server", &fault.into()).to_string();
        assert!(text.contains(r"a\n\u{1b}[2J"), "{text}");
    }
}
