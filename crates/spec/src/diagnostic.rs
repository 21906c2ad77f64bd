//! Findings about a manifest, and how they are shown.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    Error,
    Warning,
}

/// The kind of fault that a diagnostic reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Syntax,
    UnknownField,
    Unsupported,
    Missing,
    NoControlPlane,
    Invalid,
    NoEffect,
}

/// The text that a document was read from.
#[derive(Debug)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

#[derive(Debug, Clone)]
pub struct Diagnostic {
    pub severity: Severity,
    pub code: Code,
    /// The field, like `spec.etcdClusters[0].name`; empty for a whole document.
    pub path: String,
    pub message: String,
    pub hint: Option<String>,
    pub(crate) place: Option<(Arc<Source>, Range<usize>)>,
}

impl Diagnostic {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        let severity = if code == Code::NoEffect { Severity::Warning } else { Severity::Error };
        Self { severity, code, path: String::new(), message: message.into(), hint: None, place: None }
    }

    pub(crate) fn at(mut self, source: &Arc<Source>, span: Range<usize>) -> Self {
        // The renderer panics on a span that splits a character or passes the end.
        let text = &source.text;
        let start = text.floor_char_boundary(span.start);
        let line_end = text[start..].find(['\r', '\n']).map_or(text.len(), |length| start + length);
        self.place = Some((source.clone(), start..text.floor_char_boundary(span.end.clamp(start, line_end))));
        self
    }

    pub(crate) fn hint(&mut self, hint: impl Into<String>) -> &mut Self {
        self.hint = Some(hint.into());
        self
    }

    /// The line in the source, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.place.as_ref().map(|(source, span)| source.text[..span.start].matches('\n').count() + 1)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = if self.severity == Severity::Error { Level::ERROR } else { Level::WARNING };
        let mut group = annotate_snippets::Group::with_title(level.primary_title(&self.message));
        if let Some((source, span)) = &self.place {
            let mark = AnnotationKind::Primary.span(span.clone());
            group = group.element(Snippet::source(&source.text).path(&source.name).annotation(mark));
        }
        if let Some(hint) = &self.hint {
            group = group.element(Level::HELP.with_name("hint").message(hint));
        }
        f.write_str(&Renderer::plain().render(&[group]))
    }
}

/// All findings of one pass, so that they can be fixed in one go.
#[derive(Debug, Clone, Default)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn has_errors(&self) -> bool {
        self.0.iter().any(|diagnostic| diagnostic.severity == Severity::Error)
    }

    pub(crate) fn add(&mut self, diagnostic: Diagnostic) -> &mut Diagnostic {
        self.0.push_mut(diagnostic)
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n\n"))
    }
}

impl std::error::Error for Diagnostics {}
