//! Reading `.proto` files as editors save them.

use std::{
    env,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use protox::{
    Compiler, Error,
    file::{ChainFileResolver, File, FileResolver, GoogleFileResolver, IncludeFileResolver},
};

use crate::editions;

/// A compiler that looks under `includes`, and then among the well-known types.
pub(crate) fn compiler(includes: &[impl AsRef<Path>]) -> Compiler {
    let mut resolver = ChainFileResolver::new();
    for include in includes {
        resolver.add(Folder(include.as_ref().to_owned()));
    }
    resolver.add(GoogleFileResolver::new());
    Compiler::with_file_resolver(resolver)
}

/// In a build script, has cargo run it again when `path` changes.
pub(crate) fn watch(path: &Path) {
    if env::var_os("OUT_DIR").is_some() {
        println!("cargo::rerun-if-changed={}", path.display());
    }
}

struct Folder(PathBuf);

impl FileResolver for Folder {
    fn resolve_path(&self, path: &Path) -> Option<String> {
        IncludeFileResolver::new(self.0.clone()).resolve_path(path)
    }

    fn open_file(&self, name: &str) -> Result<File, Error> {
        let path = self.0.join(name);
        let opened = File::open(name, &path);
        if opened.as_ref().is_err_and(|error| !error.is_parse()) {
            return opened;
        }
        watch(&path);
        let text = fs::read_to_string(&path).map_err(|error| fault(name, error))?;
        // Only LF ends a `//` comment, so the first one would silently hide all the rest.
        if text.trim_end().contains('\r') && !text.trim_end().contains('\n') {
            return Err(fault(
                name,
                "its lines end in CR alone; save it with LF or CRLF",
            ));
        }
        // protoc skips a byte order mark, and protox does not.
        let unmarked = text.strip_prefix('\u{feff}');
        if let Some(line) = editions::declared_at(unmarked.unwrap_or(&text)) {
            return Err(fault(&format!("{name}:{line}"), editions::UNSUPPORTED));
        }
        match unmarked {
            Some(text) => File::from_source(name, text),
            None => opened,
        }
    }
}

fn fault(name: &str, cause: impl Display) -> Error {
    Error::new(crate::Error(format!("{name}: {cause}")))
}
