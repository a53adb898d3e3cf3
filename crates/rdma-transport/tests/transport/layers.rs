//! The lower folders import only those below them, in the order that docs/architecture.md gives.

use std::{fs, path::Path};

const FROM_THE_BOTTOM: [&str; 11] = [
    "wire",
    "memory",
    "fabric",
    "reactor",
    "tls",
    "packet",
    "session",
    "bulk",
    "link",
    "setup",
    "connection",
];
const LOWER: usize = 6;

fn code_in(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|it| code_in(&it.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let is_code = |line: &&str| !line.trim_start().starts_with("//");
    text.lines().filter(is_code).collect()
}

/// Whether some path in `code` begins with `folder`.
fn names(code: &str, folder: &str) -> bool {
    let starts = code
        .match_indices(&format!("{folder}::"))
        .map(|it| it.0)
        .collect::<Vec<_>>();
    starts
        .into_iter()
        .map(|start| &code[..start])
        .any(|before| {
            let in_list = before.trim_end().ends_with(['{', ',']);
            let list = before.rsplit_once("use ").map_or("", |it| it.1);
            let depth = list
                .matches('{')
                .count()
                .wrapping_sub(list.matches('}').count());
            before.ends_with("crate::")
                || in_list && list.starts_with("crate::") && !list.contains(';') && depth == 1
        })
}

#[test]
fn no_lower_folder_imports_a_higher_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert!(names(&code_in(&source.join("packet")), "fabric"));
    for (level, folder) in FROM_THE_BOTTOM.iter().enumerate().take(LOWER) {
        let code = code_in(&source.join(folder));
        for higher in &FROM_THE_BOTTOM[level + 1..] {
            assert!(!names(&code, higher), "{folder}/ imports {higher}");
        }
    }
}
