//! The `windlass` program: arguments, output and wiring.

mod args;
mod commands;
mod environment;
mod output;
mod terminal;

use std::process::ExitCode;
use std::rc::Rc;

use clap::Parser;

use crate::args::Cli;
use crate::terminal::Terminal;

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // Not clap's 2, which here means that a cluster is not valid.
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    let terminal = Rc::new(Terminal::new());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(commands::run(cli, terminal.clone()));
        // After a failure, nothing that is still unpacking or waiting for a lock is worth waiting for.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(code) => code,
        Err(error) => {
            terminal.say(&output::describe(&error));
            ExitCode::FAILURE
        }
    }
}
