//! Resolving a file's partly qualified names, such as `common.Money`, as protoc does.
//!
//! The first part of such a name picks the nearest scope that has it. protoc looks only at what the file
//! imports, while protox looks at every file that it has read, and then finds nothing in that scope. So protox
//! is given the full names. One that does not resolve is left for it to report.

use std::collections::HashMap;

use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    UninterpretedOption,
};

/// The full names of a file's packages, types and extensions, and whether each can have others in it.
pub(crate) struct Symbols(HashMap<String, bool>);

impl Symbols {
    pub(crate) fn of(file: &FileDescriptorProto) -> Self {
        let package = file.package();
        let mut symbols = Self(enclosing(package).map(|it| (it.into(), true)).collect());
        symbols.add(
            package,
            &file.message_type,
            &file.enum_type,
            &file.extension,
        );
        symbols
    }

    fn add(
        &mut self,
        scope: &str,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
        extensions: &[FieldDescriptorProto],
    ) {
        self.0
            .extend(enums.iter().map(|it| (join(scope, it.name()), true)));
        self.0
            .extend(extensions.iter().map(|it| (join(scope, it.name()), false)));
        for message in messages {
            let name = join(scope, message.name());
            self.add(
                &name,
                &message.nested_type,
                &message.enum_type,
                &message.extension,
            );
            self.0.insert(name, true);
        }
    }
}

pub(crate) fn join(scope: &str, name: &str) -> String {
    match scope {
        "" => name.into(),
        _ => format!("{scope}.{name}"),
    }
}

/// `scope`, and then each that is further out, to the one with no name.
fn enclosing(scope: &str) -> impl Iterator<Item = &str> {
    let outer = scope.rmatch_indices('.').map(|(end, _)| &scope[..end]);
    [scope].into_iter().chain(outer).chain([""])
}

/// What a file can see: its own symbols, those of its imports, and those that they import publicly.
pub(crate) struct Visible<'a>(pub(crate) Vec<&'a Symbols>);

/// The options of every kind of declaration have this field, but no type in common.
macro_rules! options {
    ($owner:expr) => {
        $owner
            .options
            .iter_mut()
            .flat_map(|it| &mut it.uninterpreted_option)
    };
}

impl Visible<'_> {
    pub(crate) fn qualify(&self, file: &mut FileDescriptorProto) {
        let scope = &file.package().to_owned();
        self.in_options(scope, options!(file));
        self.in_fields(scope, &mut file.extension);
        self.in_types(scope, &mut file.message_type, &mut file.enum_type);
        for service in &mut file.service {
            self.in_options(scope, options!(service));
            for method in &mut service.method {
                self.in_options(scope, options!(method));
                let types = method.input_type.iter_mut().chain(&mut method.output_type);
                types.for_each(|name| self.resolve(scope, name));
            }
        }
    }

    fn in_types(
        &self,
        scope: &str,
        messages: &mut [DescriptorProto],
        enums: &mut [EnumDescriptorProto],
    ) {
        for each in enums {
            self.in_options(scope, options!(each));
            self.in_options(scope, each.value.iter_mut().flat_map(|it| options!(it)));
        }
        for message in messages {
            let inner = &join(scope, message.name());
            self.in_options(scope, options!(message));
            self.in_options(
                inner,
                message.oneof_decl.iter_mut().flat_map(|it| options!(it)),
            );
            self.in_options(
                scope,
                message
                    .extension_range
                    .iter_mut()
                    .flat_map(|it| options!(it)),
            );
            self.in_fields(inner, &mut message.field);
            self.in_fields(inner, &mut message.extension);
            self.in_types(inner, &mut message.nested_type, &mut message.enum_type);
        }
    }

    fn in_fields(&self, scope: &str, fields: &mut [FieldDescriptorProto]) {
        for field in fields {
            self.in_options(scope, options!(field));
            let types = field.type_name.iter_mut().chain(&mut field.extendee);
            types.for_each(|name| self.resolve(scope, name));
        }
    }

    fn in_options<'a>(
        &self,
        scope: &str,
        options: impl Iterator<Item = &'a mut UninterpretedOption>,
    ) {
        for part in options
            .flat_map(|it| &mut it.name)
            .filter(|it| it.is_extension)
        {
            self.resolve(scope, &mut part.name_part);
        }
    }

    fn resolve(&self, scope: &str, name: &mut String) {
        let Some((first, _)) = name.split_once('.').filter(|it| !it.0.is_empty()) else {
            return;
        };
        let find = |name: &str| {
            self.0
                .iter()
                .find_map(|symbols| symbols.0.get(name).copied())
        };
        let scope = enclosing(scope).find(|scope| find(&join(scope, first)) == Some(true));
        if let Some(full) = scope
            .map(|it| join(it, name))
            .filter(|it| find(it).is_some())
        {
            *name = format!(".{full}");
        }
    }
}
