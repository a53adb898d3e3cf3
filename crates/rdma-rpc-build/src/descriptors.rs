//! The descriptors that a server gives out through reflection.

use prost::Message;
use prost_build::Service;
use prost_types::{FileDescriptorProto, FileDescriptorSet};

/// The file that defines `service` and all that it imports, encoded without their comments.
pub(crate) fn of_service(files: &FileDescriptorSet, service: &Service) -> Vec<u8> {
    let defines = |file: &FileDescriptorProto| {
        file.package() == service.package
            && file
                .service
                .iter()
                .any(|known| known.name() == service.proto_name)
    };
    // Imports come before the files that need them, so one pass from the end finds them all.
    let mut needed = Vec::<FileDescriptorProto>::new();
    for file in files.file.iter().rev() {
        let mut imports = needed.iter().flat_map(|file| &file.dependency);
        if defines(file) || imports.any(|import| import == file.name()) {
            needed.push(FileDescriptorProto {
                source_code_info: None,
                ..file.clone()
            });
        }
    }
    needed.reverse();
    FileDescriptorSet { file: needed }.encode_to_vec()
}
