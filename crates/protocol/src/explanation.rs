//! An error as plain data, which can be printed or sent to another process.

use std::error::Error;
use std::fmt;

use serde::{Deserialize, Serialize};
use windlass_hint::Hinted;

/// What went wrong, why, and what the operator can do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub message: String,
    /// Each cause explains the one before it.
    pub causes: Vec<String>,
    /// The hint for the deepest cause comes first, because it is the most specific.
    pub hints: Vec<String>,
}

impl Explanation {
    pub fn of(error: &anyhow::Error) -> Self {
        let mut hints: Vec<String> = Vec::new();
        let mut causes = Vec::new();
        for cause in error.chain().rev() {
            hints.extend(hints_of(cause));
            causes.insert(0, cause.to_string());
        }
        if let Some(outermost) = error.downcast_ref::<Hinted>() {
            hints.extend_from_slice(outermost.hints());
        }
        let mut seen = std::collections::HashSet::new();
        hints.retain(|hint| seen.insert(hint.clone()));
        let message = causes.remove(0);
        Self {
            message,
            causes,
            hints,
        }
    }

    /// The message and its causes on one line, without the hints.
    pub fn summary(&self) -> String {
        let parts = std::iter::once(&self.message).chain(&self.causes);
        parts.map(String::as_str).collect::<Vec<_>>().join(": ")
    }

    /// Flattens the message and its causes into one error, which keeps the hints.
    pub fn into_hinted(self) -> Hinted {
        Hinted::new(self.summary(), self.hints)
    }

    /// Turns an explanation from another process back into an error that reads the same.
    pub fn into_error(self) -> anyhow::Error {
        let top = Hinted::new(self.message, self.hints);
        let mut causes = self.causes.into_iter().rev();
        match causes.next() {
            Some(deepest) => {
                top.caused_by(causes.fold(anyhow::Error::msg(deepest), anyhow::Error::context))
            }
            None => top.into(),
        }
    }
}

/// The message, followed by an indented line for each cause and each hint.
impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        for cause in &self.causes {
            write!(f, "\n  cause: {cause}")?;
        }
        for hint in &self.hints {
            write!(f, "\n  hint: {hint}")?;
        }
        Ok(())
    }
}

fn hints_of(error: &(dyn Error + 'static)) -> Vec<String> {
    if let Some(hinted) = error.downcast_ref::<Hinted>() {
        return hinted.hints().to_vec();
    }
    let hint = if let Some(error) = error.downcast_ref::<windlass_state::Error>() {
        error.hint()
    } else if let Some(error) = error.downcast_ref::<windlass_assets::Error>() {
        error.hint()
    } else if let Some(error) = error.downcast_ref::<windlass_pki::kubeconfig::Error>() {
        error.hint()
    } else {
        None
    };
    hint.into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use windlass_hint::hinted;

    use super::*;

    fn nested_error() -> anyhow::Error {
        let conflict = windlass_state::Error::Conflict("lock.json".into());
        let drain = hinted("the drain failed", "raise --drain-timeout").caused_by(conflict);
        hinted("the roll has stopped", "look at the status")
            .caused_by(drain.context("can't replace nodes-1"))
    }

    #[test]
    fn the_hints_of_every_layer_follow_the_causes() {
        let explanation = Explanation::of(&nested_error());
        assert_eq!(explanation.message, "the roll has stopped");
        assert_eq!(
            explanation.causes[..2],
            ["can't replace nodes-1", "the drain failed"]
        );
        assert_eq!(
            explanation.hints,
            [
                "run the command again",
                "raise --drain-timeout",
                "look at the status"
            ]
        );
    }

    #[test]
    fn a_hint_does_not_hide_the_type_of_its_cause() {
        assert!(nested_error().is::<windlass_state::Error>());
    }

    #[test]
    fn an_error_from_another_process_reads_the_same() {
        for error in [
            nested_error(),
            hinted("a", "b").into(),
            anyhow::anyhow!("c"),
        ] {
            let explanation = Explanation::of(&error);
            assert_eq!(
                Explanation::of(&explanation.clone().into_error()),
                explanation
            );
        }
    }
}
