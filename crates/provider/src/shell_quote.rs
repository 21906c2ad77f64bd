//! Quoting for the scripts that machines run when they boot.

/// Returns `text` as one word for a POSIX shell, always in single quotes.
///
/// The result is part of launch templates and instance templates, so other bytes for the same text
/// would give every cluster new templates. That rules out the `shlex` crate, which leaves plain
/// words unquoted and puts some others in double quotes.
pub fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quoted_form_never_changes() {
        let cases = [
            ("", "''"),
            ("plain", "'plain'"),
            ("it's", r"'it'\''s'"),
            ("$a\\\n\"", "'$a\\\n\"'"),
        ];
        for (text, quoted) in cases {
            assert_eq!(shell_quote(text), quoted);
        }
    }
}
