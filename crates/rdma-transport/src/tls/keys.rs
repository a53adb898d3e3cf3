//! Pairing a private key with its certificate, and saying why one cannot be used.

use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, PrivateSec1KeyDer},
    sign::CertifiedKey,
};
use x509_cert::{
    der::{
        Decode, Encode, Tag, TagNumber, Tagged,
        asn1::{AnyRef, BitStringRef, ObjectIdentifier, UintRef},
    },
    spki::{AlgorithmIdentifierRef, SubjectPublicKeyInfoRef},
};

use super::errors::{describe, invalid};
use crate::Error;

const MISMATCH: &str = "does not match the certificate, which must be the first in its file";
const SUPPORTED: &str = "it must be RSA, ECDSA on P-256 or P-384, or Ed25519";

enum Kind<'a> {
    /// With the bits of its modulus.
    Rsa(usize),
    /// On P-256 or P-384, with the version and the secret of its `ECPrivateKey`.
    Ecdsa([AnyRef<'a>; 2]),
    Unsupported(&'static str),
}

/// `chain` is not empty.
pub(super) fn certified(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, Error> {
    let kind = kind_of(&key);
    let whole = match &kind {
        Some(Kind::Ecdsa(secret)) => with_public_key(*secret, &chain[0])?,
        _ => key.clone_key(),
    };
    CertifiedKey::from_der(chain, whole, provider).map_err(|error| {
        let fault = match (error, kind) {
            (rustls::Error::InvalidCertificate(fault), _) => {
                return invalid(format_args!("the certificate {}", describe(&fault)));
            }
            (rustls::Error::InconsistentKeys(_), _) | (_, Some(Kind::Ecdsa(_))) => MISMATCH.into(),
            (_, Some(Kind::Rsa(2048 | 3072 | 4096))) => {
                "is RSA, but is damaged, or has over two primes or an exponent under 65,537".into()
            }
            (_, Some(Kind::Rsa(bits))) => {
                format!("is RSA of {bits} bits, and must have 2,048, 3,072 or 4,096")
            }
            (_, Some(Kind::Unsupported(what))) => format!("{what}; {SUPPORTED}"),
            (_, None) => format!("is malformed, or of an unknown kind; {SUPPORTED}"),
        };
        invalid(format_args!("the private key {fault}"))
    })
}

/// A key's file may leave out its public half, as Java's do, or compress it. ring needs it in full, and checks it
/// against the secret. So it is always given the certificate's.
fn with_public_key(
    [version, secret]: [AnyRef<'_>; 2],
    certificate: &CertificateDer<'_>,
) -> Result<PrivateKeyDer<'static>, Error> {
    let mismatch = || invalid(format_args!("the private key {MISMATCH}"));
    let anchor = webpki::anchor_from_trusted_cert(certificate).map_err(|_| mismatch())?;
    let info = AnyRef::new(Tag::Sequence, &anchor.subject_public_key_info);
    let info = info.and_then(AnyRef::decode_as::<SubjectPublicKeyInfoRef<'_>>);
    let point: BitStringRef<'_> = info.map_err(|_| mismatch())?.subject_public_key;
    if let (33 | 49, [2 | 3, ..]) = (point.raw_bytes().len(), point.raw_bytes()) {
        return Err(invalid(
            "the certificate has its public key in compressed form, which TLS 1.3 does not allow",
        ));
    }
    let encode = || vec![version, secret, AnyRef::new(field(1), &point.to_der()?)?].to_der();
    Ok(PrivateSec1KeyDer::from(encode().map_err(|_| mismatch())?).into())
}

fn kind_of<'a>(key: &'a PrivateKeyDer<'_>) -> Option<Kind<'a>> {
    let der = key.secret_der();
    match key {
        PrivateKeyDer::Pkcs1(_) => rsa(der),
        PrivateKeyDer::Sec1(_) => ecdsa(der, None),
        _ => {
            let [_, algorithm, inner, ..] = sequence(der)?[..] else {
                return None;
            };
            let algorithm: AlgorithmIdentifierRef<'_> = algorithm.decode_as().ok()?;
            Some(Kind::Unsupported(match &*algorithm.oid.to_string() {
                "1.2.840.113549.1.1.1" => return rsa(inner.value()),
                "1.2.840.10045.2.1" => return ecdsa(inner.value(), algorithm.parameters),
                "1.2.840.113549.1.1.10" => "is restricted to RSA-PSS",
                "1.2.840.10040.4.1" => "is DSA",
                "1.3.101.110" | "1.3.101.111" => "is X25519 or X448, which cannot sign",
                "1.3.101.113" => "is Ed448",
                _ => return None,
            }))
        }
    }
}

fn rsa(der: &[u8]) -> Option<Kind<'_>> {
    let modulus: UintRef<'_> = sequence(der)?.get(1)?.decode_as().ok()?;
    let modulus = modulus.as_bytes();
    Some(Kind::Rsa(
        8 * modulus.len() - modulus.first()?.leading_zeros() as usize,
    ))
}

/// PKCS#8 gives the curve outside the key, and SEC1 inside it.
fn ecdsa<'a>(der: &'a [u8], curve: Option<AnyRef<'a>>) -> Option<Kind<'a>> {
    let [version, secret, ref rest @ ..] = sequence(der)?[..] else {
        return None;
    };
    let own = rest.iter().find(|it| it.tag() == field(0));
    let curve = curve.or_else(|| AnyRef::from_der(own?.value()).ok());
    let name = curve.map(|it| it.decode_as::<ObjectIdentifier>().map(|it| it.to_string()));
    Some(Kind::Unsupported(
        match name.as_ref().map(Result::as_deref) {
            None | Some(Ok("1.2.840.10045.3.1.7" | "1.3.132.0.34")) => {
                return Some(Kind::Ecdsa([version, secret]));
            }
            Some(Ok("1.3.132.0.35")) => "is on the curve P-521",
            Some(Ok("1.3.132.0.10")) => "is on the curve secp256k1",
            Some(Ok(_)) => "is on a curve that is not supported",
            Some(Err(_)) => {
                "spells out its curve in place of naming it, so make it again with `-pkeyopt ec_param_enc:named_curve`"
            }
        },
    ))
}

fn sequence(der: &[u8]) -> Option<Vec<AnyRef<'_>>> {
    Vec::from_der(der).ok()
}

fn field(number: u32) -> Tag {
    Tag::ContextSpecific {
        constructed: true,
        number: TagNumber(number),
    }
}
