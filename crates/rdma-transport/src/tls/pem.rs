//! Certificates and keys, as the text of PEM files.

use std::{fmt, sync::Arc};

use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{
    blocks::{self, Block},
    errors::invalid,
};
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
    /// The file may also hold keys, their parameters, signing requests and text. Any other block is a fault, as is
    /// a damaged one. A fault is reported when the settings are used.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Self {
        Self(Pem(pem.as_ref().into()))
    }

    pub(super) fn parse(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        self.0
            .read("the authority's certificate", "x509", certificates)
    }
}

impl Identity {
    /// The key is RSA, ECDSA (P-256 or P-384) or Ed25519, in PKCS#8, PKCS#1 or SEC1, and not
    /// encrypted. One file that holds both can be given twice. It may hold only one key, and otherwise what
    /// [`Certificate::from_pem`] allows. A fault is reported when the settings are used.
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self {
            chain: Pem(cert.as_ref().into()),
            key: Pem(key.as_ref().into()),
        }
    }

    pub(super) fn parse(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
        let key = self.key.read("the private key", "pkey", private_key)?;
        Ok((
            self.chain.read("the certificate", "x509", certificates)?,
            key,
        ))
    }
}

#[derive(Clone)]
struct Pem(Arc<[u8]>);

impl Pem {
    /// `take` gives what it wants of the blocks, or a fault that can follow `what`. `command` is OpenSSL's for it.
    fn read<T>(
        &self,
        what: &str,
        command: &str,
        take: fn(&[Block<'_>]) -> Result<T, String>,
    ) -> Result<T, Error> {
        const DER_SEQUENCE: u8 = 0x30;
        let text = String::from_utf8_lossy(&self.0);
        // C programs end the text with a zero. One before that is binary data or UTF-16, which may hide a block.
        let text = text.trim_end_matches('\0');
        let taken = match self.0[..] {
            [DER_SEQUENCE, ..]
                if !text.contains("-----BEGIN") && str::from_utf8(&self.0).is_err() =>
            {
                Err(format!(
                    "is DER, and not PEM; convert it with `openssl {command} -inform DER -in FILE -out NEW`"
                ))
            }
            _ if text.contains('\0') => {
                Err("is in a file that is not all ASCII or UTF-8 text".into())
            }
            _ => blocks::find(text).and_then(|blocks| take(&blocks)),
        };
        taken.map_err(|fault| invalid(format_args!("{what} {fault}")))
    }
}

fn certificates(blocks: &[Block<'_>]) -> Result<Vec<CertificateDer<'static>>, String> {
    let mut all = Vec::new();
    for block @ &Block { label, line, .. } in blocks {
        let remedy = match label {
            "CERTIFICATE" | "X509 CERTIFICATE" => {
                let certificate = CertificateDer::from(block.decode()?);
                // Otherwise only a peer would notice a bad intermediate one.
                match webpki::anchor_from_trusted_cert(&certificate) {
                    Ok(_) => all.push(certificate),
                    Err(_) => return Err(format!("at line {line} is malformed")),
                }
                continue;
            }
            _ if ["KEY", "PARAMETERS", "REQUEST"]
                .iter()
                .any(|it| label.ends_with(it)) =>
            {
                continue;
            }
            "TRUSTED CERTIFICATE" => {
                "to trust it for every purpose, convert it with `openssl x509 -in FILE -out NEW`"
            }
            "PKCS7" => "convert it with `openssl pkcs7 -print_certs -in FILE -out NEW`",
            "X509 CRL" => "give a revocation list to `from_rustls`",
            _ => "remove it",
        };
        return Err(format!(
            "is in a file with a {label} block at line {line}, which cannot be used; {remedy}"
        ));
    }
    if all.is_empty() {
        return Err("is missing: the PEM file has no CERTIFICATE block".into());
    }
    Ok(all)
}

fn private_key(blocks: &[Block<'_>]) -> Result<PrivateKeyDer<'static>, String> {
    let mut keys = blocks.iter().filter(|it| it.label.ends_with("PRIVATE KEY"));
    let key = keys
        .next()
        .ok_or("is missing: the PEM file has no PRIVATE KEY block")?;
    if let Some(other) = keys.find(|other| other.decode().ok() != key.decode().ok()) {
        let lines = (key.line, other.line);
        return Err(format!(
            "is in a file with two keys, at lines {} and {}; keep only the certificate's",
            lines.0, lines.1
        ));
    }
    match key.label {
        _ if key.is_encrypted() => Err(
            "is in an encrypted file; decrypt the key with `openssl pkey -in FILE -out NEW`".into(),
        ),
        // Some programs give a key the label of another format, so its content decides.
        "PRIVATE KEY" | "RSA PRIVATE KEY" | "EC PRIVATE KEY" => {
            PrivateKeyDer::try_from(key.decode()?)
                .map_err(|_| format!("at line {} is malformed", key.line))
        }
        label => Err(format!(
            "is in a {label} block, and must be in PKCS#8, PKCS#1 or SEC1"
        )),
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
