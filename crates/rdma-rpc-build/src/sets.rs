//! Reading a descriptor set that protoc or buf has made.

use std::collections::HashMap;

use prost::Message;
use prost_types::{FileDescriptorProto, FileDescriptorSet};
use protox::{Compiler, file::DescriptorSetFileResolver};

use crate::{declarations, editions};

const HOW_TO_MAKE: &str = "make one, binary and uncompressed, with `protoc --include_imports \
    --include_source_info -o FILE` or `buf build -o FILE.binpb`";

/// A compiler that holds every file of the set, or the reason why there can be none.
pub(crate) fn compiler(encoded: &[u8]) -> Result<Compiler, String> {
    let not_a_set = |cause| format!("it is not a descriptor set ({cause}); {HOW_TO_MAKE}");
    let files = FileDescriptorSet::decode(encoded).map_err(|error| not_a_set(error.to_string()))?;
    let mut files = files.file;
    if files.is_empty() || files.iter().any(|file| file.name().is_empty()) {
        return Err(not_a_set("it has no files, or one with no name".into()));
    }
    // Sets may be concatenated, and then copies of a file need not agree on its comments.
    for file in &mut files {
        file.source_code_info = None;
    }
    let by_name = HashMap::from_iter(files.iter().map(|file| (file.name(), file)));
    for file in &files {
        check(file, &by_name).map_err(|cause| format!("{}: {cause}", file.name()))?;
    }

    // This resolver keeps the files encoded, and so keeps their custom options.
    let resolver = DescriptorSetFileResolver::decode(encoded);
    let resolver = resolver.map_err(|error| not_a_set(error.to_string()))?;
    let mut compiler = Compiler::with_file_resolver(resolver);
    compiler.include_imports(true).include_source_info(true);
    for name in files.iter().map(FileDescriptorProto::name) {
        (compiler.open_file(name)).map_err(|error| format!("{name}: {error}"))?;
    }
    for message in compiler.descriptor_pool().all_messages() {
        let fields = message.descriptor_proto().field.iter();
        if message.is_map_entry() && !fields.map(|field| field.name()).eq(["key", "value"]) {
            let (file, name) = (message.parent_file(), message.full_name());
            let cause = "is a map's entry, but its fields are not `key` and `value`";
            return Err(format!("{}: {name} {cause}", file.name()));
        }
    }
    Ok(compiler)
}

/// Finds what protox would explain badly, or would pass on for prost to panic at.
fn check(
    file: &FileDescriptorProto,
    set: &HashMap<&str, &FileDescriptorProto>,
) -> Result<(), String> {
    match file.syntax.as_deref() {
        None | Some("proto2" | "proto3") => {}
        Some("editions") => return Err(editions::UNSUPPORTED.into()),
        Some(other) => return Err(format!("the syntax {other:?} is unknown")),
    }
    if set[file.name()] != file {
        return Err("the set has two different files of this name".into());
    }
    let mut imports = file.dependency.iter();
    if let Some(import) = imports.find(|import| !set.contains_key(import.as_str())) {
        return Err(format!(
            "it imports {import}, which the set lacks; run protoc with `--include_imports`, or \
             buf without `--exclude-imports`"
        ));
    }
    let package = (file.package().split('.')).filter(|_| !file.package().is_empty());
    let declared = declarations::of(file).into_iter().map(|(_, name)| name);
    match package.chain(declared).find(|name| !is_identifier(name)) {
        Some(name) => Err(format!("{name:?} is not a valid name")),
        None => Ok(()),
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.contains(|c| c != '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
