//! Reading `.proto` files as editors save them.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    env,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use prost_types::FileDescriptorProto;
use protox::{
    Compiler, Error,
    file::{ChainFileResolver, File, FileResolver, GoogleFileResolver, IncludeFileResolver},
};

use crate::{
    editions,
    scopes::{Symbols, Visible},
};

/// A compiler that looks under `includes`, and then among the well-known types.
pub(crate) fn compiler(includes: &[impl AsRef<Path>]) -> Compiler {
    let mut folders = ChainFileResolver::new();
    for include in includes {
        folders.add(Folder(include.as_ref().to_owned()));
    }
    folders.add(GoogleFileResolver::new());
    let parsed = RefCell::default();
    Compiler::with_file_resolver(Sources { folders, parsed })
}

/// The file that would be read in place of `proto`, since it has the same name under an earlier folder.
pub(crate) fn shadow_of(proto: &Path, includes: &[impl AsRef<Path>]) -> Option<PathBuf> {
    let folders = || includes.iter().map(|it| it.as_ref().to_owned());
    let name = folders().find_map(|it| Folder(it).resolve_path(proto))?;
    let first = folders().map(|it| it.join(&name)).find(|it| it.exists())?;
    (first.canonicalize().ok()? != proto.canonicalize().ok()?).then_some(first)
}

/// In a build script, has cargo run it again when `path` changes.
pub(crate) fn watch(path: &Path) {
    if env::var_os("OUT_DIR").is_some() {
        println!("cargo::rerun-if-changed={}", path.display());
    }
}

/// Gives files whose names are [qualified](crate::scopes).
struct Sources {
    folders: ChainFileResolver,
    parsed: RefCell<HashMap<String, Rc<(FileDescriptorProto, Symbols)>>>,
}

impl Sources {
    fn parse(&self, name: &str) -> Result<Rc<(FileDescriptorProto, Symbols)>, Error> {
        if let Some(known) = self.parsed.borrow().get(name) {
            return Ok(known.clone());
        }
        let file = FileDescriptorProto::from(self.folders.open_file(name)?);
        let symbols = Symbols::of(&file);
        let parsed = Rc::new((file, symbols));
        self.parsed.borrow_mut().insert(name.into(), parsed.clone());
        Ok(parsed)
    }
}

impl FileResolver for Sources {
    fn resolve_path(&self, path: &Path) -> Option<String> {
        self.folders.resolve_path(path)
    }

    fn open_file(&self, name: &str) -> Result<File, Error> {
        let own = self.parse(name)?;
        let mut file = own.0.clone();
        // The compiler gets no source text, and so could not give the line.
        for (import, index) in file.dependency.iter().zip(0..) {
            if self
                .parse(import)
                .is_err_and(|error| error.is_file_not_found())
            {
                let mut places = file.source_code_info.iter().flat_map(|it| &it.location);
                let line = places
                    .find(|it| it.path == [3, index])
                    .map_or(0, |it| it.span[0])
                    + 1;
                return Err(fault(
                    &format!("{name}:{line}"),
                    format!("import '{import}' not found"),
                ));
            }
        }
        let (mut visible, mut wanted, mut seen) =
            (vec![own], file.dependency.clone(), HashSet::new());
        while let Some(name) = wanted.pop() {
            // The compiler reports an import that cannot be read.
            if seen.insert(name.clone())
                && let Ok(import) = self.parse(&name)
            {
                let public = import.0.public_dependency.iter();
                wanted
                    .extend(public.filter_map(|&at| import.0.dependency.get(at as usize).cloned()));
                visible.push(import);
            }
        }
        Visible(visible.iter().map(|it| &it.1).collect()).qualify(&mut file);
        Ok(file.into())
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
