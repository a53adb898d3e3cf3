//! Descriptor sets in place of source files, and what is said about those that cannot be compiled.

use std::{fs, time::SystemTime};

use prost::Message;
use prost_types::{FileDescriptorProto, FileDescriptorSet};
use rdma_rpc_build::configure;

const STORE: &str = r#"syntax = "proto3";
package store;
import "options.proto";
// Keeps things.
service Store { rpc Get(Item) returns (stream Item) { option (owner) = "TheStorageTeam"; } }
message Item { map<string, Kind> tags = 1; oneof size { int32 small = 2; } }
enum Kind { KIND_NONE = 0; }
"#;

const OPTIONS: &str = r#"import "google/protobuf/descriptor.proto";
extend google.protobuf.MethodOptions { optional string owner = 50000; }
"#;

/// The set of `STORE`, and the code that its source gives.
fn from_source() -> (Vec<u8>, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("store.proto"), STORE).unwrap();
    fs::write(path("options.proto"), OPTIONS).unwrap();
    configure()
        .out_dir(folder.path())
        .file_descriptor_set_path(path("set"))
        .compile_protos(&[path("store.proto")], &[folder.path()])
        .unwrap();
    let code = fs::read_to_string(path("store.rs")).unwrap();
    (fs::read(path("set")).unwrap(), code)
}

fn compile(set: impl AsRef<[u8]>) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("set.binpb"), set).unwrap();
    configure()
        .out_dir(folder.path())
        .compile_descriptor_set(path("set.binpb"))
        .map_err(|error| error.to_string())?;
    Ok(fs::read_to_string(path("store.rs")).unwrap())
}

/// Compiles the set after a change to its files: `descriptor.proto`, `OPTIONS` and `STORE`.
fn compile_changed(change: impl FnOnce(&mut Vec<FileDescriptorProto>)) -> Result<String, String> {
    let mut set = FileDescriptorSet::decode(&from_source().0[..]).unwrap();
    change(&mut set.file);
    compile(set.encode_to_vec())
}

#[track_caller]
fn assert_says(outcome: Result<String, String>, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.contains("set.binpb: "), "{error}");
    assert!(error.contains(text), "{error}");
}

#[test]
fn a_set_gives_the_code_of_its_source_with_comments_and_custom_options() {
    let (set, code) = from_source();
    assert!(code.contains("/// Keeps things.") && code.contains("TheStorageTeam"));
    assert_eq!(compile(&set).unwrap(), code);
    assert_eq!(compile(set.repeat(2)).unwrap(), code);
}

#[test]
fn files_may_come_in_any_order() {
    let reversed = compile_changed(|files| files.reverse()).unwrap();
    assert_eq!(reversed, compile_changed(|_| ()).unwrap());
}

#[test]
fn source_info_may_be_absent_or_incomplete() {
    for info in [None, Some(Default::default())] {
        let code = compile_changed(|files| files[2].source_code_info = info).unwrap();
        assert!(code.contains("pub trait Store") && !code.contains("Keeps things"));
    }
}

#[test]
fn a_missing_import_is_named() {
    let outcome = compile_changed(|files| _ = files.remove(1));
    assert_says(outcome.clone(), "store.proto: it imports options.proto");
    assert_says(outcome, "--include_imports");
}

#[test]
fn an_edition_is_refused_even_in_an_import() {
    let outcome = compile_changed(|files| files[1].syntax = Some("editions".into()));
    assert_says(outcome, "options.proto: protobuf editions are not");
}

#[test]
fn other_files_are_not_taken_for_sets() {
    let set = from_source().0;
    let (json, gzip, nameless) = (br#"{"file":[]}"#, b"\x1f\x8b\x08\0", b"\n\0");
    let cut = &set[..set.len() - 1];
    for other in [STORE.as_bytes(), json, gzip, nameless, cut, b""] {
        assert_says(compile(other), "not a descriptor set");
    }
    let error = configure().compile_descriptor_set("absent/set.binpb");
    assert_says(Err(error.unwrap_err().to_string()), "os error 2");
}

#[test]
fn descriptors_that_no_compiler_makes_are_refused() {
    let refused = |change: fn(&mut Vec<FileDescriptorProto>), text| {
        assert_says(compile_changed(change), text);
    };
    refused(|files| files[2].syntax = Some("proto4".into()), "proto4");
    refused(|files| files[2].package = Some("../a".into()), "valid name");
    refused(|files| files[2].service[0].name = None, "valid name");
    refused(|files| files[2].package = Some("_".into()), "valid name");
    refused(|files| files[2].enum_type.clear(), "store.Kind");
    refused(|files| files[1].name = files[0].name.clone(), "two differ");
    refused(
        |files| files[1].dependency.push("store.proto".into()),
        "import cycle",
    );
    refused(
        |files| files[2].message_type[0].nested_type[0].field.truncate(1),
        "store.Item.TagsEntry is a map's entry",
    );
}

#[test]
fn a_set_is_copied_as_it_is_and_never_over_itself() {
    let folder = tempfile::tempdir().unwrap();
    let (input, copy) = (folder.path().join("input"), folder.path().join("copy"));
    let set = from_source().0;
    fs::write(&input, &set).unwrap();
    let file = fs::File::options().write(true).open(&input).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    for output in [&input, &copy] {
        configure()
            .out_dir(folder.path())
            .file_descriptor_set_path(output)
            .compile_descriptor_set(&input)
            .unwrap();
        assert!(fs::read(output).unwrap() == set);
    }
    let modified = file.metadata().unwrap().modified().unwrap();
    assert_eq!(modified, SystemTime::UNIX_EPOCH);
}
