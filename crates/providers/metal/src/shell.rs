//! A root shell on a host, which stays for as long as this process does.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use windlass_node::API_PORT;
use windlass_spec::{Login, Revision};

use crate::script::{self, Content, NOT_OURS, Script};
use crate::ssh::{OutOfReach, Settings};

/// How many hosts log in at once, or are sent files. A jump host's sshd starts to refuse at ten.
static TURNS: Semaphore = Semaphore::const_new(8);
static SHELLS: LazyLock<Mutex<HashMap<Login, Arc<Shell>>>> = LazyLock::new(Mutex::default);
const LOGIN_LIMIT: Duration = Duration::from_secs(90);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(crate) struct NotOurs;

impl std::fmt::Display for NotOurs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "its {} is missing, or is another's", script::MARKER)
    }
}

impl std::error::Error for NotOurs {}

pub(crate) struct Shell {
    login: Login,
    pipe: tokio::sync::Mutex<Option<Pipe>>,
    pub known: Mutex<Known>,
}

#[derive(Default)]
pub(crate) struct Known {
    /// While it is set, scripts fail at once, so that one lost host does not hold up the rest.
    lost: Option<OutOfReach>,
    /// The port on loopback that leads to the host's API port.
    pub tunnel: Option<u16>,
    /// By its last report.
    pub serves_api: bool,
    /// The files and folders that were sent, or found whole.
    pub staged: HashSet<String>,
}

impl Shell {
    pub fn of(login: &Login) -> Arc<Self> {
        let new = || {
            Arc::new(Self {
                login: login.clone(),
                pipe: Default::default(),
                known: Mutex::default(),
            })
        };
        locked(&SHELLS)
            .entry(login.clone())
            .or_insert_with(new)
            .clone()
    }

    /// Returns the script's output. It runs to its end even if nobody waits for it any longer.
    pub async fn run(self: &Arc<Self>, script: Script) -> Result<Vec<u8>> {
        let shell = self.clone();
        let Reply {
            output,
            code,
            errors,
        } = tokio::spawn(async move { shell.exchange(&script).await }).await??;
        match code {
            0 => Ok(output),
            NOT_OURS => Err(NotOurs.into()),
            _ if errors.is_empty() => bail!("a command ended with code {code}"),
            _ => bail!("{}", errors.trim_start_matches("error: ")),
        }
    }

    /// A connection that drops is made again once.
    async fn exchange(self: &Arc<Self>, script: &Script) -> Result<Reply> {
        let (mut held, mut is_retry) = (self.pipe.lock().await, false);
        loop {
            locked(&self.known).lost.clone().map_or(Ok(()), Err)?;
            let mut pipe = match held.take() {
                Some(pipe) => pipe,
                None => self.connect().await.inspect_err(|cause| self.lose(cause))?,
            };
            let is_large = script
                .files
                .iter()
                .any(|file| matches!(file, Content::File(..)));
            let turn = if is_large {
                TURNS.acquire().await.ok()
            } else {
                None
            };
            let Some(reply) = pipe.exchange(script).await? else {
                let cause = OutOfReach::new(&self.login, &pipe.last_words().await);
                drop(turn);
                if std::mem::replace(&mut is_retry, true) {
                    return Err(cause.into());
                }
                continue;
            };
            *held = Some(pipe).filter(|_| reply.code == 0 || script.files.is_empty());
            return Ok(reply);
        }
    }

    async fn connect(&self) -> Result<Pipe, OutOfReach> {
        let _turn = TURNS.acquire().await;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|free| free.local_addr())
            .map(|own| own.port())
            .ok();
        let flags: Vec<String> = port
            .iter()
            .map(|port| format!("-L127.0.0.1:{port}:127.0.0.1:{API_PORT}"))
            .chain(["-T".into()])
            .collect();
        let start = async {
            Pipe::start(Settings::read(&self.login).await?.command(
                &self.login,
                &flags,
                &["bash", "--norc", "-s"],
            ))
        };
        let mut pipe = start
            .await
            .map_err(|error| OutOfReach::new(&self.login, &[format!("{error:#}")]))?;
        match timeout(LOGIN_LIMIT, pipe.greet()).await {
            Ok(Some(())) => locked(&self.known).tunnel = port,
            Ok(None) => return Err(OutOfReach::new(&self.login, &pipe.last_words().await)),
            Err(_) => {
                return Err(OutOfReach::new(
                    &self.login,
                    &["the login does not finish".into()],
                ));
            }
        }
        Ok(pipe)
    }

    fn lose(self: &Arc<Self>, cause: &OutOfReach) {
        let (shell, mut cause, mut pause) = (self.clone(), cause.clone(), Duration::from_secs(1));
        locked(&self.known).lost = Some(cause.clone());
        tokio::spawn(async move {
            while !cause.is_refusal() {
                sleep(pause).await;
                match shell.connect().await {
                    Ok(pipe) => {
                        *shell.pipe.lock().await = Some(pipe);
                        return locked(&shell.known).lost = None;
                    }
                    Err(newer) => (cause, pause) = (newer, LONGEST_PAUSE.min(2 * pause)),
                }
                locked(&shell.known).lost = Some(cause.clone());
            }
        });
    }
}

struct Reply {
    output: Vec<u8>,
    code: u8,
    errors: String,
}

struct Pipe {
    _child: Child,
    input: ChildStdin,
    output: ChildStdout,
    complaints: JoinHandle<Vec<String>>,
    /// Random, so that no output can hold it.
    mark: String,
}

impl Pipe {
    fn start(mut command: Command) -> Result<Self> {
        // In a group of its own, since a roll still needs it after Ctrl-C. It ends with its input.
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        let mut child = command.spawn().context("can't run ssh")?;
        let ((input, output), errors) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .zip(child.stderr.take())
            .context("ssh has no pipes")?;
        let complaints = tokio::spawn(async move {
            let (mut lines, mut kept) = (BufReader::new(errors).split(b'\n'), Vec::new());
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line).trim().to_owned();
                let is_noise = line.is_empty()
                    || line.starts_with("channel ")
                    || line.starts_with("Warning: Permanently added");
                kept.extend((!is_noise).then_some(line));
                kept.drain(..kept.len().saturating_sub(40));
            }
            kept
        });
        Ok(Self {
            _child: child,
            input,
            output,
            complaints,
            mark: Revision::from_random(windlass_pki::random()).to_string(),
        })
    }

    /// Whatever a login prints comes before the mark.
    async fn greet(&mut self) -> Option<()> {
        self.input
            .write_all(script::prelude(&self.mark).as_bytes())
            .await
            .ok()?;
        read_to_mark(&mut self.output, &self.mark).await.map(drop)
    }

    /// `None` says that the connection is lost.
    async fn exchange(&mut self, script: &Script) -> Result<Option<Reply>> {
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
                    Content::File(path, length) => sent = send_file(path, *length, input).await?,
                }
            }
            // If the other end has stopped reading, its answer or its silence says why.
            std::future::pending().await
        };
        let mut output = tokio::select! {
            unreadable = send => return unreadable,
            output = read_to_mark(output, mark) => match output {
                Some(output) => output,
                None => return Ok(None),
            },
        };
        let start = output
            .windows(mark.len())
            .rposition(|part| part == mark.as_bytes())
            .context("the host's answer is garbled")?;
        let status =
            String::from_utf8_lossy(&output.split_off(start)[mark.len() + 1..]).into_owned();
        let (code, errors) = status.split_once(' ').unwrap_or_default();
        Ok(Some(Reply {
            output,
            code: code.parse().unwrap_or(1),
            errors: errors.trim().into(),
        }))
    }

    async fn last_words(self) -> Vec<String> {
        timeout(Duration::from_secs(2), self.complaints)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }
}

/// The inner result is that of the writes.
async fn send_file(
    path: &std::path::Path,
    length: u64,
    to: &mut ChildStdin,
) -> Result<std::io::Result<()>> {
    let unreadable = || format!("can't read {}", path.display());
    let (mut file, mut part, mut left) = (
        std::fs::File::open(path).with_context(unreadable)?,
        vec![0; 1 << 16],
        length,
    );
    while left > 0 {
        let part = &mut part[..left.min(1 << 16) as usize];
        std::io::Read::read_exact(&mut file, part).with_context(unreadable)?;
        if let Err(error) = to.write_all(part).await {
            return Ok(Err(error));
        }
        left -= part.len() as u64;
    }
    Ok(Ok(()))
}

async fn read_to_mark(from: &mut ChildStdout, mark: &str) -> Option<Vec<u8>> {
    let (end, mut bytes) = (format!("{mark}."), Vec::with_capacity(1 << 14));
    while !bytes.ends_with(end.as_bytes()) {
        from.read_buf(&mut bytes)
            .await
            .ok()
            .filter(|count| *count > 0)?;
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
        let (folder, mut pipe) = (tempfile::tempdir().unwrap(), pipe().await);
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
        let (mut cut, script) = (pipe().await, Script::default().put(&path, [1; 10]));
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

        let (mut untaken, command) = (pipe().await, format!("touch {path}"));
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
