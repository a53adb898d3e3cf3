//! Makes the certificates, so that no private key is kept in the repository.

use std::{env, error::Error, fs, path::PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DnType,
    ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth},
    IsCa, Issuer, KeyPair, KeyUsagePurpose, PKCS_ED25519, date_time_ymd,
};

type Authority = Issuer<'static, KeyPair>;
type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const SERVER_NAMES: &[&str] = &["server.test", "localhost", "127.0.0.1", "192.0.2.1"];

fn main() -> Outcome {
    println!("cargo::rerun-if-changed=build.rs");
    env::set_current_dir(PathBuf::from(env::var("OUT_DIR")?))?;
    let server = leaf(SERVER_NAMES, ServerAuth)?;
    let client = leaf(&[], ClientAuth)?;
    let mut expired = server.clone();
    expired.not_after = date_time_ymd(2020, 1, 1);

    let ca = authority("ca", None)?;
    let other_ca = authority("other-ca", None)?;
    let intermediate = authority("intermediate", Some(&ca))?;
    for (name, params, issuer) in [
        ("server", &server, &ca),
        ("renewed", &server, &ca),
        ("elsewhere", &leaf(&["elsewhere.test"], ServerAuth)?, &ca),
        ("expired", &expired, &ca),
        ("client", &client, &ca),
        ("client+renewed", &client, &ca),
        ("client+renamed", &leaf(&["client.test"], ClientAuth)?, &ca),
        ("colleague", &client, &ca),
        ("impostor", &server, &other_ca),
        ("stranger", &client, &other_ca),
        ("chained", &server, &intermediate),
    ] {
        issue(name, params.clone(), KeyPair::generate()?, Some(issuer))?;
    }
    for (name, params) in [("ed25519", server), ("ed25519-client", client)] {
        issue(
            name,
            params,
            KeyPair::generate_for(&PKCS_ED25519)?,
            Some(&ca),
        )?;
    }
    let chain = [fs::read("chained.pem")?, fs::read("intermediate.pem")?];
    fs::write("chained.pem", chain.concat())?;
    // Its label is all that a reader without the password can tell of an encrypted key.
    let key = fs::read_to_string("server.key")?;
    Ok(fs::write(
        "encrypted.key",
        key.replace("PRIVATE", "ENCRYPTED PRIVATE"),
    )?)
}

fn leaf(names: &[&str], usage: ExtendedKeyUsagePurpose) -> Outcome<CertificateParams> {
    let mut params = CertificateParams::new(Vec::from_iter(names.iter().map(|&it| it.into())))?;
    params.extended_key_usages = vec![usage];
    Ok(params)
}

fn authority(name: &str, parent: Option<&Authority>) -> Outcome<Authority> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    issue(name, params, KeyPair::generate()?, parent)
}

/// Writes `NAME.pem` and `NAME.key`. The subject is `NAME` up to any `+`. With no issuer, the certificate signs itself.
fn issue(
    name: &str,
    mut params: CertificateParams,
    key: KeyPair,
    issuer: Option<&Authority>,
) -> Outcome<Authority> {
    let subject = name.split_once('+').map_or(name, |(subject, _)| subject);
    params.distinguished_name.push(DnType::CommonName, subject);
    let certificate = match issuer {
        Some(issuer) => params.signed_by(&key, issuer)?,
        None => params.self_signed(&key)?,
    };
    fs::write(format!("{name}.pem"), certificate.pem())?;
    fs::write(format!("{name}.key"), key.serialize_pem())?;
    Ok(Issuer::new(params, key))
}
