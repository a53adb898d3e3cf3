//! Finding names that differ in protobuf, but would be the same in Rust.

use std::collections::HashMap;

use heck::{ToSnakeCase, ToUpperCamelCase};
use prost_build::Module;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FileDescriptorProto, ServiceDescriptorProto,
    field_descriptor_proto::{Label, Type},
};

use crate::scopes::join;

/// The Rust names that have been given out.
#[derive(Default)]
pub(crate) struct Names<'a> {
    /// Packages and types that are generated elsewhere.
    pub(crate) external: &'a [String],
    /// `"client"` and `"server"`, if those are generated.
    pub(crate) roles: Vec<&'static str>,
    /// The protobuf name that has each Rust name in each scope.
    pub(crate) taken: HashMap<(String, String), String>,
}

type Outcome = Result<(), String>;

impl Names<'_> {
    pub(crate) fn add_file(&mut self, file: &FileDescriptorProto) -> Outcome {
        let package = file.package();
        let module = Module::from_protobuf_package_name(package).to_string();
        self.add_types(&module, package, &file.message_type, &file.enum_type)?;
        let has_stubs = !self.roles.is_empty();
        let mut services = file.service.iter().filter(|_| has_stubs);
        services.try_for_each(|service| self.add_service(&module, package, service))
    }

    fn take(&mut self, scope: &str, rust: String, name: String) -> Outcome {
        match self
            .taken
            .insert((scope.into(), rust.clone()), name.clone())
        {
            Some(other) => Err(format!(
                "`{other}` and `{name}` would both be `{rust}` in Rust; rename one of them"
            )),
            None => Ok(()),
        }
    }

    fn is_generated(&self, name: &str) -> bool {
        let covers = |path: &String| {
            let rest = name.strip_prefix(path.trim_start_matches('.'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        !self.external.iter().any(covers)
    }

    fn add_types(
        &mut self,
        module: &str,
        scope: &str,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
    ) -> Outcome {
        let messages = messages.iter().filter(|it| !is_map_entry(it));
        let messages = messages.map(|it| (it.name(), Some(it)));
        for (short, message) in messages.chain(enums.iter().map(|it| (it.name(), None))) {
            let name = join(scope, short);
            if self.is_generated(&name) {
                self.take(module, short.to_upper_camel_case(), name.clone())?;
                message.map_or(Ok(()), |it| self.add_message(module, &name, it))?;
            }
        }
        Ok(())
    }

    fn add_message(&mut self, module: &str, name: &str, message: &DescriptorProto) -> Outcome {
        let inner = format!("{name} module");
        let mut oneofs = Vec::new();
        for field in &message.field {
            let (own, rust) = (join(name, field.name()), field.name().to_snake_case());
            if let Some(index) = field.oneof_index.filter(|_| !field.proto3_optional()) {
                oneofs.push(index as usize);
                self.take(
                    &format!("{name} oneof {index}"),
                    field.name().to_upper_camel_case(),
                    own,
                )?;
                continue;
            }
            self.take(name, rust.clone(), own.clone())?;
            // prost gives a field of an enum's type two methods.
            if field.r#type() == Type::Enum {
                let verb = if field.label() == Label::Repeated {
                    "push"
                } else {
                    "set"
                };
                self.take(name, format!("{rust}()"), own.clone())?;
                self.take(name, format!("{verb}_{rust}()"), own)?;
            }
        }
        for (_, oneof) in
            (message.oneof_decl.iter().enumerate()).filter(|it| oneofs.contains(&it.0))
        {
            self.take(name, oneof.name().to_snake_case(), join(name, oneof.name()))?;
        }
        let has_messages = !message.nested_type.iter().all(is_map_entry);
        if has_messages || !message.enum_type.is_empty() || !oneofs.is_empty() {
            self.take(module, message.name().to_snake_case(), name.into())?;
        }
        self.add_types(&inner, name, &message.nested_type, &message.enum_type)
    }

    fn add_service(
        &mut self,
        module: &str,
        package: &str,
        service: &ServiceDescriptorProto,
    ) -> Outcome {
        let name = join(package, service.name());
        for role in self.roles.clone() {
            self.take(
                module,
                format!("{}_{role}", service.name().to_snake_case()),
                name.clone(),
            )?;
        }
        for method in &service.method {
            let own = join(&name, method.name());
            self.take(&name, method.name().to_snake_case(), own.clone())?;
            if method.server_streaming() {
                self.take(
                    &name,
                    format!("{}Stream", method.name().to_upper_camel_case()),
                    own,
                )?;
            }
        }
        Ok(())
    }
}

fn is_map_entry(message: &DescriptorProto) -> bool {
    message.options.as_ref().is_some_and(|it| it.map_entry())
}
