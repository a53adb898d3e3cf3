//! Addresses such as `rdma://node1:7471`.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    net::{Ipv6Addr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use crate::{Error, ErrorKind};

/// Where to listen or connect.
///
/// | Form | Meaning |
/// |---|---|
/// | `rdma://host:port`, `rdma://[v6]:port` | A reliable connection on InfiniBand, RoCE or iWARP |
/// | `ib://[gid]:port` | The same, for InfiniBand without IPoIB |
/// | `tcp://host:port` | The same frames over TCP |
/// | `mem://name` | A simulated fabric inside this process |
/// | `grpc://host:port` | Ordinary gRPC on HTTP/2. Only for `rdma-rpc`'s server to listen on |
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    scheme: Scheme,
    host: Arc<str>,
    port: u16,
    looked_up: LookedUp,
}

/// The name that a numeric address was found under. It has no part in comparisons.
#[derive(Clone, Default, Eq)]
struct LookedUp(Option<Arc<str>>);

impl PartialEq for LookedUp {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl PartialOrd for LookedUp {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for LookedUp {
    fn cmp(&self, _: &Self) -> Ordering {
        Ordering::Equal
    }
}

impl Hash for LookedUp {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// The fabric that an [`Address`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// `rdma://`
    Rdma,
    /// `ib://`
    Ib,
    /// `tcp://`
    Tcp,
    /// `mem://`
    Mem,
    /// `grpc://`
    Grpc,
}

const FORMS: &str = "rdma://host:port, ib://[gid]:port, tcp://host:port or mem://name";

impl Address {
    /// The fabric.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The host name, IP address or GID without brackets, or the name of a `mem://` address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port; 0 for `mem://`.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Looks the host up, and returns one numeric address for each result.
    ///
    /// An address that needs no look-up is returned as it is. The others remember the name, which TLS
    /// then verifies.
    pub async fn lookup(&self) -> Result<Vec<Address>, Error> {
        if self.scheme == Scheme::Mem || self.socket().is_some() {
            return Ok(vec![self.clone()]);
        }
        let sockets = tokio::net::lookup_host((&*self.host, self.port))
            .await
            .map_err(|error| {
                let text = format!("cannot resolve the name {:?}: {error}", self.host);
                Error::new(ErrorKind::Unreachable, text)
            })?;
        let mut found = Vec::new();
        for address in sockets.map(|socket| self.at(socket).found_for(self)) {
            if !found.contains(&address) {
                found.push(address);
            }
        }
        Ok(found)
    }

    /// The host as it was written, before any look-up.
    pub(crate) fn name(&self) -> &Arc<str> {
        self.looked_up.0.as_ref().unwrap_or(&self.host)
    }

    /// The same address, at which TLS verifies the host of `original` and not this one's own. That is
    /// for an address which something other than [`lookup`](Self::lookup) has found for `original`.
    #[must_use]
    pub fn found_for(self, original: &Address) -> Self {
        let looked_up = LookedUp(Some(original.name().clone()));
        Self { looked_up, ..self }
    }

    /// The host and port, if the host is numeric. A GID reads as an IPv6 address.
    pub(crate) fn socket(&self) -> Option<SocketAddr> {
        self.authority().parse().ok()
    }

    /// The same fabric at another place. A `mem://` address stays as it is.
    pub(crate) fn at(&self, socket: SocketAddr) -> Address {
        let host = match socket {
            _ if self.scheme == Scheme::Mem => return self.clone(),
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => socket.ip().to_string(),
        };
        Address {
            scheme: self.scheme,
            host: host.into(),
            port: socket.port(),
            looked_up: LookedUp::default(),
        }
    }

    pub(crate) fn with_port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    fn authority(&self) -> String {
        match self.scheme {
            Scheme::Mem => self.host.to_string(),
            _ if self.host.contains(':') => format!("[{}]:{}", self.host, self.port),
            _ => format!("{}:{}", self.host, self.port),
        }
    }
}

fn parse(text: &str) -> Result<Address, String> {
    let (scheme, rest) = text
        .split_once("://")
        .ok_or_else(|| format!("it has no scheme; write {FORMS}"))?;
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "rdma" => Scheme::Rdma,
        "ib" => Scheme::Ib,
        "tcp" => Scheme::Tcp,
        "mem" => Scheme::Mem,
        "grpc" => Scheme::Grpc,
        _ => return Err(format!("the scheme is unknown; write {FORMS}")),
    };
    let rest = rest.strip_suffix('/').unwrap_or(rest);
    let (host, port) = match scheme {
        Scheme::Mem if is_name(rest) => (rest, 0),
        Scheme::Mem => return Err("a name consists of letters, digits, '.', '-' and '_'".into()),
        _ => parse_authority(rest)?,
    };
    if scheme == Scheme::Ib && host.parse::<Ipv6Addr>().is_err() {
        return Err("ib:// takes a GID in brackets, such as ib://[fe80::2:c903:0:1]:7471".into());
    }
    Ok(Address {
        scheme,
        host: host.into(),
        port,
        looked_up: LookedUp::default(),
    })
}

fn parse_authority(text: &str) -> Result<(&str, u16), String> {
    let (host, port) = text
        .rsplit_once(':')
        .filter(|_| !text.ends_with(']'))
        .ok_or("it has no port; add one, such as :7471")?;
    let port = Some(port)
        .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))
        .and_then(|digits| digits.parse().ok())
        .ok_or_else(|| format!("the port {port:?} is not a number from 0 to 65535"))?;
    match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(inner) => {
            let (ip, zone) = inner.split_once('%').unwrap_or((inner, "0"));
            if ip.parse::<Ipv6Addr>().is_err() || !is_name(zone) {
                return Err(format!("{inner:?} is not an IPv6 address"));
            }
            Ok((inner, port))
        }
        None if host.contains(':') => Err("an IPv6 address needs brackets: [::1]:7471".into()),
        None if host.is_empty() => Err("it has no host; 0.0.0.0 listens everywhere".into()),
        None if !is_name(host) => Err(format!("{host:?} is not a host name")),
        None => Ok((host, port)),
    }
}

fn is_name(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    !text.is_empty() && text.bytes().all(allowed)
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text.trim()).map_err(|why| {
            let text = format!("malformed address {text:?}: {why}");
            Error::new(ErrorKind::InvalidAddress, text)
        })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rdma => "rdma",
            Self::Ib => "ib",
            Self::Tcp => "tcp",
            Self::Mem => "mem",
            Self::Grpc => "grpc",
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An [`Address`], or text that should be one.
pub trait ToAddress {
    /// Parses or clones the address.
    fn to_address(&self) -> Result<Address, Error>;
}

impl ToAddress for Address {
    fn to_address(&self) -> Result<Address, Error> {
        Ok(self.clone())
    }
}

impl ToAddress for str {
    fn to_address(&self) -> Result<Address, Error> {
        self.parse()
    }
}

impl ToAddress for String {
    fn to_address(&self) -> Result<Address, Error> {
        self.parse()
    }
}

impl<T: ToAddress + ?Sized> ToAddress for &T {
    fn to_address(&self) -> Result<Address, Error> {
        T::to_address(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_prints_as_it_was_written() {
        for text in [
            "rdma://node-1.example:7471",
            "rdma://192.0.2.1:0",
            "rdma://[2001:db8::1]:7471",
            "rdma://[fe80::1%eth0]:7471",
            "ib://[fe80::2:c903:0:1]:1",
            "tcp://localhost:65535",
            "mem://a_name",
            "grpc://0.0.0.0:50051",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn case_space_and_a_final_slash_are_forgiven() {
        let address: Address = " RDMA://node1:7471/\n".parse().unwrap();
        assert_eq!(address.to_string(), "rdma://node1:7471");
    }

    #[test]
    fn a_malformed_address_names_its_fault() {
        for (text, fault) in [
            ("node1:7471", "no scheme"),
            ("http://node1:80", "scheme is unknown"),
            ("rdma://node1", "no port"),
            ("rdma://[::1]", "no port"),
            ("rdma://node1:70000", "0 to 65535"),
            ("rdma://node1:+1", "0 to 65535"),
            ("rdma://node1:1/path", "0 to 65535"),
            ("rdma://::1:7471", "needs brackets"),
            ("rdma://:7471", "no host"),
            ("rdma://a b:7471", "not a host name"),
            ("rdma://[nope]:7471", "not an IPv6 address"),
            ("ib://node1:7471", "takes a GID"),
            ("mem://", "letters, digits"),
        ] {
            let error = text.parse::<Address>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidAddress);
            assert!(error.to_string().contains(fault), "{error}");
        }
    }
}
