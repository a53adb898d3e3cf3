//! Giving each package the file that `include_proto!` looks for.

use std::{collections::BTreeMap, fs, io, path::Path};

use prost_build::Module;
use prost_types::FileDescriptorSet;

/// Each package's name, and whether it has anything to generate code for.
pub(crate) struct Packages(BTreeMap<String, bool>);

impl Packages {
    pub(crate) fn of(files: &FileDescriptorSet) -> Self {
        let mut packages = BTreeMap::new();
        for file in files.file.iter().filter(|it| !it.package().is_empty()) {
            let items = file.message_type.len() + file.enum_type.len() + file.service.len();
            *packages.entry(file.package().into()).or_default() |= items > 0;
        }
        Self(packages)
    }

    /// prost names a file after its Rust module, as `google.r#type.rs`, and writes none for a package that
    /// only has options. Its own files stay, since its `include_file` names them.
    pub(crate) fn write_files(&self, folder: &Path) -> io::Result<()> {
        for (package, &has_items) in &self.0 {
            let wanted = folder.join(format!("{package}.rs"));
            let written =
                folder.join(Module::from_protobuf_package_name(package).to_file_name_or("_"));
            let code = match has_items {
                true if wanted != written && written.exists() => fs::read(written)?,
                // Another run may have generated this package's other files.
                false if !wanted.exists() => Vec::new(),
                _ => continue,
            };
            if !fs::read(&wanted).is_ok_and(|old| old == code) {
                fs::write(wanted, code)?;
            }
        }
        Ok(())
    }
}
