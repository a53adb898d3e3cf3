//! Whole clients and servers, through generated code.

mod conformance;
mod generated;
