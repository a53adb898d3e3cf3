//! Files of certificates and keys. One that is refused gets an error that quotes none of it.

#![no_main]

use rdma_rpc::tls::{Certificate, Identity, ServerTlsConfig};
use rdma_transport::Config;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let settings = ServerTlsConfig::new().identity(Identity::from_pem(file, file));
    let settings = settings.client_ca_root(Certificate::from_pem(file));
    if let Err(error) = Config::new().server_tls(settings) {
        let text = error.to_string();
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
        let mut runs = file.windows(40).filter(|run| run.iter().all(is_base64));
        assert!(
            !runs.any(|run| text.contains(str::from_utf8(run).unwrap())),
            "{text}"
        );
    }
});
