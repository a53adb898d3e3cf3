//! The module of a service's client.

use prost_build::{Method, Service};
use prost_types::method_options::IdempotencyLevel;

use crate::names::{self, ALLOW, docs};

pub(crate) fn generate(service: &Service) -> String {
    let (module, client) = names::of_role(service, "Client");
    let (name, docs) = (names::full_name(service), docs(&service.comments));
    let methods: String = service
        .methods
        .iter()
        .map(|each| method(service, each))
        .collect();
    format!(
        "/// The client of `{name}`.
        pub mod {module} {{
            {ALLOW}
            {docs}
            pub struct {client}<T = ::rdma_rpc::Channel>(::rdma_rpc::raw::Client<T>);

            impl {client} {{
                /// Connects with default settings.
                pub async fn connect(
                    address: impl ::rdma_rpc::ToAddress,
                ) -> ::core::result::Result<Self, ::rdma_rpc::Error> {{
                    ::rdma_rpc::Channel::connect(address).await.map(Self::new)
                }}
            }}

            impl<T: ::rdma_rpc::RpcService> {client}<T> {{
                /// A client over a channel, or over any tower stack around one.
                pub fn new(service: T) -> Self {{
                    Self(::rdma_rpc::raw::Client::new(service))
                }}

                /// A client whose every request passes `interceptor` first.
                pub fn with_interceptor<I>(
                    service: T,
                    interceptor: I,
                ) -> {client}<::rdma_rpc::interceptor::InterceptedService<T, I>>
                where
                    I: ::rdma_rpc::interceptor::Interceptor + ::core::marker::Send + 'static,
                {{
                    {client}::new(::rdma_rpc::interceptor::InterceptedService::new(service, interceptor))
                }}

                {methods}
            }}

            impl<T> ::core::clone::Clone for {client}<T> {{
                fn clone(&self) -> Self {{
                    Self(self.0.clone())
                }}
            }}

            impl<T> ::core::fmt::Debug for {client}<T> {{
                fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {{
                    f.write_str({client:?})
                }}
            }}
        }}
        "
    )
}

fn method(service: &Service, method: &Method) -> String {
    let (input, output) = names::message_types(method);
    let mut descriptor = format!(
        "::rdma_rpc::Method::from_static({:?})",
        names::path(service, method)
    );
    if method.options.idempotency_level() != IdempotencyLevel::IdempotencyUnknown {
        descriptor += ".idempotent()";
    }
    let (argument, request) = match method.client_streaming {
        true => ("IntoStreamingRequest", "request.into_streaming_request()"),
        false => (
            "IntoRequest",
            "request.into_request().map(::rdma_rpc::Body::from_message)",
        ),
    };
    let (output, finish) = match method.server_streaming {
        true => {
            descriptor += ".server_streaming()";
            (
                format!("::rdma_rpc::Streaming<{output}>"),
                "stream_response",
            )
        }
        false => (output, "single_response"),
    };
    let body = match method.client_streaming || method.server_streaming {
        true => format!(
            "let call = self.0.call({request}.with_method({descriptor}));
            ::rdma_rpc::codegen::{finish}(call).await"
        ),
        false => format!(
            "::rdma_rpc::codegen::unary(&self.0, request.into_request().with_method({descriptor})).await"
        ),
    };
    let deprecated = if method.options.deprecated() {
        "#[deprecated]"
    } else {
        ""
    };
    let (name, docs) = (names::function(method), docs(&method.comments));
    format!(
        "{docs}{deprecated}
        pub async fn {name}(
            &self,
            request: impl ::rdma_rpc::{argument}<{input}>,
        ) -> ::core::result::Result<::rdma_rpc::Response<{output}>, ::rdma_rpc::Status> {{
            {body}
        }}
        "
    )
}
