//! Parses OpenTofu's errors. They have no codes, so their text is classified once, here.

use serde_json::Value;
use windlass_terraform::json::text_or_empty;

/// How Terraform's providers say that a resource does not exist. No other error must be mistaken
/// for that, or an existing resource would be created twice.
const NOT_FOUND_PHRASES: [&str; 9] = [
    "cannot find binding",
    "non-existent remote object",
    "no matching",
    "no results",
    "no association found",
    "not found",
    "notfound",
    "couldn't find",
    "empty result",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// What was to be imported or looked up does not exist.
    NotFound,
    /// The plan would destroy a resource that has `prevent_destroy`.
    PreventDestroy,
    Other,
}

/// One error of a run.
pub(crate) struct Diagnostic {
    pub cause: Cause,
    text: String,
    address: Option<String>,
}

impl Diagnostic {
    pub fn new(text: String, address: Option<String>) -> Self {
        let lowercase = text.to_lowercase();
        let cause = if text.contains("prevent_destroy") {
            Cause::PreventDestroy
        } else if NOT_FOUND_PHRASES
            .iter()
            .any(|phrase| lowercase.contains(phrase))
        {
            Cause::NotFound
        } else {
            Cause::Other
        };
        Self {
            cause,
            text,
            address,
        }
    }

    /// Parses one line of OpenTofu's JSON output. Returns `None` unless the line is an error.
    pub fn from_message(message: &Value) -> Option<Self> {
        let diagnostic = &message["diagnostic"];
        if diagnostic["severity"] != "error" {
            return None;
        }
        let text = [&diagnostic["summary"], &diagnostic["detail"]]
            .map(text_or_empty)
            .join(". ");
        let words: Vec<&str> = text.trim_end_matches(". ").split_whitespace().collect();
        let address = diagnostic["address"].as_str().map(str::to_owned);
        Some(Self::new(words.join(" "), address))
    }

    /// Returns the first word of the error's text that `is_address` accepts. An error about
    /// `prevent_destroy` names its resource only in the text.
    pub fn mentioned_address(&self, is_address: impl Fn(&str) -> bool) -> Option<&str> {
        self.text.split(' ').find(|word| is_address(word))
    }
}

/// The errors of a run that has failed. There is at least one.
pub(crate) struct Failed(pub Vec<Diagnostic>);

impl From<Failed> for anyhow::Error {
    fn from(Failed(diagnostics): Failed) -> Self {
        let line = |diagnostic: Diagnostic| match diagnostic.address {
            Some(address) => format!("{address}: {}", diagnostic.text),
            None => diagnostic.text,
        };
        let lines: Vec<String> = diagnostics.into_iter().map(line).collect();
        anyhow::anyhow!("OpenTofu failed:\n{}", lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_error_that_says_so_means_that_a_resource_is_missing() {
        let cases = [
            (
                "error",
                "Cannot import non-existent remote object",
                Some(Cause::NotFound),
            ),
            ("error", "ResourceNotFoundException", Some(Cause::NotFound)),
            (
                "error",
                "a.b has lifecycle.prevent_destroy set",
                Some(Cause::PreventDestroy),
            ),
            ("error", "AccessDenied", Some(Cause::Other)),
            ("warning", "not found", None),
        ];
        for (severity, summary, expected) in cases {
            let message = json!({ "diagnostic": { "severity": severity, "summary": summary } });
            let cause = Diagnostic::from_message(&message).map(|diagnostic| diagnostic.cause);
            assert_eq!(cause, expected, "{summary}");
        }
    }
}
