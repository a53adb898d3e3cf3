//! The trait object of a service's handlers, for its server's module.
//!
//! Users implement and call only the service's own trait. The methods here have other names, so
//! that a call is not ambiguous with both traits in scope.

use prost_build::{Method, Service};

use crate::names;

pub(crate) fn generate(service: &Service) -> String {
    let (handlers, object) = (&service.name, names::dyn_trait(service));
    let (mut declarations, mut boxing, mut forwarding) =
        (String::new(), String::new(), String::new());
    for method in &service.methods {
        let name = names::function(method);
        let boxed = format!("__{}", name.trim_start_matches("r#"));
        let (request, output) = types(method);
        let result =
            format!("::core::result::Result<::rdma_rpc::Response<{output}>, ::rdma_rpc::Status>");
        let signature = format!(
            "fn {boxed}(&self, request: {request}) -> ::rdma_rpc::codegen::BoxFuture<'_, {result}>"
        );
        let mut future = format!("<T as self::{handlers}>::{name}(self, request)");
        if method.server_streaming {
            future = format!("::rdma_rpc::codegen::erase_stream({future})");
            forwarding += &format!("type {} = {output};\n", names::stream_type(method));
        }
        declarations += &format!("#[doc(hidden)] {signature};\n");
        boxing += &format!("{signature} {{ ::std::boxed::Box::pin({future}) }}\n");
        forwarding += &format!(
            "fn {name}(
                &self,
                request: {request},
            ) -> impl ::core::future::Future<Output = {result}> + ::core::marker::Send {{
                {object}::{boxed}(&**self, request)
            }}
            "
        );
    }
    format!(
        "/// Any `{handlers}`, as a trait object.
        ///
        /// Every `{handlers}` has this trait, and `Arc<dyn {object}>` is a `{handlers}` in its turn.
        pub trait {object}: ::core::marker::Send + ::core::marker::Sync + 'static {{
            {declarations}
        }}

        impl<T: self::{handlers}> {object} for T {{
            {boxing}
        }}

        impl self::{handlers} for ::std::sync::Arc<dyn {object}> {{
            {forwarding}
        }}
        "
    )
}

/// The request that a method takes, and what its response holds.
fn types(method: &Method) -> (String, String) {
    let (mut input, mut output) = names::message_types(method);
    if method.client_streaming {
        input = format!("::rdma_rpc::Streaming<{input}>");
    }
    if method.server_streaming {
        output = format!("::rdma_rpc::codegen::ErasedStream<{output}>");
    }
    (format!("::rdma_rpc::Request<{input}>"), output)
}
