//! Stands for the `tls` module in a build without it. No value of these types can exist, so the
//! compiler removes every test for one.

use crate::Error;

#[derive(Debug)]
pub(crate) enum Handshaker {}

pub(crate) type Client = Handshaker;
pub(crate) type Server = Handshaker;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Chain {}

pub(crate) enum Records {}

pub(crate) fn is_same_holder(old: &Chain, _: &Chain) -> bool {
    match *old {}
}

impl Handshaker {
    pub(crate) async fn handshake<L>(&self, _: &mut L) -> Result<(), Error> {
        match *self {}
    }

    #[cfg(feature = "grpc")]
    pub(crate) async fn accept_http2<S>(&self, _: S) -> Result<(S, Chain), Error> {
        match *self {}
    }
}

impl Records {
    pub(crate) fn encrypt(&mut self, _: &[u8]) -> Result<&[u8], Error> {
        match *self {}
    }

    pub(crate) fn encrypt_in_place(&mut self, _: &mut [u8], _: usize) -> Result<usize, Error> {
        match *self {}
    }

    pub(crate) fn decrypt<F>(&mut self, _: &[u8], _: F) -> Result<(), Error> {
        match *self {}
    }
}
