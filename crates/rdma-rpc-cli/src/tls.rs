//! The options of TLS.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use rdma_rpc::{Server, channel::ChannelBuilder};

#[derive(Args)]
#[command(next_help_heading = "TLS options")]
pub(crate) struct Tls {
    /// This side's certificate, followed by any intermediate ones, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM [default: the one in the certificate's file]
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authorities to trust, in PEM. On serve, each client must then show a certificate
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// When connecting: the name that the server's certificate must have [default: ADDR's host]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) tls_name: Option<String>,
}

impl Tls {
    fn is_wanted(&self) -> bool {
        self.tls_cert.is_some()
            || self.tls_key.is_some()
            || self.tls_ca.is_some()
            || self.tls_name.is_some()
    }

    /// Refuses options that are not enough for what the command does, which would mean clear text.
    pub(crate) fn validate(&self, serves: bool, connects: bool) -> Result<(), &'static str> {
        if !self.is_wanted() {
            Ok(())
        } else if cfg!(not(feature = "tls")) {
            Err("this build has no TLS; build it with the `tls` feature")
        } else if !serves && !connects {
            Err("this command calls no other host, so it takes no --tls- option")
        } else if self.tls_cert.is_none() && (serves || self.tls_key.is_some()) {
            Err("--tls-cert is needed too, with this side's certificate")
        } else if self.tls_ca.is_none() && connects {
            Err("--tls-ca is needed too, with the authority that signed the server's certificate")
        } else {
            Ok(())
        }
    }
}

#[cfg(not(feature = "tls"))]
impl Tls {
    pub(crate) fn secure_channel(&self, builder: ChannelBuilder) -> Result<ChannelBuilder> {
        Ok(builder)
    }

    pub(crate) fn secure_server(&self, server: Server) -> Result<Server> {
        Ok(server)
    }
}

#[cfg(feature = "tls")]
mod files {
    use std::{fs::File, io::Read, path::Path};

    use anyhow::{Context, ensure};
    use rdma_rpc::tls::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

    use super::*;

    /// Many times any system's list of authorities.
    const MAX_FILE: u64 = 16 << 20;

    impl Tls {
        pub(crate) fn secure_channel(&self, builder: ChannelBuilder) -> Result<ChannelBuilder> {
            let Some(authority) = self.authority()? else {
                return Ok(builder);
            };
            let config = ClientTlsConfig::new().ca_certificate(authority);
            let config = self
                .identity()?
                .into_iter()
                .fold(config, ClientTlsConfig::identity);
            let config = self
                .tls_name
                .iter()
                .fold(config, ClientTlsConfig::domain_name);
            Ok(builder.tls_config(config)?)
        }

        pub(crate) fn secure_server(&self, server: Server) -> Result<Server> {
            let Some(identity) = self.identity()? else {
                return Ok(server);
            };
            let config = ServerTlsConfig::new().identity(identity);
            let config = self
                .authority()?
                .into_iter()
                .fold(config, ServerTlsConfig::client_ca_root);
            Ok(server.tls_config(config)?)
        }

        fn authority(&self) -> Result<Option<Certificate>> {
            Ok(self
                .tls_ca
                .as_deref()
                .map(read)
                .transpose()?
                .map(Certificate::from_pem))
        }

        fn identity(&self) -> Result<Option<Identity>> {
            let Some(cert) = self.tls_cert.as_deref().map(read).transpose()? else {
                return Ok(None);
            };
            let key = self.tls_key.as_deref().map(read).transpose()?;
            Ok(Some(Identity::from_pem(
                &cert,
                key.as_ref().unwrap_or(&cert),
            )))
        }
    }

    fn read(path: &Path) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        let len =
            File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut content));
        let len = len.with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            len as u64 <= MAX_FILE,
            "{} is over 16 MiB, so it is no PEM file",
            path.display()
        );
        Ok(content)
    }
}
