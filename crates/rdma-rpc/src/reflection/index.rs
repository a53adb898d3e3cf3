//! Finding the file that has a name, or that defines a symbol or an extension.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::{DecodeError, Message};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
};

use super::pb::{
    ExtensionNumberResponse, FileDescriptorResponse, ListServiceResponse, ServiceResponse,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use crate::{Error, ErrorKind, Status};

/// A `FileDescriptorSet` whose files stay encoded, which keeps options that prost would drop.
#[derive(Message)]
struct EncodedSet {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    files: Vec<Bytes>,
}

/// A position in [`Index::files`].
type FileId = usize;

struct File {
    encoded: Bytes,
    /// From the same service's set: services built apart may each have a `types.proto`.
    imports: Vec<FileId>,
}

#[derive(Default)]
pub(super) struct Index {
    services: BTreeSet<String>,
    files: Vec<File>,
    names: BTreeMap<String, FileId>,
    symbols: BTreeMap<String, FileId>,
    /// For every message, its extensions by number.
    extensions: BTreeMap<String, BTreeMap<i32, FileId>>,
}

impl Index {
    /// A fallback is taken to serve every service in `sets`.
    pub(super) fn new<'a>(
        services: impl Iterator<Item = (&'a str, &'static [u8])>,
        sets: &[Bytes],
        has_fallback: bool,
    ) -> Result<Self, Error> {
        let invalid = |whose, error| {
            let text = format!("the descriptors {whose} are invalid: {error}");
            Error::new(ErrorKind::InvalidInput, text)
        };
        let (mut index, mut names) = (Self::default(), BTreeSet::new());
        // The services of a package share one set.
        let mut seen = BTreeSet::new();
        for (name, set) in services {
            names.insert(name.to_owned());
            if seen.insert(set) {
                let added = index.add_set(Bytes::from_static(set));
                added.map_err(|error| invalid(format!("of the service {name}"), error))?;
            }
        }
        for set in sets {
            let added = index.add_set(set.clone());
            let declared =
                added.map_err(|error| invalid("given to add_descriptors".into(), error))?;
            names.extend(declared.into_iter().filter(|_| has_fallback));
        }
        // Tools fail as a whole on a listed service that cannot be described.
        let (known, unknown) =
            (names.into_iter()).partition(|name| index.symbols.contains_key(name));
        index.services = known;
        if !unknown.is_empty() {
            tracing::warn!(services = ?unknown, "reflection leaves these out; give it their files with add_descriptors");
        }
        Ok(index)
    }

    pub(super) fn answer(&self, question: &MessageRequest) -> Result<MessageResponse, Status> {
        let missing = |what| Status::not_found(format!("the server knows no such {what}"));
        let (file, what) = match question {
            MessageRequest::FileByFilename(name) => (self.names.get(name), "file"),
            MessageRequest::FileContainingSymbol(name) => (self.symbols.get(bare(name)), "symbol"),
            MessageRequest::FileContainingExtension(wanted) => {
                let known = self.extensions.get(bare(&wanted.containing_type));
                let file = known.and_then(|known| known.get(&wanted.extension_number));
                (file, "extension")
            }
            MessageRequest::AllExtensionNumbersOfType(name) => {
                let known = self.extensions.get(bare(name));
                let numbers = known.ok_or_else(|| missing("message"))?.keys();
                let found = ExtensionNumberResponse {
                    base_type_name: name.clone(),
                    extension_number: numbers.copied().collect(),
                };
                return Ok(MessageResponse::AllExtensionNumbersResponse(found));
            }
            MessageRequest::ListServices(_) => {
                let names = self.services.iter().cloned();
                let service = names.map(|name| ServiceResponse { name }).collect();
                let found = ListServiceResponse { service };
                return Ok(MessageResponse::ListServicesResponse(found));
            }
        };
        let found = FileDescriptorResponse {
            file_descriptor_proto: self.with_imports(*file.ok_or_else(|| missing(what))?),
        };
        Ok(MessageResponse::FileDescriptorResponse(found))
    }

    fn with_imports(&self, file: FileId) -> Vec<Bytes> {
        let (mut found, mut seen, mut wanted) = (Vec::new(), BTreeSet::new(), vec![file]);
        while let Some(file) = wanted.pop() {
            if seen.insert(file) {
                found.push(self.files[file].encoded.clone());
                wanted.extend(&self.files[file].imports);
            }
        }
        found
    }

    /// Returns the services that it declares.
    fn add_set(&mut self, set: Bytes) -> Result<Vec<String>, DecodeError> {
        let (encoded, mut services) = (EncodedSet::decode(set)?.files, Vec::new());
        let files = encoded.iter().cloned().map(FileDescriptorProto::decode);
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let names = files.iter().map(FileDescriptorProto::name);
        let ids: BTreeMap<_, _> = names.zip(self.files.len()..).collect();
        for (file, encoded) in files.iter().zip(encoded) {
            self.add_file(file, self.files.len(), &mut services);
            let imports = (file.dependency.iter())
                .filter_map(|name| ids.get(name.as_str()).copied())
                .collect();
            self.files.push(File { encoded, imports });
        }
        Ok(services)
    }

    fn add_file(&mut self, file: &FileDescriptorProto, id: FileId, services: &mut Vec<String>) {
        self.names.entry(file.name().into()).or_insert(id);
        let package = file.package();
        self.add_types(package, &file.message_type, &file.enum_type, id);
        self.add_extensions(package, &file.extension, id);
        for service in &file.service {
            let scope = self.add_symbol(package, service.name(), id);
            for method in &service.method {
                self.add_symbol(&scope, method.name(), id);
            }
            services.push(scope);
        }
    }

    fn add_types(
        &mut self,
        scope: &str,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
        id: FileId,
    ) {
        for message in messages {
            let scope = self.add_symbol(scope, message.name(), id);
            let fields = message.field.iter().map(|field| field.name());
            for name in fields.chain(message.oneof_decl.iter().map(|oneof| oneof.name())) {
                self.add_symbol(&scope, name, id);
            }
            self.add_types(&scope, &message.nested_type, &message.enum_type, id);
            self.add_extensions(&scope, &message.extension, id);
            self.extensions.entry(scope).or_default();
        }
        for each in enums {
            self.add_symbol(scope, each.name(), id);
            // A value is a sibling of its enum, not a child.
            for value in &each.value {
                self.add_symbol(scope, value.name(), id);
            }
        }
    }

    fn add_extensions(&mut self, scope: &str, fields: &[FieldDescriptorProto], id: FileId) {
        for field in fields {
            self.add_symbol(scope, field.name(), id);
            let extended = self.extensions.entry(bare(field.extendee()).into());
            extended.or_default().entry(field.number()).or_insert(id);
        }
    }

    /// Returns the full name.
    fn add_symbol(&mut self, scope: &str, name: &str, id: FileId) -> String {
        let symbol = bare(&format!("{scope}.{name}")).to_owned();
        self.symbols.entry(symbol.clone()).or_insert(id);
        symbol
    }
}

fn bare(name: &str) -> &str {
    name.strip_prefix('.').unwrap_or(name)
}
