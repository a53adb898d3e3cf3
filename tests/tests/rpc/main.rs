//! Whole clients and servers, through generated code.

mod attachments;
mod broken_peers;
mod clusters;
mod conformance;
mod deadlines;
mod generated;
mod layers;
mod overload;
mod reconnect;
mod shutdown;
mod streams;
