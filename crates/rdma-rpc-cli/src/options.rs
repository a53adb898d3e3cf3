//! The options that every command takes, and how values are written.

use std::{fmt::Display, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rdma_rpc::{Address, Channel, Rails, Server, Wait, channel::ChannelBuilder};

use crate::tls::Tls;

pub(crate) const COMMON: &str = "Common options";

/// The largest payload of an echo message.
pub(crate) const MAX_PAYLOAD: usize = 32 << 20;
const MAX_MESSAGE: usize = MAX_PAYLOAD + 16;

#[derive(Args)]
#[command(next_help_heading = COMMON)]
pub(crate) struct Link {
    /// Ping a peer after INTERVAL of silence, and give it up after TIMEOUT more [default: 5s,10s]
    #[arg(long, global = true, value_name = "INTERVAL,TIMEOUT", value_parser = keepalive)]
    keepalive: Option<(Duration, Duration)>,
    /// How to wait for the device; auto spins briefly and then sleeps
    #[arg(long, global = true, value_name = "MODE", default_value = "auto")]
    wait: Waiting,
    /// The type-of-service byte, which is four times the DSCP
    #[arg(long, global = true, value_name = "CLASS")]
    traffic_class: Option<u8>,
    /// When connecting: the local IP address or GID, which chooses the card
    #[arg(long, global = true, value_name = "IP")]
    source: Option<IpAddr>,
    /// When connecting: the card to connect from, such as mlx5_2
    #[arg(long, global = true, value_name = "NAME")]
    device: Option<String>,
    /// When connecting: spread large data over these cards, as `all` or as mlx5_0,mlx5_1
    #[arg(long, global = true, value_name = "CARDS", value_parser = rails)]
    pub(crate) rails: Option<Rails>,
    /// With --rails: the queue pairs on each pair of cards, for a bond [default: 1]
    #[arg(long, global = true, value_name = "N", requires = "rails", value_parser = clap::value_parser!(u8).range(1..=16))]
    queue_pairs: Option<u8>,
    /// When connecting: an address to use while ADDR is unavailable, such as tcp://node1:7472
    #[arg(long, global = true, value_name = "ADDR")]
    fallback: Option<Address>,
    /// When connecting: keep calls alive through a lost connection, for up to this long
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    resume: Option<Duration>,
    #[command(flatten)]
    pub(crate) tls: Tls,
}

#[derive(Clone, Copy, ValueEnum)]
enum Waiting {
    Sleep,
    Auto,
    Spin,
}

impl Link {
    pub(crate) fn channel(&self, address: &Address) -> Result<ChannelBuilder> {
        let builder = Channel::builder(address)
            .wait(self.wait())
            .max_message(MAX_MESSAGE);
        let builder = self
            .traffic_class
            .into_iter()
            .fold(builder, ChannelBuilder::traffic_class);
        let builder = self
            .source
            .into_iter()
            .fold(builder, ChannelBuilder::source);
        let builder = self.device.iter().fold(builder, ChannelBuilder::device);
        let rails = self
            .rails
            .clone()
            .map(|it| it.queue_pairs(self.queue_pairs.unwrap_or(1).into()));
        let builder = rails.into_iter().fold(builder, ChannelBuilder::rails);
        let builder = self.fallback.iter().fold(builder, ChannelBuilder::fallback);
        let builder = self
            .resume
            .into_iter()
            .fold(builder, ChannelBuilder::resume);
        self.tls.secure_channel(match self.keepalive {
            Some((interval, timeout)) => builder.keepalive(interval, timeout),
            None => builder,
        })
    }

    pub(crate) async fn connect(&self, address: &Address) -> Result<Channel> {
        let channel = self.channel(address)?.connect().await;
        channel.with_context(|| format!("cannot reach {address}"))
    }

    pub(crate) fn server(&self) -> Result<Server> {
        let builder = Server::builder().wait(self.wait()).max_message(MAX_MESSAGE);
        let builder = self
            .traffic_class
            .into_iter()
            .fold(builder, Server::traffic_class);
        self.tls.secure_server(match self.keepalive {
            Some((interval, timeout)) => builder.keepalive(interval, timeout),
            None => builder,
        })
    }

    /// The first option that was given and that only a client has.
    pub(crate) fn client_option(&self) -> Option<&'static str> {
        let fallback = self.fallback.as_ref().map(|_| "--fallback");
        let name = self.tls.tls_name.as_ref().map(|_| "--tls-name");
        let source = self.source.map(|_| "--source");
        fallback
            .or(self.resume.map(|_| "--resume"))
            .or(source)
            .or(self.device.as_ref().map(|_| "--device"))
            .or(self.rails.as_ref().map(|_| "--rails"))
            .or(name)
    }

    /// How long a peer may be silent before it is given up.
    pub(crate) fn keepalive(&self) -> Duration {
        let given = self.keepalive.map(|(interval, timeout)| interval + timeout);
        given.unwrap_or(Duration::from_secs(5 + 10))
    }

    fn wait(&self) -> Wait {
        match self.wait {
            Waiting::Sleep => Wait::Sleep,
            Waiting::Auto => Wait::SpinThenSleep,
            Waiting::Spin => Wait::Spin,
        }
    }
}

/// A duration that may be zero.
pub(crate) fn pause(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= Duration::from_secs(86_400) => Ok(duration),
        Ok(_) => Err("the most is 24h".into()),
        Err(error) => Err(like(error, "200ms or 5s")),
    }
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    match pause(text)? {
        short if short < Duration::from_millis(1) => Err("the least is 1ms".into()),
        duration => Ok(duration),
    }
}

pub(crate) fn size(text: &str) -> Result<usize, String> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) if size.0 <= 1 << 30 => Ok(size.0 as usize),
        Ok(_) => Err("the most is 1GiB".into()),
        Err(_) => Err(like("not a size", "64, 4KiB or 1MiB")),
    }
}

fn rails(text: &str) -> Result<Rails, String> {
    match Vec::from_iter(text.split(',').map(str::trim))[..] {
        ["all"] => Ok(Rails::all()),
        ref names if names.iter().all(|it| !["", "all"].contains(it)) => {
            Ok(Rails::on(names.iter().copied()))
        }
        _ => Err(like("not a list of cards", "mlx5_0,mlx5_1 or all")),
    }
}

fn keepalive(text: &str) -> Result<(Duration, Duration), String> {
    let parts = text.split_once(',');
    let (interval, timeout) = parts.ok_or_else(|| like("two durations are needed", "5s,10s"))?;
    Ok((duration(interval.trim())?, duration(timeout.trim())?))
}

fn like(fault: impl Display, example: &str) -> String {
    format!("{fault}; write it like {example}")
}
