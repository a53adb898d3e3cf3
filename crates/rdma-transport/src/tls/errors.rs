//! rustls's errors, in words that say whose certificate is at fault and what to do.

use std::fmt::Display;

use rustls::{AlertDescription as Alert, CertificateError as Fault, Error as Tls};
use webpki::Error as Pki;

use crate::{Error, ErrorKind};

pub(crate) fn invalid(why: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot set up TLS: {why}"))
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
        Tls::AlertReceived(Alert::BadCertificate) => {
            own("it is for another name, is malformed, or uses an algorithm that is not supported")
        }
        Tls::AlertReceived(Alert::CertificateUnknown) => own("see its log for the reason"),
        error => error.to_string(),
    })
}

/// What can follow "the certificate".
pub(super) fn describe(fault: &Fault) -> String {
    // Only the faults that have a context say more than these words: a name, a time or a purpose.
    let detailed = |plainly| format!("{plainly} ({fault})");
    String::from(match fault {
        Fault::ExpiredContext { .. } => return detailed("has expired"),
        Fault::NotValidYetContext { .. } => return detailed("is not valid yet; check both clocks"),
        Fault::NotValidForNameContext { .. } => {
            return detailed("is for another name; only its subjectAltName counts");
        }
        Fault::InvalidPurposeContext { .. } => {
            return detailed("is for another purpose, by its extendedKeyUsage");
        }
        Fault::Expired => "has expired",
        Fault::NotValidYet => "is not valid yet; check both clocks",
        Fault::NotValidForName => "is for another name; only its subjectAltName counts",
        Fault::UnknownIssuer => {
            "is from an unknown authority, or lacks its intermediate certificates"
        }
        Fault::BadSignature => {
            "is from an unknown authority that has a trusted one's name, or is not its key's"
        }
        Fault::BadEncoding => "is malformed",
        Fault::Revoked => "has been revoked",
        Fault::UnsupportedSignatureAlgorithmContext { .. } => {
            "is signed with an algorithm that is not supported, such as SHA-1 or Ed448"
        }
        Fault::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "is signed with a key that is not supported, such as one on P-521, or with a hash that does not go with that key"
        }
        Fault::Other(other) => match other.0.downcast_ref() {
            Some(Pki::CaUsedAsEndEntity) => {
                "is an authority's own, with CA:TRUE; have that authority sign another"
            }
            Some(Pki::UnsupportedCertVersion) => {
                "is of version 1, and must be of version 3; give it an extension, such as subjectAltName"
            }
            Some(Pki::EndEntityUsedAsCa) => {
                "is signed by one that is not an authority's, since it lacks CA:TRUE"
            }
            Some(Pki::PathLenConstraintViolated) => {
                "has more intermediate ones than its authority's pathlen allows"
            }
            Some(Pki::NameConstraintViolation) => "has a name that its authority may not sign for",
            Some(Pki::UnsupportedCriticalExtension) => {
                "has a critical extension that is not supported"
            }
            _ => return format!("is not valid ({other})"),
        },
        _ => return detailed("is not valid"),
    })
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
