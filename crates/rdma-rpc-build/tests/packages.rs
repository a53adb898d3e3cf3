//! Large APIs: many packages, many services, and names that meet.

use std::fs;

use tempfile::TempDir;

/// Compiles the files in this order, into the folder that they are in.
fn compile_with(
    builder: rdma_rpc_build::Builder,
    files: &[(&str, &str)],
) -> Result<TempDir, String> {
    let folder = tempfile::tempdir().unwrap();
    let write = |(name, text): &(&str, &str)| {
        let path = folder.path().join(name);
        // proto3 has rules of its own against fields with like names.
        let syntax = if text.contains("optional") { 2 } else { 3 };
        fs::write(&path, format!("syntax = \"proto{syntax}\";\n{text}\n")).unwrap();
        path
    };
    let paths = Vec::from_iter(files.iter().map(write));
    let compiled = builder
        .out_dir(folder.path())
        .compile_protos(&paths, &[folder.path()]);
    compiled.map(|()| folder).map_err(|error| error.to_string())
}

fn compile(files: &[(&str, &str)]) -> Result<TempDir, String> {
    compile_with(rdma_rpc_build::configure(), files)
}

fn code(folder: &TempDir, package: &str) -> String {
    fs::read_to_string(folder.path().join(format!("{package}.rs"))).unwrap()
}

#[test]
fn a_name_is_resolved_among_what_its_file_imports() {
    let money = r#"package shop.common; import "google/protobuf/descriptor.proto";
        message Money {} extend google.protobuf.FieldOptions { string unit = 50000; }"#;
    let order = r#"package shop.orders; import "between.proto";
        message Order { common.Money price = 1 [(common.unit) = "cent"]; map<string, common.Money> all = 2; }
        service Orders { rpc Price(Order) returns (common.Money); }"#;
    let between = r#"import public "money.proto"; import "aside.proto";"#;
    let with = |aside, between| {
        compile(&[
            ("aside.proto", aside),
            ("money.proto", money),
            ("between.proto", between),
            ("order.proto", order),
        ])
    };
    for aside in [
        "package shop.orders.common; message Note {}",
        "package shop.orders.common; message Money {}",
        "package shop.orders; message common { message Money {} }",
    ] {
        let code = code(&with(aside, between).unwrap(), "shop.orders");
        assert!(
            code.contains("Option<super::common::Money>") && code.contains("cent"),
            "{code}"
        );
    }
    // Once the nearer package is imported, it hides the other, as it does for protoc.
    let both = r#"import public "money.proto"; import public "aside.proto";"#;
    let error = with("package shop.orders.common;", both).unwrap_err();
    assert!(
        error.contains("order.proto:3:") && error.contains("shop.orders.common.Money"),
        "{error}"
    );
}

#[test]
fn a_packages_descriptors_are_written_once() {
    let services: String = (0..40)
        .map(|n| format!("service S{n} {{ rpc Get(M) returns (M); }}"))
        .collect();
    let folder = compile(&[
        (
            "types.proto",
            "package wide; message M { string only_here = 1; }",
        ),
        (
            "a.proto",
            &format!("package wide; import 'types.proto'; {services}"),
        ),
        (
            "b.proto",
            "package wide; import 'types.proto'; service Other {}",
        ),
    ]);
    let code = code(&folder.unwrap(), "wide");
    assert_eq!(code.matches("onlyHere").count(), 1);
    assert_eq!(code.matches("const FILE_DESCRIPTOR_SET").count(), 41);
}

#[test]
fn each_package_has_the_file_that_include_proto_names() {
    let folder = compile(&[
        ("a.proto", "package google.type; message Date {}"),
        ("b.proto", "package Shop.BigOrders.v1Beta; message Order {}"),
        ("c.proto", "package only.options;"),
    ]);
    let folder = folder.unwrap();
    assert!(code(&folder, "google.type").contains("pub struct Date"));
    assert!(code(&folder, "Shop.BigOrders.v1Beta").contains("pub struct Order"));
    assert_eq!(code(&folder, "only.options"), "");
}

#[test]
fn names_that_collide_in_rust_are_both_named() {
    for (source, first, second) in [
        (
            "service S { rpc GetID(M) returns (M); rpc GetId(M) returns (M); }",
            "S.GetID",
            "S.GetId",
        ),
        ("service Db {} service DB {}", "Db", "DB"),
        ("message URL {} enum Url { A = 0; }", "URL", "Url"),
        ("message N { message ID {} message Id {} }", "N.ID", "N.Id"),
        (
            "message N { optional int32 user_id = 1; optional int32 UserID = 2; }",
            "N.user_id",
            "N.UserID",
        ),
        (
            "message N { optional int32 Kind = 1; oneof kind { int32 a = 2; } }",
            "N.Kind",
            "N.kind",
        ),
        (
            "message N { optional int32 a = 3; oneof o { int32 ip_v4 = 1; int32 IpV4 = 2; } }",
            "N.ip_v4",
            "N.IpV4",
        ),
        (
            "enum E { A = 0; } message N { E mode = 1; E set_mode = 2; }",
            "N.mode",
            "N.set_mode",
        ),
        (
            "message SClient { enum E { A = 0; } } service S {}",
            "SClient",
            "S",
        ),
    ] {
        let error =
            compile(&[("a.proto", &format!("package p; message M {{}} {source}"))]).unwrap_err();
        let both = format!("a.proto: `p.{first}` and `p.{second}` would both be");
        assert!(error.contains(&both), "{error}");
    }
}

#[test]
fn names_that_never_meet_in_rust_are_no_error() {
    let source = "package p; message URL {} message Url {} message SClient {}
        message N { optional int32 a = 1; map<int32, int32> b = 2; message BENTRY {} oneof o { int32 c = 3; } }
        service S { rpc GetID(N) returns (N); rpc GetId(N) returns (N); }";
    let builder = rdma_rpc_build::configure().extern_path(".p.URL", "::url::Url");
    compile_with(
        builder.build_client(false).build_server(false),
        &[("a.proto", source)],
    )
    .unwrap();
}

#[test]
fn a_file_that_an_earlier_folder_hides_is_refused() {
    let folders = [(); 2].map(|()| compile(&[("a.proto", "")]).unwrap());
    let hidden = folders[1].path().join("a.proto");
    let error = rdma_rpc_build::compile_protos(&[hidden], &folders).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("the same name under an earlier folder"),
        "{error}"
    );
}
