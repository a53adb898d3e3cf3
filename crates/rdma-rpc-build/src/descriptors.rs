//! The descriptors that a server gives out through reflection.

use prost::Message;
use prost_build::Service;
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

    /// The encoded set of the file that defines `service`, and of all that it imports.
    pub(crate) fn of_service(&self, service: &Service) -> Vec<u8> {
        let defines = |file: &FileDescriptorProto| {
            let mut names = file.service.iter().map(|known| known.name());
            file.package() == service.package && names.any(|name| name == service.proto_name)
        };
        let (mut imports, mut files) = (Vec::new(), Vec::new());
        for (file, encoded) in self.0.iter().rev() {
            if defines(file) || imports.contains(&file.name()) {
                imports.extend(file.dependency.iter().map(String::as_str));
                files.insert(0, encoded.clone());
            }
        }
        EncodedSet { files }.encode_to_vec()
    }
}
