//! What a process is told: its arguments, and lines of input.

use std::{str::FromStr, time::Duration};

use rdma_rpc::{Address, Server, channel::ChannelBuilder};
use tokio::sync::mpsc;

use crate::Outcome;

/// The arguments that have not been taken yet.
pub(crate) struct Options(Vec<String>);

impl Options {
    pub(crate) fn new(words: impl Iterator<Item = String>) -> Self {
        Self(words.collect())
    }

    pub(crate) fn address(&mut self) -> Outcome<Address> {
        match <[_; 1]>::try_from(self.addresses()?) {
            Ok([only]) => Ok(only),
            Err(_) => Err("only one address is allowed".into()),
        }
    }

    /// One or more, with commas between them.
    pub(crate) fn addresses(&mut self) -> Outcome<Vec<Address>> {
        let list = self.0.first().ok_or("the address is missing")?;
        let addresses = list.split(',').map(str::parse).collect::<Result<_, _>>()?;
        self.0.remove(0);
        Ok(addresses)
    }

    pub(crate) fn optional<T: FromStr>(&mut self, name: &str) -> Outcome<Option<T>> {
        let Some(at) = self.0.iter().position(|word| word == name) else {
            return Ok(None);
        };
        let value = self.0.get(at + 1).and_then(|value| value.parse().ok());
        let value = value.ok_or_else(|| format!("{name} lacks a valid value"))?;
        self.0.drain(at..at + 2);
        Ok(Some(value))
    }

    pub(crate) fn required<T: FromStr>(&mut self, name: &str) -> Outcome<T> {
        let value = self.optional(name)?;
        value.ok_or_else(|| format!("{name} is missing").into())
    }

    pub(crate) fn millis(&mut self, name: &str) -> Outcome<Option<Duration>> {
        Ok(self.optional(name)?.map(Duration::from_millis))
    }

    /// A build without TLS leaves `--tls` for `finish` to refuse.
    pub(crate) fn secure_server(&mut self, server: Server) -> Outcome<Server> {
        #[cfg(feature = "tls")]
        if let Some(name) = self.optional::<String>("--tls")? {
            return Ok(server.tls_config(rdma_rpc_tests::tls::server(&name))?);
        }
        Ok(server)
    }

    pub(crate) fn secure_channel(&mut self, builder: ChannelBuilder) -> Outcome<ChannelBuilder> {
        #[cfg(feature = "tls")]
        if let Some(name) = self.optional::<String>("--tls")? {
            return Ok(builder.tls_config(rdma_rpc_tests::tls::client(&name))?);
        }
        Ok(builder)
    }

    pub(crate) fn finish(self) -> Outcome {
        match self.0.first() {
            Some(word) => Err(format!("unknown argument {word}").into()),
            None => Ok(()),
        }
    }
}

/// The lines of standard input.
pub(crate) fn commands() -> mpsc::UnboundedReceiver<String> {
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        let mut lines = std::io::stdin().lines().map_while(Result::ok);
        lines.try_for_each(|line| sender.send(line))
    });
    receiver
}
