//! Units, and asking systemd about them.

use std::collections::HashMap;

use anyhow::Result;

use crate::process::run;

/// A unit that restarts its program for ever. It has no `[Install]`: the agent starts each service when it is safe to.
pub(crate) fn unit(description: &str, command: &[String], settings: &[&str]) -> String {
    format!(
        "[Unit]\nDescription={description}\nStartLimitIntervalSec=0\n\n\
         [Service]\nExecStart={}\nRestart=always\nRestartSec=1\n{}",
        command_line(command),
        settings
            .iter()
            .map(|setting| format!("{setting}\n"))
            .collect::<String>(),
    )
}

pub(crate) fn command_line(command: &[String]) -> String {
    command
        .iter()
        .map(|argument| quote(argument))
        .collect::<Vec<_>>()
        .join(" \\\n  ")
}

/// Here a `$` means nothing.
pub(crate) fn environment(name: &str, value: &str) -> String {
    format!(
        "Environment={}",
        quote(&format!("{name}={value}")).replace("$$", "$")
    )
}

/// systemd splits at spaces, and expands `%` and `$` even inside quotes.
fn quote(argument: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        '%' | '$' => format!("{character}{character}"),
        _ if character.is_ascii_control() => format!("\\x{:02x}", character as u8),
        _ => character.to_string(),
    };
    format!("\"{}\"", argument.chars().map(escape).collect::<String>())
}

pub(crate) async fn systemctl(verb: &str, units: &[&str]) -> Result<()> {
    run("systemctl", &[&[verb], units].concat()).await.map(drop)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct UnitState {
    /// Such as `running`, `dead` or `auto-restart`.
    pub state: String,
    pub restarts: u32,
    /// How its last run ended.
    pub has_failed: bool,
}

/// The state of each unit, in the order given.
pub(crate) async fn states(units: &[&str]) -> Result<Vec<UnitState>> {
    if units.is_empty() {
        return Ok(Vec::new());
    }
    let output = run(
        "systemctl",
        &[&["show", "--property=SubState,NRestarts,Result"], units].concat(),
    )
    .await?;
    let parse = |block: &str| {
        let properties: HashMap<&str, &str> = block
            .lines()
            .filter_map(|line| line.split_once('='))
            .collect();
        UnitState {
            state: properties
                .get("SubState")
                .copied()
                .unwrap_or("unknown")
                .to_owned(),
            restarts: properties
                .get("NRestarts")
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            has_failed: properties
                .get("Result")
                .is_some_and(|result| *result != "success"),
        }
    };
    Ok(output.split("\n\n").map(parse).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_protected_from_systemd() {
        assert_eq!(quote("--a=b c"), r#""--a=b c""#);
        assert_eq!(
            quote("<10% of $HOME \"x\" \\\n"),
            r#""<10%% of $$HOME \"x\" \\\x0a""#
        );
    }
}
