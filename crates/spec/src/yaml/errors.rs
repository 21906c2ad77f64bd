//! Explains YAML syntax errors in terms of the mistakes that people make.

use std::ops::Range;
use std::sync::Arc;

use super::MAX_DEPTH;
use crate::diagnostic::{Code, Diagnostic, Source};

const TEMPLATE_MESSAGE: &str = "this is a template that has not been rendered";
const TEMPLATE_HINT: &str = "render it with `windlass toolbox template`";

/// Turns a parser error into a diagnostic. The parser says what it expected, but the operator needs
/// to know what is wrong with the line, so common mistakes are recognized here. `start` is the
/// error's byte offset, and `cause` is the parser's message.
pub(super) fn parser_error(source: &Arc<Source>, start: usize, cause: &str) -> Box<Diagnostic> {
    // The parser points at the value before a tab, and not at the tab's own line.
    let rest = source.text[start..].split_inclusive('\n');
    let before_tab: usize = rest
        .take_while(|line| !line.trim_start_matches(' ').starts_with('\t'))
        .map(str::len)
        .sum();
    let start = Some(start + before_tab)
        .filter(|at| cause.contains("tab") && *at < source.text.len())
        .unwrap_or(start);
    let line = source.line_at(start).1;
    let text = &source.text[line.clone()];
    let indent = &text[..text.len() - text.trim_start().len()];
    let (start, message, hint) = match indent
        .char_indices()
        .find(|(_, character)| *character != ' ')
    {
        Some((at, '\t')) => (
            line.start + at,
            "a tab indents this line".into(),
            "indent with spaces only",
        ),
        Some((at, _)) => (
            line.start + at,
            "an unusual kind of space indents this line".into(),
            "indent with plain spaces only",
        ),
        None if text.starts_with("```") => (
            start,
            "this line is a Markdown code fence".into(),
            "remove the lines of ```",
        ),
        None if cause.contains("recursion") => (
            start,
            format!("nested more than {MAX_DEPTH} levels deep"),
            "",
        ),
        None if text.contains("{{") => (start, TEMPLATE_MESSAGE.into(), TEMPLATE_HINT),
        None => match source.text[..line.end].rfind(":\u{a0}") {
            Some(at) => (
                at + 1,
                "a no-break space follows this colon".into(),
                "type a plain space in its place",
            ),
            None => (start, format!("invalid YAML: {cause}"), ""),
        },
    };
    let mut diagnostic = syntax(source, start..start + 1, message);
    if !hint.is_empty() {
        diagnostic.hint(hint);
    }
    diagnostic
}

pub(super) fn syntax(
    source: &Arc<Source>,
    span: Range<usize>,
    message: impl Into<String>,
) -> Box<Diagnostic> {
    Box::new(Diagnostic::new(Code::Syntax, message).at(source, span))
}
