//! Safe, owned RDMA verbs and an async connection manager.
