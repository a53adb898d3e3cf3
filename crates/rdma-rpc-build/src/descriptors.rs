//! The descriptors that a server gives out through reflection.

use std::collections::HashSet;

use prost::Message;
use prost_types::FileDescriptorProto;

/// A `FileDescriptorSet` whose files stay encoded, which keeps options that prost would drop.
#[derive(Message)]
struct EncodedSet {
    #[prost(bytes = "vec", repeated, tag = "1")]
    files: Vec<Vec<u8>>,
}

/// Every file, decoded and encoded, without its comments. Imports come before their users.
pub(crate) struct Descriptors(Vec<(FileDescriptorProto, Vec<u8>)>);

impl Descriptors {
    pub(crate) fn new(mut compiler: protox::Compiler) -> Self {
        compiler.include_source_info(false);
        let encoded = EncodedSet::decode(&compiler.encode_file_descriptor_set()[..]);
        let encoded = encoded.expect("protox writes a valid set").files;
        let decoded = compiler.file_descriptor_set().file;
        Self(decoded.into_iter().zip(encoded).collect())
    }

    /// The encoded set of the files that define the services of `package`, and of all that they import.
    pub(crate) fn of_package(&self, package: &str) -> Vec<u8> {
        let (mut imports, mut files) = (HashSet::new(), Vec::new());
        for (file, encoded) in self.0.iter().rev() {
            if file.package() == package && !file.service.is_empty()
                || imports.contains(file.name())
            {
                imports.extend(file.dependency.iter().map(String::as_str));
                files.push(encoded.clone());
            }
        }
        files.reverse();
        EncodedSet { files }.encode_to_vec()
    }
}
