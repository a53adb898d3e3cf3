//! What TLS's cost is compared with: tonic with TLS on TCP, and the cipher alone. Prints JSON.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use bytes::Bytes;
use clap::Parser;
use futures::future::try_join_all;
use rdma_rpc_benches::{Error, read_certificates, runtime};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use tonic::{
    Request, Response, Status,
    transport::{
        Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
        server::TcpIncoming,
    },
};

use self::{
    grpc::{mirror_client::MirrorClient, mirror_server},
    stubs::native::Sample,
};

#[allow(unreachable_pub, dead_code)]
mod stubs {
    pub mod native {
        rdma_rpc::include_proto!("cost.v1");
    }
}

#[allow(unreachable_pub)]
mod grpc {
    include!(concat!(env!("OUT_DIR"), "/tonic/cost.v1.rs"));
}

/// The largest plaintext of a TLS record.
const RECORD: usize = 16 << 10;
const WINDOW: u32 = 64 << 20;

#[derive(Parser)]
struct Load {
    /// Measure tonic, with the certificates in this folder, and not the cipher
    #[arg(long, value_name = "FOLDER")]
    tonic: Option<PathBuf>,
    /// Calls by each caller. A tenth as many go first, and are not timed
    #[arg(long)]
    calls: u64,
    /// tonic's callers, all on one connection
    #[arg(long, default_value_t = 1, requires = "tonic")]
    in_flight: u8,
    /// The threads of tonic's runtime; 1 is the current-thread runtime
    #[arg(long, default_value_t = 1, requires = "tonic")]
    workers: usize,
    /// Bytes each way, up to 4 MiB
    #[arg(long, default_value_t = 64)]
    size: usize,
}

struct Mirror;

#[tonic::async_trait]
impl mirror_server::Mirror for Mirror {
    async fn reflect(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

impl Load {
    /// Calls a second.
    async fn rate(&self, run: impl AsyncFn(u64) -> Result<(), Error>) -> Result<f64, Error> {
        run(self.calls / 10).await?;
        let began = Instant::now();
        run(self.calls).await?;
        Ok((self.calls * u64::from(self.in_flight)) as f64 / began.elapsed().as_secs_f64())
    }

    /// It has the windows and frames that `benches/peers` gives it.
    async fn tonic(&self, folder: &Path) -> Result<f64, Error> {
        let [authority, cert, key] = read_certificates(folder)?;
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        let endpoint = Endpoint::from_shared(format!("https://{}", incoming.local_addr()?))?
            .tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)))?
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(1 << 20);
        let server = Server::builder()
            .tls_config(ServerTlsConfig::new().identity(Identity::from_pem(cert, key)))?
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(1 << 20);
        tokio::spawn(
            server.serve_with_incoming(mirror_server::MirrorServer::new(Mirror), incoming),
        );
        let client = MirrorClient::new(endpoint.connect().await?);
        let caller = |byte, calls| {
            let (mut client, data) = (client.clone(), Bytes::from(vec![byte; self.size]));
            tokio::spawn(async move {
                for number in 0..calls {
                    let sample = Sample {
                        number,
                        data: data.clone(),
                    };
                    if client.reflect(sample.clone()).await?.into_inner() != sample {
                        return Err(Error::from("the reply differs from the request"));
                    }
                }
                Ok(())
            })
        };
        let run = async |calls| {
            let callers = (0..self.in_flight).map(|byte| caller(byte, calls));
            try_join_all(callers).await?.into_iter().collect()
        };
        self.rate(run).await
    }

    /// An echo encrypts and decrypts its data once each way. This does so in place, in records of the
    /// largest size, with the suite that rustls chooses.
    async fn cipher(&self) -> Result<f64, Error> {
        let key = UnboundKey::new(&AES_256_GCM, &[7; 32]).map_err(|_| "the key is refused")?;
        let (key, nonce) = (LessSafeKey::new(key), || {
            Nonce::assume_unique_for_key([0; NONCE_LEN])
        });
        let run = async |calls| {
            let mut data = vec![1; self.size];
            for _ in 0..2 * calls {
                for record in data.chunks_mut(RECORD) {
                    let tag = key.seal_in_place_separate_tag(nonce(), Aad::empty(), record);
                    let opened = tag.and_then(|tag| {
                        key.open_in_place_separate_tag(nonce(), Aad::empty(), tag, record, 0..)
                    });
                    opened.map_err(|_| "a record is not authentic")?;
                }
            }
            Ok(())
        };
        self.rate(run).await
    }
}

fn main() -> Result<(), Error> {
    let load = Load::parse();
    let runtime = runtime(load.workers)?;
    let rate = match &load.tonic {
        Some(folder) => runtime.block_on(load.tonic(folder)),
        None => runtime.block_on(load.cipher()),
    }?;
    println!(r#"{{"calls_per_sec":{rate:.0}}}"#);
    Ok(())
}
