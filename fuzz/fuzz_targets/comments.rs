//! A `.proto` file's text, as the generator reads it. No comment may become a doctest or HTML.

#![no_main]

#[expect(dead_code)]
#[path = "../../crates/rdma-rpc-build/src/editions.rs"]
mod editions;
#[path = "../../crates/rdma-rpc-build/src/markdown.rs"]
mod markdown;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(editions::declared_at(text).is_none_or(|line| line <= text.lines().count()));
    let docs = markdown::for_rustdoc(&(text.replace(markdown::is_forbidden, "") + "\n"));
    for event in Parser::new(&docs) {
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                assert_eq!(kind, CodeBlockKind::Fenced("text".into()), "{docs:?}");
            }
            Event::Html(_) | Event::InlineHtml(_) => panic!("HTML in {docs:?}"),
            _ => {}
        }
    }
});
