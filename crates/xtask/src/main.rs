//! Developer tasks: `cargo xtask --help`.

mod kubeadm;
mod lint;
mod probe;
mod up;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};
use serde_json::Value;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure Windlass beside a baseline
    #[command(subcommand)]
    Bench(Bench),
}

#[derive(Subcommand)]
enum Bench {
    /// Time a cluster of 1 + 2 nodes, beside kubeadm on the same nodes
    Up(Options),
    /// Measure `lint` on 100 and on 1,000 groups
    Lint(Options),
}

#[derive(Args)]
struct Options {
    /// How many runs to take the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The program to measure [default: a release build of this checkout]
    #[arg(long)]
    windlass: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Task::Bench(bench) = Task::parse();
    let (Bench::Up(Options { runs, windlass }) | Bench::Lint(Options { runs, windlass })) = &bench;
    let windlass = std::path::absolute(windlass.clone().map_or_else(build, Ok)?)?;
    match bench {
        Bench::Lint(_) => lint::run(&windlass, *runs),
        Bench::Up(_) if rustix::process::geteuid().is_root() => up::run(&windlass, *runs),
        Bench::Up(_) => {
            let mut sudo = Command::new("sudo");
            sudo.arg(std::env::current_exe()?)
                .args(["bench", "up", "--runs", &runs.to_string(), "--windlass"])
                .arg(windlass);
            Err(sudo.exec()).context("the benchmark needs root, and sudo does not start")
        }
    }
}

fn build() -> Result<PathBuf> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--locked", "--package", "windlass", "--message-format=json-render-diagnostics"]);
    let output = cargo.stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    messages
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .last()
        .context("cargo built no program")
}
