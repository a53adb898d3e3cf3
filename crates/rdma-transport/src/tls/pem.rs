//! Certificates and keys, as the text of PEM files.

use std::{fmt, sync::Arc};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::errors::invalid;
use crate::Error;

/// One or more certificates of authorities to trust.
#[derive(Clone)]
pub struct Certificate(Pem);

/// A certificate, followed by any intermediate ones, and its private key.
#[derive(Clone)]
pub struct Identity {
    chain: Pem,
    key: Pem,
}

impl Certificate {
    /// Other blocks and text are skipped. A fault is reported when the settings are used.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Self {
        Self(Pem::new(pem.as_ref()))
    }

    pub(super) fn parse(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        self.0.certificates("the authority's certificate")
    }
}

impl Identity {
    /// The key is RSA, ECDSA (P-256 or P-384) or Ed25519, in PKCS#8, PKCS#1 or SEC1, and not
    /// encrypted. Other blocks and text are skipped, so one file that holds both can be given twice.
    /// A fault is reported when the settings are used.
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self {
            chain: Pem::new(cert.as_ref()),
            key: Pem::new(key.as_ref()),
        }
    }

    pub(super) fn parse(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
        let key = PrivateKeyDer::from_pem_slice(&self.key.0);
        let key = key.map_err(|_| self.key.fault("the private key", "PRIVATE KEY", "pkey"))?;
        Ok((self.chain.certificates("the certificate")?, key))
    }
}

#[derive(Clone)]
struct Pem(Arc<[u8]>);

impl Pem {
    /// A byte-order mark would hide the first block.
    fn new(text: &[u8]) -> Self {
        Self(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).into())
    }

    fn certificates(&self, what: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.0).collect();
        let all = all.ok().filter(|all| !all.is_empty());
        all.ok_or_else(|| self.fault(what, "CERTIFICATE", "x509"))
    }

    /// The parser's own error is left out, since it can quote a line of the key.
    fn fault(&self, what: &str, label: &str, command: &str) -> Error {
        const DER_SEQUENCE: u8 = 0x30;
        invalid(match str::from_utf8(&self.0) {
            Ok(text) if text.contains("ENCRYPTED") && text.contains(label) => format!(
                "{what} is in an encrypted file; decrypt the key with `openssl pkey -in FILE -out NEW`"
            ),
            Ok(text) if text.contains(&format!("{label}-----")) => {
                format!("{what} is in a damaged PEM file, or in a format that is not supported")
            }
            Ok(_) => format!("{what} is missing: the PEM file has no {label} block"),
            Err(_) if self.0.starts_with(&[DER_SEQUENCE]) => format!(
                "{what} is DER, and not PEM; convert it with `openssl {command} -inform DER -in FILE -out NEW`"
            ),
            Err(_) => format!("{what} is not in a PEM file of ASCII or UTF-8 text"),
        })
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").finish_non_exhaustive()
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}
