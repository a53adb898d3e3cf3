//! The module of a service's trait and server.

use prost_build::{Method, Service};

use crate::{
    dynamic,
    names::{self, ALLOW, docs},
};

/// The descriptors of a package's services. They are written once, for its first server.
pub(crate) enum Descriptors<'a> {
    Here(&'a [u8]),
    /// The path of that server, from the package's module.
    Those(&'a str),
}

pub(crate) fn generate(service: &Service, descriptors: Descriptors<'_>, with_dyn: bool) -> String {
    let (module, server) = names::of_role(service, "Server");
    let (name, docs) = (names::full_name(service), docs(&service.comments));
    let handlers = &service.name;
    let declarations: String = service.methods.iter().map(declaration).collect();
    let arms: String = service
        .methods
        .iter()
        .map(|method| arm(service, method))
        .collect();
    let object = match with_dyn {
        true => dynamic::generate(service),
        false => String::new(),
    };
    let descriptors = match descriptors {
        Descriptors::Here(set) => format!("b\"{}\"", set.escape_ascii()),
        Descriptors::Those(server) => {
            format!(
                "<super::{server}<()> as ::rdma_rpc::server::NamedService>::FILE_DESCRIPTOR_SET"
            )
        }
    };
    format!(
        "/// The server of `{name}`.
        pub mod {module} {{
            {ALLOW}
            {docs}
            pub trait {handlers}: ::core::marker::Send + ::core::marker::Sync + 'static {{
                {declarations}
            }}

            {object}

            /// Serves `{name}` with the handlers of `T`.
            pub struct {server}<T>(::std::sync::Arc<T>);

            impl<T> {server}<T> {{
                /// A server of these handlers.
                pub fn new(handlers: T) -> Self {{
                    Self(::std::sync::Arc::new(handlers))
                }}

                /// A server of handlers that are shared with other code.
                pub fn from_arc(handlers: ::std::sync::Arc<T>) -> Self {{
                    Self(handlers)
                }}

                /// A server whose every request passes `interceptor` first.
                pub fn with_interceptor<I: ::rdma_rpc::interceptor::Interceptor>(
                    handlers: T,
                    interceptor: I,
                ) -> ::rdma_rpc::interceptor::InterceptedService<Self, I> {{
                    ::rdma_rpc::interceptor::InterceptedService::new(Self::new(handlers), interceptor)
                }}
            }}

            impl<T: self::{handlers}> ::rdma_rpc::codegen::Service<::rdma_rpc::Request<::rdma_rpc::Body>>
                for {server}<T>
            {{
                type Response = ::rdma_rpc::Response<::rdma_rpc::Body>;
                type Error = ::rdma_rpc::Status;
                type Future = ::rdma_rpc::codegen::Reply;

                fn poll_ready(
                    &mut self,
                    _: &mut ::core::task::Context<'_>,
                ) -> ::core::task::Poll<::core::result::Result<(), ::rdma_rpc::Status>> {{
                    ::core::task::Poll::Ready(::core::result::Result::Ok(()))
                }}

                fn call(&mut self, request: ::rdma_rpc::Request<::rdma_rpc::Body>) -> Self::Future {{
                    let handlers = ::std::sync::Arc::clone(&self.0);
                    match request.method().path() {{
                        {arms}
                        _ => ::rdma_rpc::codegen::unknown_method(&request),
                    }}
                }}
            }}

            impl<T> ::rdma_rpc::server::NamedService for {server}<T> {{
                const NAME: &'static str = {name:?};
                const FILE_DESCRIPTOR_SET: &'static [u8] = {descriptors};
            }}

            impl<T> ::core::clone::Clone for {server}<T> {{
                fn clone(&self) -> Self {{
                    Self(::std::sync::Arc::clone(&self.0))
                }}
            }}

            impl<T> ::core::fmt::Debug for {server}<T> {{
                fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {{
                    f.write_str({server:?})
                }}
            }}
        }}
        "
    )
}

fn declaration(method: &Method) -> String {
    let (mut input, mut output) = names::message_types(method);
    let (name, docs) = (names::function(method), docs(&method.comments));
    let mut stream_type = String::new();
    if method.client_streaming {
        input = format!("::rdma_rpc::Streaming<{input}>");
    }
    if method.server_streaming {
        let stream = names::stream_type(method);
        stream_type = format!(
            "/// What `{name}` returns: any stream of its messages, or of results of them.
            type {stream}: ::rdma_rpc::MessageStream<{output}>;\n"
        );
        output = format!("Self::{stream}");
    }
    format!(
        "{stream_type}{docs}
        fn {name}(
            &self,
            request: ::rdma_rpc::Request<{input}>,
        ) -> impl ::core::future::Future<
            Output = ::core::result::Result<::rdma_rpc::Response<{output}>, ::rdma_rpc::Status>,
        > + ::core::marker::Send;
        "
    )
}

fn arm(service: &Service, method: &Method) -> String {
    let request = match method.client_streaming {
        true => "::rdma_rpc::codegen::stream_request(request)",
        false => {
            "match ::rdma_rpc::codegen::is_whole(&request) {
                true => ::rdma_rpc::codegen::whole_request(request)?,
                false => ::rdma_rpc::codegen::single_request(request).await?,
            }"
        }
    };
    let erase = match method.server_streaming {
        true => "::rdma_rpc::MessageStream::into_body",
        false => "::rdma_rpc::Body::from_message",
    };
    let (path, name) = (names::path(service, method), names::function(method));
    format!(
        "{path:?} => ::std::boxed::Box::pin(async move {{
            let request = {request};
            let response = T::{name}(&handlers, request).await?;
            ::core::result::Result::Ok(response.map({erase}))
        }}),
        "
    )
}
