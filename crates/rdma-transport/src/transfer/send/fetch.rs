//! Bytes of device memory on their way to the host, from where they are sent.

use std::{
    ops::Range,
    task::{Poll, Waker, ready},
};

use crate::{
    Error,
    memory::{Buffer, Source, copier::Copying},
};

pub(super) enum Fetch {
    Copying(Copying<Buffer>),
    Here(Source),
}

impl Fetch {
    pub(super) fn begin(source: &Source, range: Range<usize>) -> Self {
        let slice = source.as_device().expect("only device memory is fetched");
        Self::Copying(slice.place().read(range, source.clone()))
    }

    pub(super) fn here(&self) -> Option<&Source> {
        match self {
            Self::Here(copy) => Some(copy),
            Self::Copying(_) => None,
        }
    }

    /// It is of no more use after an error.
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Result<&Source, Error>> {
        if let Self::Copying(copying) = self {
            *self = Self::Here(ready!(copying.poll_with(waker))?.into());
        }
        self.here()
            .map_or(Poll::Pending, |copy| Poll::Ready(Ok(copy)))
    }
}
