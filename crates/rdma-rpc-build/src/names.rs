//! How a service's parts are named in Rust and on the wire.

use heck::{ToSnakeCase, ToUpperCamelCase};
use prost_build::{Comments, Method, Service};

/// Lints that a user may have switched on, and cannot fix in generated code.
pub(crate) const ALLOW: &str = "#![allow(dead_code, deprecated, missing_docs, unreachable_pub, unused, clippy::all, clippy::pedantic)]";

/// `package.Service`
pub(crate) fn full_name(service: &Service) -> String {
    match service.package.as_str() {
        "" => service.proto_name.clone(),
        package => format!("{package}.{}", service.proto_name),
    }
}

pub(crate) fn path(service: &Service, method: &Method) -> String {
    format!("/{}/{}", full_name(service), method.proto_name)
}

/// The module and the type of a service's `"Client"` or `"Server"`.
pub(crate) fn of_role(service: &Service, role: &str) -> (String, String) {
    let name = format!("{}{role}", service.proto_name.to_upper_camel_case());
    let module = format!(
        "{}_{}",
        service.proto_name.to_snake_case(),
        role.to_lowercase()
    );
    (identifier(module), identifier(name))
}

/// A name such as `_3D` loses its underscore with its case.
fn identifier(name: String) -> String {
    match name.starts_with(|c: char| c.is_ascii_digit()) {
        true => format!("_{name}"),
        false => name,
    }
}

pub(crate) fn dyn_trait(service: &Service) -> String {
    format!("Dyn{}", service.proto_name.to_upper_camel_case())
}

pub(crate) fn function(method: &Method) -> String {
    match method.name.as_str() {
        "new" | "connect" | "with_interceptor" | "clone" => format!("{}_", method.name),
        name => name.to_owned(),
    }
}

pub(crate) fn stream_type(method: &Method) -> String {
    identifier(format!("{}Stream", method.proto_name.to_upper_camel_case()))
}

/// The request and response types, as seen from a module inside the package's.
pub(crate) fn message_types(method: &Method) -> (String, String) {
    let from_inside = |rust: &str| {
        let primitive = matches!(
            rust,
            "()" | "bool" | "f32" | "f64" | "i32" | "i64" | "u32" | "u64"
        );
        match primitive || rust.starts_with("::") || rust.starts_with("crate::") {
            true => rust.to_owned(),
            false => format!("super::{rust}"),
        }
    };
    (
        from_inside(&method.input_type),
        from_inside(&method.output_type),
    )
}

pub(crate) fn docs(comments: &Comments) -> String {
    let mut text = String::new();
    comments.append_with_indent(0, &mut text);
    text
}
