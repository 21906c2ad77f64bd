//! Picks the lines of a service's journal that say why it fails.

use serde_json::Value;

use crate::host::ServiceManager;

const LINES_READ: u32 = 60;
const LINES_SHOWN: usize = 12;
const LINE_LENGTH: usize = 500;

pub(crate) async fn last_lines(services: &dyn ServiceManager, unit: &str) -> Vec<String> {
    let output = services.log(unit, LINES_READ).await;
    significant_lines(&windlass_protocol::redact::text(
        &output.unwrap_or_else(|error| format!("{error:#}")),
    ))
}

/// Keeps each line once, and drops those that only inform.
fn significant_lines(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for line in text.lines().rev() {
        let entry: Value = serde_json::from_str(line).unwrap_or_default();
        let line = match (
            entry["level"].as_str(),
            entry["msg"].as_str(),
            entry["error"].as_str(),
        ) {
            (Some("info" | "debug"), ..) => continue,
            (_, Some(message), Some(error)) => format!("{message}: {error}"),
            (_, Some(message), None) => message.into(),
            _ if line.starts_with('I')
                && line
                    .get(1..5)
                    .is_some_and(|date| date.parse::<u16>().is_ok()) =>
            {
                continue;
            }
            _ if is_deprecation_notice(line) => continue,
            _ => line.into(),
        };
        let line = &line[..line.floor_char_boundary(LINE_LENGTH)];
        if lines.len() < LINES_SHOWN
            && !line.trim().is_empty()
            && !lines.iter().any(|later| later == line)
        {
            lines.insert(0, line.into());
        }
    }
    lines
}

/// kubelet prints one of these for most of its flags at every start, which would bury its error.
fn is_deprecation_notice(line: &str) -> bool {
    line.starts_with("Flag --") && line.contains(" has been deprecated")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_not_crowded_out() {
        let round = "{\"level\":\"info\",\"msg\":\"starting\"}\n{\"level\":\"fatal\",\"msg\":\"failed\",\"error\":\"no room\"}\nI1225 10:00:00 hello\nexited\n";
        assert_eq!(
            significant_lines(&round.repeat(9)),
            ["failed: no room", "exited"]
        );
    }

    #[test]
    fn notices_of_deprecated_flags_are_dropped_and_errors_about_flags_are_not() {
        let error = "E1231 23:02:06 run.go:72] --old has been deprecated, and can't be set";
        let mut log = format!("{error}\n");
        for number in 0..LINES_SHOWN {
            log += &format!("Flag --flag-{number} has been deprecated, Use the config file.\n");
        }
        assert_eq!(significant_lines(&log), [error]);
    }
}
