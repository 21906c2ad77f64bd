//! The text of systemd units.

/// A unit that restarts its binary for ever. It has no `[Install]`: the agent starts each service
/// when it is safe to.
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

/// Returns a unit's `Environment=` line. systemd does not expand a `$` in this setting, so it must
/// not be doubled.
pub(crate) fn environment(name: &str, value: &str) -> String {
    format!(
        "Environment={}",
        quote(&format!("{name}={value}")).replace("$$", "$")
    )
}

/// Quotes one argument for a unit file. systemd splits at spaces, and expands `%` and `$` even
/// inside quotes.
fn quote(argument: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        '%' | '$' => format!("{character}{character}"),
        _ if character.is_ascii_control() => format!("\\x{:02x}", character as u8),
        _ => character.to_string(),
    };
    format!("\"{}\"", argument.chars().map(escape).collect::<String>())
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

    #[test]
    fn the_agents_unit_has_the_same_form_as_the_others() {
        let command = [crate::paths::AGENT, "node", "agent"].map(String::from);
        let settings = [
            "LimitNOFILE=65536",
            "EnvironmentFile=-/etc/default/windlass",
            "",
            "[Install]",
            "WantedBy=multi-user.target",
        ];
        assert_eq!(
            windlass_protocol::agent_unit(),
            unit("Windlass node agent", &command, &settings)
        );
    }
}
