//! Each part of the crate imports only those below it, in the order that docs/architecture.md gives.

use std::{collections::BTreeSet, fs, path::Path};

/// Every folder, and the one file that lies between two.
const FROM_THE_BOTTOM: [&str; 12] = [
    "wire",
    "memory",
    "fabric",
    "reactor",
    "tls",
    "packet",
    "session",
    "transfer",
    "link",
    "connection.rs",
    "setup",
    "testing",
];

fn code_in(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|it| code_in(&it.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let is_code = |line: &&str| !line.trim_start().starts_with("//");
    text.lines().filter(is_code).collect()
}

fn first_word(text: &str) -> &str {
    let mut words = text
        .trim_start()
        .split(|it: char| !it.is_alphanumeric() && it != '_');
    words.next().unwrap_or_default()
}

/// The first word of each path in `text`, which is one path or begins with a list of them.
fn heads(text: &str) -> Vec<&str> {
    let (mut heads, mut depth) = (vec![first_word(text)], 0);
    for (at, sign) in text.char_indices() {
        depth += i32::from(sign == '{') - i32::from(sign == '}');
        match (depth, sign) {
            (0, _) => break,
            (1, '{' | ',') => heads.push(first_word(&text[at + 1..])),
            _ => {}
        }
    }
    heads.retain(|head| !head.is_empty());
    heads
}

fn imports(code: &str) -> BTreeSet<&str> {
    code.split("crate::").skip(1).flat_map(heads).collect()
}

#[test]
fn no_folder_imports_a_higher_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert!(imports(&code_in(&source.join("packet"))).contains("fabric"));
    for entry in fs::read_dir(&source).unwrap().map(Result::unwrap) {
        let is_listed = FROM_THE_BOTTOM.iter().any(|it| entry.file_name() == *it);
        assert!(
            is_listed || !entry.path().is_dir(),
            "{entry:?} has no place"
        );
    }
    let root = code_in(&source.join("lib.rs"));
    for (level, part) in FROM_THE_BOTTOM.iter().enumerate() {
        let code = code_in(&source.join(part));
        let imports = imports(&code);
        for higher in FROM_THE_BOTTOM[level + 1..].iter().copied().map(first_word) {
            let prefix = format!("pub use {higher}::");
            let exported = root.split(&prefix).skip(1).flat_map(heads);
            for name in exported.chain([higher]) {
                assert!(!imports.contains(name), "{part} imports {name}");
            }
        }
    }
}
