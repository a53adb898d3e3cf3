//! The settings of TLS, and the rustls configurations that they make.

use std::{fmt, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig, crypto::CryptoProvider,
    server::WebPkiClientVerifier, sign::SingleCertAndKey, version::TLS13,
};

use super::{Certificate, Client, Identity, Server, errors::invalid, keys, sides::server_name};
use crate::Error;

/// Whom a client trusts, and who it is.
#[derive(Clone, Default)]
#[must_use]
pub struct ClientTlsConfig {
    authorities: Vec<Certificate>,
    identity: Option<Identity>,
    name: Option<String>,
    rustls: Option<Arc<ClientConfig>>,
}

/// Who a server is, and which clients it trusts.
#[derive(Clone, Default)]
#[must_use]
pub struct ServerTlsConfig {
    identity: Option<Identity>,
    authorities: Vec<Certificate>,
    is_optional: bool,
    rustls: Option<Arc<ServerConfig>>,
}

impl ClientTlsConfig {
    /// Settings that still need a [`ca_certificate`](Self::ca_certificate).
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the authorities and the identity from `config`, whose verifier and resolver are asked
    /// at each handshake. Its settings for ALPN, resumption, early data and record size are replaced.
    pub fn from_rustls(config: impl Into<Arc<ClientConfig>>) -> Self {
        let rustls = Some(config.into());
        Self {
            rustls,
            ..Self::new()
        }
    }

    /// Adds authorities that may have signed the server's certificate. The system's are not trusted.
    pub fn ca_certificate(mut self, certificate: Certificate) -> Self {
        self.authorities.push(certificate);
        self
    }

    /// The certificate to show to a server that asks for one.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.identity = Some(identity);
        self
    }

    /// The name or IP address that the server's certificate must have. By default it is the host in
    /// the address that is connected to, as that was written before the DNS look-up.
    pub fn domain_name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    pub(crate) fn build(self) -> Result<Client, Error> {
        let name = self.name.as_deref().map(server_name).transpose()?;
        if let Some(config) = self.rustls {
            refuse_beside_rustls(self.identity.is_some() || !self.authorities.is_empty())?;
            return Ok(Client::new(Arc::unwrap_or_clone(config), name));
        } else if self.authorities.is_empty() {
            return Err(invalid(
                "a client needs the ca_certificate that signed its server's",
            ));
        }
        let builder =
            ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
        let builder = builder
            .map_err(invalid)?
            .with_root_certificates(roots(&self.authorities)?);
        let config = match self.identity.as_ref().map(resolver).transpose()? {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        };
        Ok(Client::new(config, name))
    }
}

impl ServerTlsConfig {
    /// Settings that still need an [`identity`](Self::identity).
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes everything from `config`, whose verifier and resolver are asked at each handshake. Its
    /// settings for ALPN, resumption, early data and record size are replaced.
    ///
    /// This server shows whichever certificate was last put in its resolver:
    ///
    /// ```
    /// use std::sync::{Arc, RwLock};
    ///
    /// # use rdma_transport::tls::{ServerTlsConfig, rustls};
    /// use rustls::{server::{ClientHello, ResolvesServerCert}, sign::CertifiedKey};
    ///
    /// #[derive(Debug)]
    /// struct Latest(RwLock<Arc<CertifiedKey>>);
    ///
    /// impl ResolvesServerCert for Latest {
    ///     fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
    ///         Some(self.0.read().ok()?.clone())
    ///     }
    /// }
    ///
    /// fn settings(latest: Arc<Latest>) -> ServerTlsConfig {
    ///     let builder = rustls::ServerConfig::builder().with_no_client_auth();
    ///     ServerTlsConfig::from_rustls(builder.with_cert_resolver(latest))
    /// }
    /// ```
    pub fn from_rustls(config: impl Into<Arc<ServerConfig>>) -> Self {
        let rustls = Some(config.into());
        Self {
            rustls,
            ..Self::new()
        }
    }

    /// The server's certificate and key.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.identity = Some(identity);
        self
    }

    /// Requires each client to show a certificate, and adds authorities that may have signed it.
    pub fn client_ca_root(mut self, certificate: Certificate) -> Self {
        self.authorities.push(certificate);
        self
    }

    /// Also admits a client that shows no certificate. One that shows a bad one is still refused.
    pub fn client_auth_optional(mut self, is_optional: bool) -> Self {
        self.is_optional = is_optional;
        self
    }

    pub(crate) fn build(self) -> Result<Server, Error> {
        if let Some(config) = self.rustls {
            refuse_beside_rustls(
                self.identity.is_some() || !self.authorities.is_empty() || self.is_optional,
            )?;
            return Ok(Server::new(Arc::unwrap_or_clone(config)));
        }
        let identity = self
            .identity
            .ok_or_else(|| invalid("a server needs an identity"))?;
        let identity = resolver(&identity)?;
        let verifier = if self.authorities.is_empty() {
            WebPkiClientVerifier::no_client_auth()
        } else {
            let roots = roots(&self.authorities)?.into();
            let mut builder = WebPkiClientVerifier::builder_with_provider(roots, provider());
            if self.is_optional {
                builder = builder.allow_unauthenticated();
            }
            builder.build().map_err(invalid)?
        };
        // Version 1.2 is for `grpc://`. A native connection checks that it has 1.3.
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(invalid)?
            .with_client_cert_verifier(verifier);
        Ok(Server::new(builder.with_cert_resolver(identity)))
    }
}

/// rustls deprecates ring for having no post-quantum key exchange. It builds in seconds, and whoever
/// needs one can bring another provider.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn resolver(identity: &Identity) -> Result<Arc<SingleCertAndKey>, Error> {
    let (chain, key) = identity.parse()?;
    Ok(Arc::new(keys::certified(chain, key, &provider())?.into()))
}

fn roots(authorities: &[Certificate]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        for certificate in authority.parse()? {
            roots.add(certificate).map_err(invalid)?;
        }
    }
    Ok(roots)
}

/// Ignoring one of them could leave a check undone.
fn refuse_beside_rustls(has_others: bool) -> Result<(), Error> {
    match has_others {
        true => Err(invalid(
            "with from_rustls, set certificates and authorities in the rustls configuration",
        )),
        false => Ok(()),
    }
}

impl fmt::Debug for ClientTlsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientTlsConfig")
            .field("domain_name", &self.name)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for ServerTlsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerTlsConfig").finish_non_exhaustive()
    }
}
