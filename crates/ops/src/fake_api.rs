//! A Kubernetes API for unit tests, on loopback. A function answers each request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

pub(crate) struct Request {
    pub method: String,
    pub path: String,
    pub query: String,
    pub impersonated: Option<String>,
    pub body: Value,
}

pub(crate) type Reply = (u16, Value);

pub(crate) fn list(items: impl IntoIterator<Item = Value>) -> Reply {
    (
        200,
        json!({ "metadata": {}, "items": Vec::from_iter(items) }),
    )
}

pub(crate) fn failure(code: u16, message: &str) -> Reply {
    (
        code,
        json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message }),
    )
}

fn read(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        head.iter()
            .find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    };
    let mut body = vec![0; header("content-length:").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let mut words = head.first()?.split(' ');
    let method = words.next()?.to_owned();
    let target = words.next()?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Some(Request {
        method,
        path: path.into(),
        query: query.into(),
        impersonated: header("impersonate-user:"),
        body: serde_json::from_slice(&body).unwrap_or_default(),
    })
}

pub(crate) fn serve(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> kube::Client {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let Some(request) = read(&stream) else {
                continue;
            };
            let (code, body) = answer(&request);
            let body = body.to_string();
            let _ = write!(
                stream,
                "HTTP/1.1 {code} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    let mut config = kube::Config::new(url.parse().unwrap());
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    config.try_into().unwrap()
}
