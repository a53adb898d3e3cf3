//! Generates `rdma-rpc` clients and servers from `.proto` files. It needs no `protoc`.
//!
//! In `build.rs`:
//!
//! ```no_run
//! fn main() -> Result<(), rdma_rpc_build::Error> {
//!     rdma_rpc_build::compile_protos(&["proto/greeter.proto"], &["proto"])
//! }
//! ```
//!
//! Then `rdma_rpc::include_proto!("greeter.v1")` brings in the package's messages and, for a
//! service `Greeter`, the modules `greeter_client` and `greeter_server`.
//!
//! - `bytes` fields are `Bytes`, which a received message shares without a copy.
//! - A method whose `idempotency_level` is set is sent again after a lost connection.
//! - A method that would be named like a client's constructor gets a trailing underscore.
//! - Two names that would be the same in Rust, such as `GetID` and `GetId`, are an error.
//! - Comments become documentation that has no doctests and gives no warnings. Code blocks and HTML
//!   are shown as text, and only web addresses are links.
//! - Files are proto2 or proto3. One that declares an `edition` is refused, since prost has none.
//! - [`Builder::compile_descriptor_set`] starts from the output of protoc or buf.
//! - [`Builder::build_dyn`] lets handlers be chosen at run time, as an `Arc<dyn DynGreeter>`.
//! - The generated code needs no dependency but `rdma-rpc`.

#![forbid(unsafe_code)]

mod client;
mod collisions;
mod comments;
mod declarations;
mod descriptors;
mod dynamic;
mod editions;
mod markdown;
mod names;
mod packages;
mod scopes;
mod server;
mod sets;
mod sources;

use std::{
    collections::HashMap,
    env, fmt, fs,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
};

pub use prost_build;

use crate::{collisions::Names, comments::Comments, descriptors::Descriptors, packages::Packages};

/// Compiles `protos` with default options. Their imports are looked up under `includes`.
pub fn compile_protos(
    protos: &[impl AsRef<Path>],
    includes: &[impl AsRef<Path>],
) -> Result<(), Error> {
    configure().compile_protos(protos, includes)
}

/// Options for compiling.
///
/// ```no_run
/// # fn main() -> Result<(), rdma_rpc_build::Error> {
/// rdma_rpc_build::configure()
///     .build_server(false)
///     .extern_path(".common.v1", "::common_protos")
///     .prost(|config| _ = config.btree_map(["."]))
///     .compile_protos(&["proto/store.proto"], &["proto"])
/// # }
/// ```
pub fn configure() -> Builder {
    let mut config = prost_build::Config::new();
    config
        .bytes(["."])
        // The `.proto` file decides the names and sizes of a oneof's variants.
        .enum_attribute(".", "#[allow(clippy::all)]")
        .prost_path("::rdma_rpc::codegen::prost")
        .prost_types_path("::rdma_rpc::codegen::prost_types");
    Builder {
        config,
        client: true,
        server: true,
        dynamic: false,
        external: Vec::new(),
        out_dir: None,
        descriptor_path: None,
    }
}

/// Options for compiling, from [`configure`].
#[derive(Debug)]
#[must_use = "nothing is generated until `compile_protos` or `compile_descriptor_set`"]
pub struct Builder {
    config: prost_build::Config,
    client: bool,
    server: bool,
    dynamic: bool,
    external: Vec<String>,
    out_dir: Option<PathBuf>,
    descriptor_path: Option<PathBuf>,
}

impl Builder {
    /// Whether to generate clients. Default true.
    pub fn build_client(mut self, enable: bool) -> Self {
        self.client = enable;
        self
    }

    /// Whether to generate servers. Default true.
    pub fn build_server(mut self, enable: bool) -> Self {
        self.server = enable;
        self
    }

    /// Whether each server's module also has a trait for trait objects. Default false.
    ///
    /// For a service `Greeter` it is `DynGreeter`, which every `Greeter` has. An
    /// `Arc<dyn DynGreeter>` is itself a `Greeter`, so it can be served, or called directly. A call
    /// through it costs one more allocation. `Streaming::from_stream` reads a stream that it returns.
    pub fn build_dyn(mut self, enable: bool) -> Self {
        self.dynamic = enable;
        self
    }

    /// Where to write the code, in place of `OUT_DIR`.
    pub fn out_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.out_dir = Some(folder.into());
        self
    }

    /// Uses types generated elsewhere for a package or a message. `rust_path` begins with `::`
    /// or `crate::`.
    pub fn extern_path(
        mut self,
        proto_path: impl Into<String>,
        rust_path: impl Into<String>,
    ) -> Self {
        let proto_path = proto_path.into();
        self.external.push(proto_path.clone());
        self.prost(|config| _ = config.extern_path(proto_path, rust_path))
    }

    /// Puts an attribute on the messages and enums under `path`.
    pub fn type_attribute(self, path: impl AsRef<str>, attribute: impl AsRef<str>) -> Self {
        self.prost(|config| _ = config.type_attribute(path, attribute))
    }

    /// Puts an attribute on the fields under `path`.
    pub fn field_attribute(self, path: impl AsRef<str>, attribute: impl AsRef<str>) -> Self {
        self.prost(|config| _ = config.field_attribute(path, attribute))
    }

    /// Also writes the encoded descriptors of all files to `path`.
    pub fn file_descriptor_set_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.descriptor_path = Some(path.into());
        self
    }

    /// Sets any other of prost's options.
    pub fn prost(mut self, change: impl FnOnce(&mut prost_build::Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// Compiles `protos`. Their imports are looked up under `includes`, and then among
    /// protobuf's well-known types.
    pub fn compile_protos(
        self,
        protos: &[impl AsRef<Path>],
        includes: &[impl AsRef<Path>],
    ) -> Result<(), Error> {
        let mut compiler = sources::compiler(includes);
        compiler.include_imports(true).include_source_info(true);
        for proto in protos.iter().map(AsRef::as_ref) {
            let fault = |cause| Error(format!("cannot compile {}: {cause}", proto.display()));
            if let Some(other) = sources::shadow_of(proto, includes) {
                let other = other.display();
                return Err(fault(format!(
                    "{other} has the same name under an earlier folder to include"
                )));
            }
            compiler.open_file(proto).map_err(|error| {
                fault(
                    match error.is_file_not_found() && !proto.exists() && error.file().is_none() {
                        true => "no such file; paths are relative to the package's folder".into(),
                        false => format!("{error:?}"),
                    },
                )
            })?;
        }
        let encoded = compiler.encode_file_descriptor_set();
        self.generate(compiler, &encoded)
    }

    /// Compiles every file of a binary `FileDescriptorSet`, which must include their imports.
    ///
    /// `protoc --include_imports --include_source_info -o FILE` and `buf build -o FILE.binpb` make
    /// one. Without source info, the code has none of the files' comments.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), rdma_rpc_build::Error> {
    /// rdma_rpc_build::configure().compile_descriptor_set("proto/store.binpb")
    /// # }
    /// ```
    pub fn compile_descriptor_set(self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        sources::watch(path);
        let fault = |cause| Error(format!("cannot compile {}: {cause}", path.display()));
        let encoded = fs::read(path).map_err(|error| fault(error.to_string()))?;
        let compiler = sets::compiler(&encoded).map_err(fault)?;
        self.generate(compiler, &encoded)
    }

    /// Writes the code for the files of `compiler`, whose descriptor set is `encoded`.
    fn generate(mut self, compiler: protox::Compiler, encoded: &[u8]) -> Result<(), Error> {
        let unwritable =
            |path: &Path, error| Error(format!("cannot write {}: {error}", path.display()));
        if let Some(folder) = &self.out_dir {
            fs::create_dir_all(folder).map_err(|error| unwritable(folder, error))?;
            self.config.out_dir(folder);
        }
        // If this is the set that was read, to touch it would make cargo build again every time.
        if let Some(path) = &self.descriptor_path
            && !fs::read(path).is_ok_and(|old| old == encoded)
        {
            fs::write(path, encoded).map_err(|error| unwritable(path, error))?;
        }
        let mut files = compiler.file_descriptor_set();
        let roles = [("client", self.client), ("server", self.server)];
        let mut names = Names {
            external: &self.external,
            roles: Vec::from_iter(roles.iter().filter(|it| it.1).map(|it| it.0)),
            ..Names::default()
        };
        for file in &files.file {
            let fault = |cause| Error(format!("cannot compile {}: {cause}", file.name()));
            names.add_file(file).map_err(fault)?;
        }
        let packages = Packages::of(&files);
        self.config.service_generator(Box::new(Generator {
            client: self.client,
            server: self.server,
            dynamic: self.dynamic,
            comments: Comments::take(&mut files),
            descriptors: Descriptors::new(compiler),
            first_servers: HashMap::new(),
        }));
        // prost panics at an enum's values that Rust cannot tell apart, and at code that does not parse.
        let generated = panic::catch_unwind(AssertUnwindSafe(|| self.config.compile_fds(files)));
        let generated = generated.map_err(|panic| {
            let cause = panic
                .downcast_ref::<String>()
                .map_or("it panicked", |text| text);
            Error(format!(
                "prost cannot make Rust of a name or an attribute: {cause}"
            ))
        })?;
        let folder = self
            .out_dir
            .or_else(|| env::var_os("OUT_DIR").map(PathBuf::from));
        (generated.and_then(|()| folder.map_or(Ok(()), |it| packages.write_files(&it))))
            .map_err(|error| Error(format!("cannot write the generated code: {error}")))
    }
}

struct Generator {
    client: bool,
    server: bool,
    dynamic: bool,
    comments: Comments,
    descriptors: Descriptors,
    /// Each package's.
    first_servers: HashMap<String, String>,
}

impl prost_build::ServiceGenerator for Generator {
    fn generate(&mut self, service: prost_build::Service, out: &mut String) {
        if self.client {
            out.push_str(&client::generate(&service));
        }
        if self.server {
            let set;
            let descriptors = match self.first_servers.get(&service.package) {
                Some(server) => server::Descriptors::Those(server),
                None => {
                    set = self.descriptors.of_package(&service.package);
                    server::Descriptors::Here(&set)
                }
            };
            out.push_str(&server::generate(&service, descriptors, self.dynamic));
            let (module, server) = names::of_role(&service, "Server");
            (self.first_servers.entry(service.package)).or_insert(format!("{module}::{server}"));
        }
    }

    /// prost calls this after each file, with or without services, with its package's code so far.
    fn finalize(&mut self, out: &mut String) {
        self.comments.restore(out);
    }
}

/// Why the files could not be compiled, with the file and the line where there is one.
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A build script's `main` prints its error with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
