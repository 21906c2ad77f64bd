//! Runs commands, and waits for conditions.

use std::fmt::Debug;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const WAIT_TIMEOUT: Duration = Duration::from_secs(150);

/// The exit code and the output of a finished command.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end, with `input` on its standard input.
pub fn run(command: &mut Command, input: &str) -> Outcome {
    let shown = format!("{:?} {:?}", command.get_program(), command.get_args());
    let child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = child.unwrap_or_else(|error| panic!("can't run {shown}: {error}"));
    let _ = child
        .stdin
        .take()
        .map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output().expect("the command's output");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome {
        command: shown,
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Outcome {
    /// Returns the command's stdout, or all of its output if it failed.
    pub fn result(self) -> Result<String, String> {
        match self.code {
            Some(0) => Ok(self.stdout),
            code => Err(format!(
                "{} ended with {code:?}\n{}\n{}",
                self.command, self.stdout, self.stderr
            )),
        }
    }

    /// Returns the command's stdout, and panics if the command failed.
    #[track_caller]
    pub fn ok(self) -> String {
        match self.result() {
            Ok(output) => output,
            Err(failure) => panic!("{failure}"),
        }
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).expect("JSON")
    }

    /// Asserts that the command failed in an orderly way, and said each of `parts`.
    #[track_caller]
    pub fn fails_with(self, parts: &[&str]) -> Self {
        let said = format!("{}{}", self.stdout, self.stderr);
        let is_orderly = self.code.is_some_and(|code| code != 0) && !said.contains("panicked");
        assert!(
            is_orderly && parts.iter().all(|part| said.contains(part)),
            "expected a failure with {parts:?}: {:?}\n{said}",
            self.code
        );
        self
    }
}

/// Waits until `check` succeeds. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T, E: Debug>(mut check: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(reason) => assert!(start.elapsed() < WAIT_TIMEOUT, "still not so: {reason:?}"),
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Returns the arguments of the last `windlass` command that a message suggests.
#[track_caller]
pub fn suggested_command(message: &str) -> String {
    let command = message
        .rsplit_once("`windlass ")
        .and_then(|(_, rest)| rest.split('`').next());
    command
        .unwrap_or_else(|| panic!("no command is suggested in: {message}"))
        .to_owned()
}
