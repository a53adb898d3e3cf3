//! Carrying comments past prost, to become doc comments.
//!
//! prost escapes brackets and wraps URLs line by line, even inside code, which would spoil finished
//! Markdown. So it is given a numbered marker for each comment, which is replaced in its output.

use std::collections::HashMap;

use prost_types::{FileDescriptorSet, SourceCodeInfo, source_code_info::Location};

use crate::{declarations, markdown};

/// Begins a marker. As a control character, it is in no finished comment.
const MARK: char = '\u{1}';

/// The `///` lines for each marker.
pub(crate) struct Comments(Vec<String>);

impl Comments {
    /// Leaves markers in place of the comments of `files`.
    pub(crate) fn take(files: &mut FileDescriptorSet) -> Self {
        let mut comments = Vec::new();
        for file in &mut files.file {
            let known = file.source_code_info.take().unwrap_or_default().location;
            let docs: HashMap<_, _> = (known.iter().rev())
                .map(|location| (&location.path, location))
                .collect();
            // prost panics on a declaration without a location, so each gets one.
            let locate = |(path, _)| {
                let lines = docs.get(&path).and_then(|location| doc_lines(location));
                let marker = lines.map(|lines| {
                    comments.push(lines);
                    format!("{MARK}{}", comments.len() - 1)
                });
                Location {
                    path,
                    leading_comments: marker,
                    ..Location::default()
                }
            };
            let location = declarations::of(file).into_iter().map(locate).collect();
            file.source_code_info = Some(SourceCodeInfo { location });
        }
        Self(comments)
    }

    /// Puts the comments in place of their markers, and leaves alone the code before the first.
    pub(crate) fn restore(&self, code: &mut String) {
        let Some(first) = code.find(MARK) else { return };
        let marked = code.split_off(code[..first].rfind('\n').map_or(0, |at| at + 1));
        let comment = |line: &str| {
            let number = line.strip_prefix("/// ")?.strip_prefix(MARK)?;
            self.0.get(number.parse::<usize>().ok()?)
        };
        let lines = marked.split_inclusive('\n');
        code.extend(lines.map(|line| comment(line.trim()).map_or(line, String::as_str)));
    }
}

/// The comments before and after a declaration as `///` lines, unless they are blank.
fn doc_lines(location: &Location) -> Option<String> {
    let texts = [location.leading_comments(), location.trailing_comments()].map(plain_text);
    let texts = Vec::from_iter(texts.into_iter().flatten());
    if texts.is_empty() {
        return None;
    }
    let markdown = markdown::for_rustdoc(&texts.join("\n"));
    Some(String::from_iter(
        markdown.lines().map(|line| format!("/// {line}\n")),
    ))
}

/// A comment's lines without their margin, each ending in LF. `None` if they are blank.
fn plain_text(comment: &str) -> Option<String> {
    let comment = comment.replace("\r\n", "\n");
    let mut lines = Vec::from_iter(comment.split(['\n', '\r']).map(str::trim_end));

    // `///` leaves a slash on each line, and `/**` a star on the first.
    let has = |line: &str, mark| line.split([' ', '\t']).next() == Some(mark);
    if lines.iter().all(|line| line.is_empty() || has(line, "/")) {
        for line in &mut lines {
            *line = line.strip_prefix('/').unwrap_or(line);
        }
    } else if has(lines[0], "*") && !lines[1..].iter().any(|line| has(line, "*")) {
        lines[0] = &lines[0][1..];
    }

    let lines = Vec::from_iter(lines.into_iter().map(printable));
    let lines = (lines.iter()).map(|line| line.strip_prefix(' ').unwrap_or(line));
    let text = Vec::from_iter(lines).join("\n");
    let text = text.trim_matches('\n');
    (!text.is_empty()).then(|| format!("{text}\n"))
}

/// `line` with spaces for its tabs, and escapes for what may not be in a comment.
fn printable(line: &str) -> String {
    let mut shown = String::new();
    for c in line.chars() {
        match c {
            '\t' => shown += &" ".repeat(4 - shown.chars().count() % 4),
            c if markdown::is_forbidden(c) => shown.extend(c.escape_unicode()),
            c => shown.push(c),
        }
    }
    shown
}
