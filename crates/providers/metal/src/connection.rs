//! The connection to a host: a root shell that stays open for as long as this process runs, and
//! that is opened again if it drops.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use windlass_protocol::API_PORT;
use windlass_retry::Backoff;
use windlass_spec::Login;

use crate::pipe::{Pipe, Reply};
use crate::script::{MARKER, NOT_OURS, Script};
use crate::ssh::{SshConfig, Unreachable};

/// This limits how many hosts log in, or are sent large files, at once. A jump host's sshd starts
/// to refuse logins at ten.
static CONCURRENCY: Semaphore = Semaphore::const_new(8);
static CONNECTIONS: LazyLock<Mutex<HashMap<Login, Arc<Connection>>>> =
    LazyLock::new(Mutex::default);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(90);
/// A script whose connection drops is sent once more, on a new one.
const ATTEMPTS: u32 = 2;

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The host lacks this cluster's marker, so the script did nothing.
#[derive(Debug, thiserror::Error)]
#[error(
    "the host no longer belongs to this cluster: {} is missing, or names another cluster or host",
    MARKER
)]
/// The error of a script that did nothing, because the host lacks this cluster's marker: the file
/// that says which cluster the host belongs to, and under which name.
pub(crate) struct NotOurs;

pub(crate) struct Connection {
    login: Login,
    /// The open shell, if there is one. The lock lets only one script run at a time.
    pipe: tokio::sync::Mutex<Option<Pipe>>,
    state: Mutex<ConnectionState>,
}

/// What this process has learned about a host.
#[derive(Default)]
pub(crate) struct ConnectionState {
    /// While this is set, scripts fail at once, so that one lost host does not hold up the rest.
    unreachable: Option<Unreachable>,
    /// The port on loopback that leads to the host's API port.
    pub tunnel_port: Option<u16>,
    /// Whether the API server was serving, by the last report of the host's agent.
    pub serves_api: bool,
    /// The paths of the binaries, and folders of binaries, that were uploaded to the host or found
    /// intact there.
    pub staged: HashSet<String>,
}

impl Connection {
    /// Returns this process's one connection for a login. It is opened by its first script.
    pub fn to(login: &Login) -> Arc<Self> {
        let new = || {
            Arc::new(Self {
                login: login.clone(),
                pipe: Default::default(),
                state: Mutex::default(),
            })
        };
        locked(&CONNECTIONS)
            .entry(login.clone())
            .or_insert_with(new)
            .clone()
    }

    pub fn state(&self) -> MutexGuard<'_, ConnectionState> {
        locked(&self.state)
    }

    /// Runs a script on the host, and returns its standard output. It fails unless the exit code is
    /// 0.
    pub async fn run(self: &Arc<Self>, script: Script) -> Result<Vec<u8>> {
        let action = script.summary();
        let start = Instant::now();
        // The script runs in a task, so that a caller that stops waiting never leaves half a script
        // in the pipe.
        let connection = self.clone();
        let reply = tokio::spawn(async move { connection.exchange(&script).await }).await?;
        let outcome = match &reply {
            Ok(reply) => format!("exit code {}", reply.code),
            Err(error) if error.is::<Unreachable>() => "unreachable".into(),
            Err(_) => "failed".into(),
        };
        tracing::debug!(service = "ssh", host = %self.login, %action, %outcome, duration = ?start.elapsed(), "script");

        let Reply {
            output,
            code,
            errors,
        } = reply?;
        match code {
            0 => Ok(output),
            NOT_OURS => Err(NotOurs.into()),
            _ if errors.is_empty() => bail!("a command on the host exited with code {code}"),
            _ => bail!("{errors}"),
        }
    }

    /// Sends a script and reads the reply, after logging in if no shell is open.
    async fn exchange(self: &Arc<Self>, script: &Script) -> Result<Reply> {
        let mut idle_pipe = self.pipe.lock().await;
        let mut backoff = Backoff::with_attempts(ATTEMPTS);
        loop {
            let unreachable = self.state().unreachable.clone();
            if let Some(cause) = unreachable {
                return Err(cause.into());
            }
            let mut pipe = match idle_pipe.take() {
                Some(pipe) => pipe,
                None => self
                    .log_in()
                    .await
                    .inspect_err(|cause| self.reconnect_in_background(cause))?,
            };
            let permit = if script.has_large_files() {
                CONCURRENCY.acquire().await.ok()
            } else {
                None
            };
            if let Some(reply) = pipe.exchange(script).await? {
                // The host's shell exits after a script with files has failed, because the rest of
                // those files must not be read as the next script.
                if reply.code == 0 || script.files.is_empty() {
                    *idle_pipe = Some(pipe);
                }
                return Ok(reply);
            }
            let cause = Unreachable::from_ssh_errors(&self.login, &pipe.into_ssh_errors().await);
            drop(permit);
            if !backoff.wait(&cause).await {
                return Err(cause.into());
            }
        }
    }

    async fn log_in(&self) -> Result<Pipe, Unreachable> {
        let _permit = CONCURRENCY.acquire().await;
        let start = Instant::now();
        let result = self.open_pipe().await;
        let outcome = if result.is_ok() { "ok" } else { "unreachable" };
        tracing::debug!(service = "ssh", host = %self.login, action = "log in", outcome, duration = ?start.elapsed(), "login");
        result
    }

    /// Starts `ssh` with a root shell, and with a tunnel from a free local port to the host's API
    /// port.
    async fn open_pipe(&self) -> Result<Pipe, Unreachable> {
        let login = &self.login;
        let tunnel_port = free_port();
        let mut flags = Vec::new();
        if let Some(port) = tunnel_port {
            flags.push(format!("-L127.0.0.1:{port}:127.0.0.1:{API_PORT}"));
        }
        flags.push("-T".into());
        let mut pipe = SshConfig::read(login)
            .await
            .and_then(|config| {
                Pipe::start(config.command(login, &flags, &["bash", "--norc", "-s"]))
            })
            .map_err(|error| Unreachable::without_client(login, &error))?;
        match timeout(LOGIN_TIMEOUT, pipe.greet()).await {
            Ok(Some(())) => {
                self.state().tunnel_port = tunnel_port;
                Ok(pipe)
            }
            Ok(None) => Err(Unreachable::from_ssh_errors(
                login,
                &pipe.into_ssh_errors().await,
            )),
            Err(_) => Err(Unreachable::login_timed_out(login)),
        }
    }

    /// Marks the host as unreachable, and keeps trying to log in until that works. It stops trying
    /// after a refusal that only the operator can fix, such as a changed host key.
    fn reconnect_in_background(self: &Arc<Self>, cause: &Unreachable) {
        self.state().unreachable = Some(cause.clone());
        let connection = self.clone();
        let mut cause = cause.clone();
        tokio::spawn(async move {
            let mut backoff = Backoff::unlimited();
            while !cause.is_refusal() && backoff.wait(&cause).await {
                match connection.log_in().await {
                    Ok(pipe) => {
                        *connection.pipe.lock().await = Some(pipe);
                        connection.state().unreachable = None;
                        return;
                    }
                    Err(newer) => {
                        cause = newer;
                        connection.state().unreachable = Some(cause.clone());
                    }
                }
            }
        });
    }
}

fn free_port() -> Option<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
    Some(listener.local_addr().ok()?.port())
}
