//! One `ssh` process with a shell at its other end, and the framing of scripts and their replies.

use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use windlass_spec::Revision;

use crate::script::{self, Content, Script};

/// This is enough for the long warning about a changed host key.
const KEPT_ERROR_LINES: usize = 40;
/// How long `ssh` gets to say why its connection was lost.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const CHUNK_BYTES: u64 = 1 << 16;

pub(crate) struct Reply {
    pub output: Vec<u8>,
    pub code: u8,
    /// What the script has written to its standard error.
    pub errors: String,
}

impl Reply {
    /// Parses `OUTPUT MARK:CODE ERRORS`, as `serve` in `host.sh` prints it. `mark` is the
    /// connection's random separator.
    fn parse(mut bytes: Vec<u8>, mark: &str) -> Option<Self> {
        let start = bytes
            .windows(mark.len())
            .rposition(|part| part == mark.as_bytes())?;
        let trailer = bytes.split_off(start);
        let trailer = String::from_utf8_lossy(trailer.get(mark.len() + 1..)?);
        let (code, errors) = trailer.split_once(' ').unwrap_or_default();
        Some(Self {
            output: bytes,
            code: code.parse().unwrap_or(1),
            // The agent, which may be of any release, labels its errors for a terminal. Here they
            // become the cause of another error.
            errors: errors.trim().trim_start_matches("error: ").into(),
        })
    }
}

pub(crate) struct Pipe {
    _child: Child,
    input: ChildStdin,
    output: ChildStdout,
    ssh_errors: JoinHandle<Vec<String>>,
    /// This separates the parts of a reply. It is random, so that no output can hold it.
    mark: String,
}

impl Pipe {
    /// Starts `command`, which is `ssh` running a shell. Call [`Pipe::greet`] next.
    pub fn start(mut command: Command) -> Result<Self> {
        // `ssh` gets a separate process group, because a rolling update still needs it after
        // Ctrl-C. It exits when its input is closed.
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        let mut child = command.spawn().context("can't run ssh")?;
        let (Some(input), Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("ssh has no standard streams");
        };
        Ok(Self {
            _child: child,
            input,
            output,
            ssh_errors: tokio::spawn(read_ssh_errors(errors)),
            mark: Revision::from_random(windlass_pki::random()).to_string(),
        })
    }

    /// Sends `host.sh`, and skips whatever the login prints. Returns `None` if the connection is
    /// lost.
    pub async fn greet(&mut self) -> Option<()> {
        let prelude = script::prelude(&self.mark);
        self.input.write_all(prelude.as_bytes()).await.ok()?;
        read_to_mark(&mut self.output, &self.mark).await?;
        Some(())
    }

    /// Runs a script. Returns `None` if the connection is lost.
    pub async fn exchange(&mut self, script: &Script) -> Result<Option<Reply>> {
        let Self {
            input,
            output,
            mark,
            ..
        } = self;
        let send = async {
            let head = format!(
                "{} {}\n{}",
                script.text.len(),
                script.files.len(),
                script.text
            );
            let mut sent = input.write_all(head.as_bytes()).await;
            for content in &script.files {
                match content {
                    _ if sent.is_err() => break,
                    Content::Bytes(bytes) => sent = input.write_all(bytes).await,
                    Content::File { path, length } => {
                        sent = send_file(path, *length, input).await?
                    }
                }
            }
            // Only a local file that can't be read ends this future. If the host has stopped
            // reading, its answer or its silence says why.
            std::future::pending().await
        };
        let bytes = tokio::select! {
            unreadable_file = send => return unreadable_file,
            bytes = read_to_mark(output, mark) => bytes,
        };
        let Some(bytes) = bytes else { return Ok(None) };
        Reply::parse(bytes, mark)
            .map(Some)
            .context("can't parse the host's reply")
    }

    /// Returns the last lines of `ssh`'s standard error, which say why the connection was lost.
    pub async fn into_ssh_errors(self) -> Vec<String> {
        match timeout(EXIT_TIMEOUT, self.ssh_errors).await {
            Ok(Ok(lines)) => lines,
            _ => Vec::new(),
        }
    }
}

async fn read_ssh_errors(errors: ChildStderr) -> Vec<String> {
    let mut lines = BufReader::new(errors).split(b'\n');
    let mut kept = Vec::new();
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        let is_noise = line.is_empty()
            || line.starts_with("channel ")
            || line.starts_with("Warning: Permanently added");
        if !is_noise {
            kept.push(line);
        }
        if kept.len() > KEPT_ERROR_LINES {
            kept.remove(0);
        }
    }
    kept
}

/// Sends `length` bytes of a file. The outer error is that of reading the file, and the inner one
/// that of writing to the host.
async fn send_file(path: &Path, length: u64, to: &mut ChildStdin) -> Result<std::io::Result<()>> {
    let unreadable = || format!("can't read {}", path.display());
    let mut file = std::fs::File::open(path).with_context(unreadable)?;
    let mut buffer = vec![0; CHUNK_BYTES as usize];
    let mut remaining = length;
    while remaining > 0 {
        let chunk = &mut buffer[..remaining.min(CHUNK_BYTES) as usize];
        file.read_exact(chunk).with_context(unreadable)?;
        if let Err(error) = to.write_all(chunk).await {
            return Ok(Err(error));
        }
        remaining -= chunk.len() as u64;
    }
    Ok(Ok(()))
}

/// Returns all that comes before the separator `mark` and a full stop, or `None` if the connection
/// is lost.
async fn read_to_mark(from: &mut ChildStdout, mark: &str) -> Option<Vec<u8>> {
    let end = format!("{mark}.");
    let mut bytes = Vec::with_capacity(1 << 14);
    while !bytes.ends_with(end.as_bytes()) {
        if from.read_buf(&mut bytes).await.ok()? == 0 {
            return None;
        }
    }
    bytes.truncate(bytes.len() - end.len());
    Some(bytes)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    async fn pipe() -> Pipe {
        let mut command = Command::new("sh");
        command.args(["-c", "echo a banner; exec bash --norc -s"]);
        let mut pipe = Pipe::start(command).unwrap();
        pipe.greet().await.unwrap();
        pipe
    }

    #[tokio::test]
    async fn files_and_words_arrive_as_they_are_and_an_error_ends_its_script() {
        let folder = tempfile::tempdir().unwrap();
        let mut pipe = pipe().await;
        let [odd, empty] =
            ["a 'b' $c/d", "empty"].map(|name| folder.path().join(name).display().to_string());
        let bytes: Vec<u8> = (0..300_000u32).map(|number| number as u8).collect();
        let script = Script::default()
            .put(&odd, bytes.clone())
            .put(&empty, [])
            .then("get", [&odd]);
        assert_eq!(
            script::found(pipe.exchange(&script).await.unwrap().unwrap().output),
            Some(bytes)
        );
        let reply = pipe
            .exchange(&Script::plain("echo é; echo why >&2; false; echo on"))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            (&reply.output[..], reply.code, &*reply.errors),
            ("é\n".as_bytes(), 1, "why")
        );
        assert_eq!(
            script::found(
                pipe.exchange(&Script::new("get", [&empty]))
                    .await
                    .unwrap()
                    .unwrap()
                    .output
            ),
            Some(vec![])
        );
    }

    #[tokio::test]
    async fn a_file_that_is_cut_short_or_not_taken_is_neither_kept_nor_run() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file").display().to_string();
        let mut cut = pipe().await;
        let script = Script::default().put(&path, [1; 10]);
        cut.input
            .write_all(format!("{} 1\n{}half", script.text.len(), script.text).as_bytes())
            .await
            .unwrap();
        let Pipe {
            _child: mut child,
            input,
            output: _open,
            ..
        } = cut;
        drop(input);
        child.wait().await.unwrap();

        let mut untaken = pipe().await;
        let command = format!("touch {path}");
        let script = Script::plain("false").put(
            &path,
            format!("{} 0\n{command}", command.len()).into_bytes(),
        );
        assert_eq!(untaken.exchange(&script).await.unwrap().unwrap().code, 1);
        assert!(
            untaken
                .exchange(&Script::plain("true"))
                .await
                .unwrap()
                .is_none()
        );
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
