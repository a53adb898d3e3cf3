//! Files as editors save them, and what is said about those that cannot be compiled.

use std::fs;

const GREETER: &str = "syntax = \"proto3\";
package greeter;
// Greets.
service Greeter { rpc Greet(Name) returns (Name); }
message Name { string text = 1; }
";

/// The code for `name`, in a folder where `main.proto` holds `source`.
fn compile_as(name: &str, source: &[u8]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("main.proto"), source).unwrap();
    rdma_rpc_build::configure()
        .out_dir(folder)
        .compile_protos(&[folder.join(name)], &[folder])
        .map_err(|error| error.to_string())?;
    Ok(fs::read_to_string(folder.join("greeter.rs")).unwrap_or_default())
}

fn compile(source: impl AsRef<[u8]>) -> Result<String, String> {
    compile_as("main.proto", source.as_ref())
}

#[track_caller]
fn assert_says(outcome: Result<String, String>, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.contains(text), "{error}");
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let plain = compile(GREETER).unwrap();
    assert!(plain.contains("pub struct GreeterClient"));
    assert_eq!(compile(format!("\u{feff}{GREETER}")).unwrap(), plain);
    assert_eq!(compile(GREETER.replace('\n', "\r\n")).unwrap(), plain);
}

#[test]
fn utf16_and_bare_carriage_returns_are_refused() {
    let marked = format!("\u{feff}{GREETER}");
    let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    assert_says(
        compile(utf16),
        "main.proto: stream did not contain valid UTF-8",
    );
    assert_says(compile(GREETER.replace('\n', "\r")), "LF or CRLF");
}

#[test]
fn a_missing_file_is_named() {
    let outcome = compile_as("other.proto", GREETER.as_bytes());
    assert_says(outcome.clone(), "other.proto");
    assert_says(outcome, "no such file");
}

#[test]
fn a_fault_in_a_file_has_its_line() {
    assert_says(compile(GREETER.replace("= 1", "1")), "main.proto:5:");
    assert_says(compile(GREETER.replace("(Name)", "(N)")), "main.proto:4:");
    let outcome = compile(format!("{GREETER}import \"absent.proto\";"));
    assert_says(outcome.clone(), "main.proto:6:");
    assert_says(outcome, "'absent.proto' not found");
}

#[test]
fn a_custom_option_reaches_the_servers_descriptors() {
    let option = r#"import "google/protobuf/descriptor.proto";
        extend google.protobuf.FileOptions { string owner = 50000; }
        option (owner) = "TheStorageTeam";"#;
    let code = compile(format!("{GREETER}{option}")).unwrap();
    assert!(code.contains("TheStorageTeam"));
}

#[test]
fn an_edition_is_refused_with_its_file_and_line() {
    let edition = GREETER.replace("syntax = \"proto3\"", "edition = \"2023\"");
    let cause = "protobuf editions are not supported";
    for (before, line) in [("", 1), ("\u{feff}", 1), ("\u{feff}// é\r\n/* *\n*/ ", 3)] {
        let outcome = compile(format!("{before}{edition}"));
        assert_says(outcome, &format!("main.proto:{line}: {cause}"));
    }
    assert_says(compile("edition/**/\n='2024';"), cause);

    let folder = tempfile::tempdir().unwrap();
    let main = folder.path().join("main.proto");
    fs::write(&main, "import \"new.proto\";").unwrap();
    fs::write(folder.path().join("new.proto"), edition).unwrap();
    let error = rdma_rpc_build::compile_protos(&[main], &[folder.path()]).unwrap_err();
    assert_says(Err(error.to_string()), &format!("new.proto:1: {cause}"));
}

#[test]
fn the_word_edition_elsewhere_is_no_edition() {
    let source = format!("// edition = \"2023\";\n{GREETER}").replace("text", "edition");
    assert!(compile(source).unwrap().contains("pub edition:"));
    assert_says(compile("editions = 1;"), "found 'editions'");
}

#[test]
fn the_default_code_has_no_new_name_for_a_glob_import_to_clash_with() {
    assert!(!compile(GREETER).unwrap().contains("DynGreeter"));
}

#[test]
fn names_that_are_the_same_in_rust_are_an_error() {
    let outcome = compile("enum Kind { KIND_BIG = 0; BIG = 1; }");
    assert_says(outcome, "`KIND_BIG` and `BIG`");
}
