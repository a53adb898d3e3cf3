//! Rewriting a comment as Markdown in which rustdoc finds nothing to run, resolve or warn of.
//!
//! prost's `cleanup-markdown` feature is not enough: it turns `rust` blocks into `compile_fail`
//! doctests, and lets HTML and links to Rust paths through.

use std::ops::Range;

use pulldown_cmark::{
    BrokenLink, CodeBlockKind, CowStr, Event, LinkType, Options, Parser, Tag, TagEnd,
    TextMergeStream,
};
use pulldown_cmark_to_cmark::{calculate_code_block_token_count, cmark_with_options};

/// The extensions that rustdoc reads with, but for smart punctuation.
const RUSTDOC: Options = Options::ENABLE_TABLES
    .union(Options::ENABLE_FOOTNOTES)
    .union(Options::ENABLE_STRIKETHROUGH)
    .union(Options::ENABLE_TASKLISTS);

/// Whether rustc or clippy objects to `c` in a comment: a control or a change of text direction.
pub(crate) fn is_forbidden(c: char) -> bool {
    c != '\n' && c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` as formatted prose or, if that would lose or misread any of it, as one block of text.
///
/// `text` ends in a newline, and has nothing [forbidden](is_forbidden).
pub(crate) fn for_rustdoc(text: &str) -> String {
    read(text)
        .and_then(|events| write(&events))
        .unwrap_or_else(|| {
            let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
            let fence = "`".repeat(longest.max(2) + 1);
            format!("{fence}text\n{text}{fence}")
        })
}

/// The events of `text`, with no Rust block, no HTML, no bare URL and only links to the web.
fn read(text: &str) -> Option<Vec<Event<'_>>> {
    let parser =
        Parser::new_with_broken_link_callback(text, Options::ENABLE_TABLES, Some(proto_reference));
    let definitions = parser.reference_definitions().iter();
    let mut unused = Vec::from_iter(definitions.map(|(_, link)| link.dest.to_string()));
    // What closes each link that is open.
    let mut closers: Vec<Event> = Vec::new();
    let mut events = Vec::new();
    for (event, range) in parser.into_offset_iter() {
        let event = match event {
            Event::Start(Tag::CodeBlock(_) | Tag::HtmlBlock) => {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced("text".into())))
            }
            Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
            Event::Html(html) => Event::Text(html),
            Event::InlineHtml(html) => Event::Text(html.replace('\n', " ").into()),
            Event::Start(
                Tag::Link {
                    link_type,
                    dest_url,
                    ..
                }
                | Tag::Image {
                    link_type,
                    dest_url,
                    ..
                },
            ) => {
                unused.retain(|url| *url != *dest_url);
                let in_link = closers.contains(&Event::End(TagEnd::Link));
                let (opener, closer) = link_ends(link_type, dest_url, in_link);
                closers.push(closer);
                opener
            }
            Event::End(TagEnd::Link | TagEnd::Image) => closers.pop()?,
            Event::Start(Tag::Emphasis) | Event::End(TagEnd::Emphasis)
                if is_wildcard(text, &range) =>
            {
                Event::Text(text[range][..1].into())
            }
            Event::Start(Tag::Strong) | Event::End(TagEnd::Strong) if is_wildcard(text, &range) => {
                Event::Text(text[range][..2].into())
            }
            // Trailing spaces are gone, so this is a backslash, most likely of a shell command.
            Event::HardBreak => {
                events.push(Event::Text("\\".into()));
                Event::SoftBreak
            }
            event => event,
        };
        events.push(event);
    }
    // `[Required]: true` reads as the definition of a link, and would vanish.
    unused.is_empty().then(|| link_urls(events))
}

/// Takes `[Book][library.v1.Book]` and `[Book][]` as links to nowhere, but not `cells[x][y]`.
fn proto_reference(link: BrokenLink<'_>) -> Option<(CowStr<'_>, CowStr<'_>)> {
    let name = &link.reference;
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '.')
        && (name.chars()).all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_'));
    let is_reference = match link.link_type {
        LinkType::Reference => name.contains('.'),
        LinkType::Collapsed => name.len() > 1,
        _ => false,
    };
    (is_name && is_reference).then(|| ("".into(), "".into()))
}

/// What to put around a link's text. rustdoc would take a target off the web for a Rust path.
fn link_ends(kind: LinkType, url: CowStr<'_>, in_link: bool) -> (Event<'_>, Event<'_>) {
    let (before, after) = match kind {
        LinkType::ReferenceUnknown | LinkType::CollapsedUnknown => ("", String::new()),
        LinkType::Autolink | LinkType::Email => ("<", ">".into()),
        _ if find_url(&url).is_some_and(|found| found.start == 0) && !in_link => {
            return (start_link(LinkType::Inline, url), Event::End(TagEnd::Link));
        }
        _ => ("[", format!("]({url})")),
    };
    (Event::Text(before.into()), Event::Text(after.into()))
}

fn start_link(link_type: LinkType, dest_url: CowStr<'_>) -> Event<'_> {
    Event::Start(Tag::Link {
        link_type,
        dest_url,
        title: "".into(),
        id: "".into(),
    })
}

/// Whether emphasis begins inside a word, as it does in `shelves/*/books/*` and `2*x*y`.
fn is_wildcard(text: &str, emphasis: &Range<usize>) -> bool {
    let before = text[..emphasis.start].trim_end_matches(['*', '_']);
    before.ends_with(|c: char| !c.is_whitespace() && !matches!(c, '(' | '[' | '|'))
}

/// Makes a link of each URL in prose.
fn link_urls(events: Vec<Event<'_>>) -> Vec<Event<'_>> {
    let (mut linked, mut in_prose) = (Vec::new(), true);
    for event in TextMergeStream::new(events.into_iter()) {
        match &event {
            Event::Start(Tag::Link { .. } | Tag::CodeBlock(_)) => in_prose = false,
            Event::End(TagEnd::Link | TagEnd::CodeBlock) => in_prose = true,
            Event::Text(text) if in_prose => {
                let mut rest = &**text;
                while let Some(found) = find_url(rest) {
                    let (before, after) = (&rest[..found.start], &rest[found.end..]);
                    let url = CowStr::from(rest[found].to_owned());
                    let bracketed = before.strip_suffix('<').zip(after.strip_prefix('>'));
                    let (before, after) = bracketed.unwrap_or((before, after));
                    linked.extend([
                        Event::Text(before.to_owned().into()),
                        start_link(LinkType::Autolink, url.clone()),
                        Event::Text(url),
                        Event::End(TagEnd::Link),
                    ]);
                    rest = after;
                }
                linked.push(Event::Text(rest.to_owned().into()));
                continue;
            }
            _ => {}
        }
        linked.push(event);
    }
    linked.retain(|event| !matches!(event, Event::Text(text) if text.is_empty()));
    linked
}

/// The first web address in `text`, without the punctuation of the sentence around it.
fn find_url(text: &str) -> Option<Range<usize>> {
    text.match_indices("http").find_map(|(start, _)| {
        let ends = |c: char| c.is_whitespace() || "<>\"`".contains(c);
        let word = text[start..].split(ends).next()?;
        let mut url = word.trim_end_matches(['.', ',', ':', ';', '!', '?', '\'', ']', ')']);
        if url.contains('(') && !url.contains(')') && word[url.len()..].starts_with(')') {
            url = &word[..=url.len()];
        }
        let is_url = url.starts_with("http://") || url.starts_with("https://");
        is_url.then_some(start..start + url.len())
    })
}

/// Markdown for `events`, if rustdoc would read it back as the same events.
fn write(events: &[Event<'_>]) -> Option<String> {
    let style = pulldown_cmark_to_cmark::Options {
        code_block_token_count: calculate_code_block_token_count(events).unwrap_or(3),
        increment_ordered_list_bullets: true,
        ..Default::default()
    };
    let mut text = String::new();
    cmark_with_options(events, &mut text, RUSTDOC, style).ok()?;
    // prost's formatter trims each line.
    let text = Vec::from_iter(text.trim_matches('\n').lines().map(str::trim_end)).join("\n");

    // rustdoc looks up any `[name]` among Rust's items.
    let look_up = |_| Some(("".into(), "".into()));
    let reread = Parser::new_with_broken_link_callback(&text, RUSTDOC, Some(look_up));
    // Whether a list's items are paragraphs changes only their spacing.
    let matters = |event: &Event<'_>| {
        !matches!(
            event,
            Event::Start(Tag::Paragraph) | Event::End(TagEnd::Paragraph)
        )
    };
    let intended = events.iter().filter(|event| matters(event)).cloned();
    let same = TextMergeStream::new(reread).filter(matters).eq(intended);
    // An entity such as `&#x202e;` may have been decoded.
    (same && !text.contains(is_forbidden)).then_some(text)
}
