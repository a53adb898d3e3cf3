//! Whether two certificates are one holder's.

use x509_cert::{
    Certificate,
    der::Decode,
    ext::pkix::{SubjectAltName, name::GeneralName},
    name::Name,
};

use super::Chain;

/// Both chains have been verified. A renewed certificate has the subject and the names of the old one.
pub(crate) fn is_same_holder(old: &Chain, new: &Chain) -> bool {
    let has_all =
        |these: &[GeneralName], of: &[GeneralName]| of.iter().all(|it| these.contains(it));
    old == new
        || holder(old).zip(holder(new)).is_some_and(|(old, new)| {
            old.0 == new.0 && has_all(&old.1, &new.1) && has_all(&new.1, &old.1)
        })
}

/// `None` if it names nobody.
fn holder(chain: &Chain) -> Option<(Name, Vec<GeneralName>)> {
    let certificate = Certificate::from_der(chain.first()?).ok()?;
    let (leaf, subject) = (
        certificate.tbs_certificate(),
        certificate.tbs_certificate().subject(),
    );
    let names = leaf
        .get_extension::<SubjectAltName>()
        .ok()?
        .map_or(Vec::new(), |(_, names)| names.0);
    (!subject.is_empty() || !names.is_empty()).then(|| (subject.clone(), names))
}
