//! The part of libibverbs' and librdmacm's ABI that this crate uses, loaded at run time.
//!
//! Nothing here needs a C toolchain. In its place, each macro that declares something also records
//! it for `header_tests`, which holds the record against the C headers. To use more of the ABI, add
//! it through the macros, under the name that rdma-sys gives it.
#![allow(non_camel_case_types)]

mod constants;
mod functions;
#[cfg(all(test, feature = "verbs"))]
mod header_tests;
mod inline;
mod structs;

pub(crate) use self::{constants::*, functions::*, inline::*, structs::*};
