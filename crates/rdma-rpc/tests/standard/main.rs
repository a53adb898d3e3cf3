//! gRPC's standard services.

mod generated;
mod health;
mod reflection;
