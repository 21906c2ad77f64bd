//! The commands that say how a cluster is.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use windlass_ops::Patience;

use super::FINDING;
use crate::args::{Dump, Output, Status, Validate};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn validate(environment: &Environment, command: Validate) -> Result<ExitCode> {
    let Validate::Cluster {
        named,
        wait,
        smoke,
        count,
        interval,
        format,
    } = command;
    let (session, start, mut passed) = (
        environment.announce(environment.session(named.cluster)?),
        Instant::now(),
        0,
    );
    let mut validation = loop {
        // Once one has passed, the next must pass at once, or the count starts over.
        let limit = if passed == 0 {
            wait.saturating_sub(start.elapsed())
        } else {
            Default::default()
        };
        let validation = session
            .validate(Patience {
                limit,
                fail_fast: false,
            })
            .await?;
        passed = if validation.valid { passed + 1 } else { 0 };
        if if validation.valid {
            passed >= count
        } else {
            start.elapsed() >= wait
        } {
            break validation;
        }
        tokio::time::sleep(interval).await;
    };
    if smoke && validation.valid {
        validation.failures = session.smoke_test().await?;
        validation.valid = validation.failures.is_empty();
    }
    environment.terminal.settle();
    validation
        .warnings
        .iter()
        .for_each(|warning| environment.terminal.say(&format!("warning: {warning}")));
    output::print_as(format.output, &validation, || {
        let verdict = if !validation.valid {
            "is not ready:"
        } else if smoke {
            "is ready, and passes the smoke test."
        } else {
            "is ready."
        };
        let (nodes, failures) = (
            output::nodes(&validation.nodes),
            output::failures(&validation.failures),
        );
        environment.terminal.complete(&format!(
            "{nodes}\nCluster {} {verdict}\n{failures}",
            validation.cluster
        ))
    })?;
    Ok(ExitCode::from(if validation.valid { 0 } else { FINDING }))
}

pub async fn status(environment: &Environment, flags: Status) -> Result<ExitCode> {
    let (session, form, mut shown) = (
        environment.session(flags.named.cluster)?,
        flags.format.output,
        String::new(),
    );
    session.manifest().await?;
    loop {
        let found = session
            .status()
            .await
            .map(|status| with_whole_commands(status, &environment.terminal));
        environment.terminal.settle();
        if !flags.watch {
            let status = found?;
            output::print_as(form, &status, || output::status(&status))?;
            return Ok(ExitCode::from(if status.healthy { 0 } else { FINDING }));
        }
        // A store that is away for a moment must not end the watch.
        let text = match (&found, form) {
            (Ok(status), Output::Json) => serde_json::to_string(status)?,
            (Ok(status), Output::Yaml) => {
                format!("---\n{}", windlass_spec::yaml::to_string(status)?)
            }
            (Ok(status), Output::Table) => output::status(status),
            (Err(error), _) => output::describe(error),
        };
        if text != shown {
            let clear = if form == Output::Table && std::io::stdout().is_terminal() {
                "\x1b[H\x1b[2J"
            } else {
                ""
            };
            if found.is_ok() {
                output::print(&format!("{clear}{text}"))?
            } else {
                environment.terminal.say(&text)
            }
            shown = text;
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}

/// Also for `-o json`, where scripts and dashboards show the next moves.
fn with_whole_commands(
    mut status: windlass_ops::Status,
    terminal: &Terminal,
) -> windlass_ops::Status {
    let of_problems = status
        .problems
        .iter_mut()
        .flat_map(|problem| [&mut problem.next, &mut problem.failure.message]);
    for text in of_problems
        .chain(&mut status.warnings)
        .chain(&mut status.operations)
    {
        *text = terminal.complete(text);
    }
    status
}

pub async fn dump(environment: &Environment, flags: Dump) -> Result<()> {
    let session = environment.announce(environment.session(flags.named.cluster)?);
    let dumped = session
        .dump(&flags.dir, flags.max_nodes, flags.wait)
        .await?;
    environment.terminal.settle();
    output::print_as(flags.format.output, &dumped, || {
        output::dumped(&dumped, &flags.dir)
    })
}
