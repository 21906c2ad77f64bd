//! The HTTP server in a smoke test's pods. `GET /` gives the pod's name, and `GET /HOST:PORT` what
//! that answers to `GET /`.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use windlass_protocol::SMOKE_PORT;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn run_smoke_server() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, SMOKE_PORT)).await?;
    loop {
        tokio::spawn(timeout(
            2 * REQUEST_TIMEOUT,
            answer(listener.accept().await?.0),
        ));
    }
}

async fn answer(stream: TcpStream) -> Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && head.len() < 8192 && stream.read_line(&mut head).await? > 0
    {
    }
    let body = match head
        .split(' ')
        .nth(1)
        .unwrap_or_default()
        .trim_start_matches('/')
    {
        "" => format!(
            "ok {}",
            rustix::system::uname().nodename().to_string_lossy()
        ),
        target => timeout(REQUEST_TIMEOUT, ask(target))
            .await
            .context("the request timed out")
            .flatten()
            .unwrap_or_else(|error| format!("{error:#}")),
    };
    Ok(stream
        .write_all(
            format!(
                "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
            .as_bytes(),
        )
        .await?)
}

async fn ask(target: &str) -> Result<String> {
    let mut stream = TcpStream::connect(target).await?;
    let mut answer = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    stream.take(1024).read_to_string(&mut answer).await?;
    // Only the answer of another smoke test pod is passed on, so that this one can't be used as a
    // proxy.
    answer
        .split_once("\r\n\r\nok ")
        .map(|(_, name)| format!("ok {name}"))
        .context("the answer is not from a smoke test's pod")
}
