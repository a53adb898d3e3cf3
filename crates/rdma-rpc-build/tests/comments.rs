//! What comments become. `tests/proto/comments.proto` in the workspace puts the like through the
//! real rustdoc and clippy.

use std::fs;

use rdma_rpc_build::{Builder, configure};

fn generate(builder: Builder, declarations: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (folder, proto) = (folder.path(), folder.path().join("main.proto"));
    let source = format!("syntax = \"proto3\";\npackage p;\n\n{declarations}");
    fs::write(&proto, source).unwrap();
    let builder = builder.out_dir(folder);
    builder.compile_protos(&[proto], &[folder]).unwrap();
    fs::read_to_string(folder.join("p.rs")).unwrap()
}

/// The documentation of a message that follows `comment`.
fn docs(comment: &str) -> String {
    let code = generate(configure(), &format!("{comment}\nmessage M {{}}"));
    let lines = code.lines().filter_map(|line| line.strip_prefix("///"));
    Vec::from_iter(lines.map(|line| line.strip_prefix(' ').unwrap_or(line))).join("\n")
}

#[track_caller]
fn assert_becomes(text: &str, expected: &str) {
    let comment = format!("// {}", text.replace('\n', "\n// "));
    assert_eq!(docs(&comment), expected);
}

#[test]
fn ordinary_markdown_is_unchanged() {
    for text in [
        "Two lines,\nwith `code[0]`, *stress* and a snake_case name.",
        "# Heading\n\n* One\n* Two\n\nSee [the manual](https://example.com/a).",
    ] {
        assert_becomes(text, text);
    }
}

#[test]
fn every_block_is_text_and_keeps_its_content() {
    let code = "a[0] = <https://example.com>";
    for block in [
        format!("    {code}"),
        format!("```\n{code}\n```"),
        format!("```rust\n{code}\n```"),
        format!("~~~ no_run\n{code}\n~~~"),
        format!("```\n{code}"),
    ] {
        assert_becomes(&block, &format!("```text\n{code}\n```"));
    }
    assert_becomes("~~~\n```\n~~~", "````text\n```\n````");
    assert_becomes("<ul>\n <li>x", "```text\n<ul>\n <li>x\n```");
}

#[test]
fn only_web_addresses_are_links() {
    assert_becomes("A [Book][x.v1.Book] or [Shelf][].", "A Book or Shelf.");
    assert_becomes("(See http://a.com/b.)", "(See <http://a.com/b>.)");
    assert_becomes("See <http://a.com/b_(c)>", "See <http://a.com/b_(c)>");
    assert_becomes("See http://a.com/b_(c).", "See <http://a.com/b_(c)>.");
    assert_becomes("[A][1]\n\n[1]: http://a.com", "[A](http://a.com)");
    assert_becomes("[a](Missing)", r"\[a\](Missing)");
}

#[test]
fn what_markdown_would_swallow_stays() {
    assert_becomes("cells[x][y]", r"cells\[x\]\[y\]");
    assert_becomes("shelves/<shelf>", r"shelves/\<shelf>");
    assert_becomes("a/*/b/*", r"a/\*/b/\*");
    assert_becomes("[Required]: true", "```text\n[Required]: true\n```");
}

#[test]
fn list_items_are_indented_evenly() {
    assert_becomes("- a\nb\n- c\n     d", "* a\n  b\n* c\n  d");
}

#[test]
fn control_characters_are_spelt_out() {
    assert_becomes("`a\u{202e}b\u{1}`\rc\td", "`a\\u{202e}b\\u{1}`\nc   d");
}

#[test]
fn each_style_of_comment_loses_its_margin() {
    for comment in [
        "//One\n//two",
        "/// One\n/// two",
        "/* One\n * two */",
        "/**\n * One\n * two\n */",
    ] {
        assert_eq!(docs(comment), "One\ntwo", "{comment}");
    }
    for blank in ["//", "// \t\n//", "///", "/**/", "/** */"] {
        let code = generate(configure(), &format!("{blank}\nmessage M {{}}"));
        assert!(!code.contains("///"), "{code}");
    }
}

#[test]
fn every_kind_of_declaration_keeps_its_comments() {
    let source = "// Message.\nmessage M {
        // Field.\nint32 a = 1; // Trailing.
        // Map.\nmap<int32, int32> b = 2;
        // Oneof.\noneof c {\n// Case.\nint32 d = 3; }
        // Nested.\nmessage N {\n// Inner.\nenum I {\n// Choice.\nX = 0; } }
    }
    // Enum.\nenum E {\n// Value.\nY = 0; }
    // Service.\nservice S {\n// Method.\nrpc R(M) returns (M); }";
    let code = generate(configure(), source);
    let bare = configure().prost(|config| _ = config.disable_comments(["."]));
    let bare = generate(bare, source);
    for comment in source.split("// ").skip(1) {
        let line = format!("/// {}\n", comment.lines().next().unwrap());
        assert!(code.contains(&line), "no {line} in {code}");
    }
    assert!(!bare.contains("/// Field."), "{bare}");
}
