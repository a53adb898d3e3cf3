//! Echo benchmarks of other RPC frameworks, with client and server in one process.

mod bridge;
mod grpc;
mod load;
mod rdma_io_peer;
mod ruapc_peer;

use std::process::ExitCode;

use clap::Parser;

use crate::load::{Load, Report};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Measures one framework's echo call and prints a line of JSON.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    load: Load,
    #[command(subcommand)]
    peer: Peer,
}

#[derive(clap::Subcommand)]
enum Peer {
    /// tonic on TCP
    Tonic(grpc::TcpSettings),
    /// tonic on RDMA, through rdma-io-tonic
    RdmaIoTonic(rdma_io_peer::Settings),
    /// tonic on RDMA, through rdma-rpc-tonic
    Bridge,
    /// ruapc on TCP
    RuapcTcp,
    /// ruapc on RDMA
    RuapcRdma(ruapc_peer::RdmaSettings),
}

fn measure(Arguments { load, peer }: Arguments) -> Result<Report> {
    let runtime = load.runtime()?;
    let report = runtime.block_on(async {
        match peer {
            Peer::Tonic(settings) => grpc::run_tcp(&load, settings).await,
            Peer::RdmaIoTonic(settings) => rdma_io_peer::run(&load, settings).await,
            Peer::Bridge => bridge::run(&load).await,
            Peer::RuapcTcp => ruapc_peer::run(&load, None).await,
            Peer::RuapcRdma(settings) => ruapc_peer::run(&load, Some(settings)).await,
        }
    });
    // Teardown is not measured, and must not be able to hold up the result.
    std::mem::forget(runtime);
    report
}

fn main() -> ExitCode {
    match measure(Arguments::parse()) {
        Ok(report) => {
            println!("{report}");
            ExitCode::from(u8::from(!report.is_clean()))
        }
        Err(error) => {
            eprint!("peers: {error}");
            for cause in std::iter::successors(error.source(), |cause| cause.source()) {
                eprint!(": {cause}");
            }
            eprintln!();
            ExitCode::FAILURE
        }
    }
}
