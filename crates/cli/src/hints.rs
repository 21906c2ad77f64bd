//! Makes the commands that messages suggest work as they are printed.
//!
//! A message may suggest `windlass status`, and the terminal adds the `--name` and `--state` that
//! reach the same cluster.

use std::borrow::Cow;

/// How a suggested command starts in a message.
const OPENING: &str = "`windlass ";
/// These commands do not work on a particular cluster, so they get no `--name`.
const WITHOUT_CLUSTER: [&str; 7] = [
    "get clusters",
    "get versions",
    "local ",
    "metal discard",
    "lint",
    "schema",
    "toolbox template",
];

/// The flags by which another command reaches the cluster that this one works on.
#[derive(Debug, Clone, Default)]
pub struct ClusterFlags {
    pub name: Option<String>,
    /// This is `None` if the next command would find the store without `--state`.
    pub state: Option<String>,
}

impl ClusterFlags {
    /// Adds the flags to each `windlass` command in backticks that lacks them.
    pub fn complete(&self, text: &str) -> String {
        let mut completed = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once(OPENING)
            && let Some((command, after)) = after.split_once('`')
        {
            completed += &format!("{before}{OPENING}{}`", self.complete_command(command));
            rest = after;
        }
        completed + rest
    }

    fn complete_command(&self, command: &str) -> String {
        // What follows `--` belongs to the command that `exec` runs.
        let (ours, theirs) = command.split_at(command.find(" -- ").unwrap_or(command.len()));
        let has = |flag: &str| ours.split(' ').any(|word| word == flag);
        let has_no_cluster = WITHOUT_CLUSTER.iter().any(|start| ours.starts_with(start));
        let mut completed = ours.to_owned();
        if has("--help") || has("--plan") || (has_no_cluster && !ours.starts_with("get clusters")) {
            return command.into();
        }
        if let Some(name) = self.name.as_ref().filter(|name| {
            !has_no_cluster && !has("--name") && !ours.contains(&format!("cluster {name} "))
        }) {
            completed += &format!(" --name {name}");
        }
        if let Some(state) = self.state.as_ref().filter(|_| !has("--state")) {
            completed += &format!(
                " --state {}",
                shlex::try_quote(state).unwrap_or(Cow::Borrowed(state))
            );
        }
        completed + theirs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggested_command_names_the_cluster_and_its_store() {
        let flags = ClusterFlags {
            name: Some("dev".into()),
            state: Some("/srv/my state".into()),
        };
        for (printed, wanted) in [
            (
                "run `windlass up --yes`.",
                "run `windlass up --yes --name dev --state '/srv/my state'`.",
            ),
            (
                "`windlass up --name a --state b`",
                "`windlass up --name a --state b`",
            ),
            (
                "`windlass exec n -- df --name`",
                "`windlass exec n --name dev --state '/srv/my state' -- df --name`",
            ),
            (
                "`windlass delete cluster dev --yes`",
                "`windlass delete cluster dev --yes --state '/srv/my state'`",
            ),
            (
                "`windlass get clusters`, `kubectl get pods`",
                "`windlass get clusters --state '/srv/my state'`, `kubectl get pods`",
            ),
            (
                "`windlass get versions` or `windlass up --plan p`",
                "`windlass get versions` or `windlass up --plan p`",
            ),
            ("an unclosed `windlass up", "an unclosed `windlass up"),
        ] {
            assert_eq!(flags.complete(printed), wanted);
        }
    }
}
