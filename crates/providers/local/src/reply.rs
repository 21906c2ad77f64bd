//! What the privileged helper, which is this binary run as root, answers to a request: one line of
//! JSON for each reply, on its standard output.

use std::io::Write;

use serde::{Deserialize, Serialize};
use windlass_protocol::{Contents, Explanation};

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// This comes first, and shows that sudo has let the helper run.
    Started,
    /// A line for the operator about how a long request is going.
    Progress(String),
    /// What an etcd snapshot holds, in answer to `Operation::Examine`.
    Examined(Contents),
    Failed(Explanation),
}

impl Reply {
    pub fn parse(line: &str) -> Option<Self> {
        serde_json::from_str(line).ok()
    }

    /// Prints the reply. A failure to write is ignored, so that a request is finished even if its
    /// caller has gone.
    pub fn send(&self) {
        if let Ok(line) = serde_json::to_string(self) {
            let _ = writeln!(std::io::stdout(), "{line}");
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use windlass_hint::hinted;

    use super::*;

    #[test]
    fn an_error_arrives_as_one_line_with_its_causes_and_its_hint() {
        let error = hinted("can't write a", "free some")
            .caused_by(anyhow!("no space left"))
            .context("can't start");
        let line = serde_json::to_string(&Reply::Failed(Explanation::of(&error))).unwrap();
        assert!(!line.contains('\n'));

        let Some(Reply::Failed(failure)) = Reply::parse(&line) else {
            panic!("{line}")
        };
        assert_eq!(
            Explanation::of(&failure.into_error()).to_string(),
            "can't start\n  cause: can't write a\n  cause: no space left\n  hint: free some"
        );
    }

    #[test]
    fn a_line_of_another_program_is_not_a_reply() {
        assert_eq!(
            Reply::parse("We trust you have received the usual lecture"),
            None
        );
    }
}
