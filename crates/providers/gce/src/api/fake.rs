//! For unit tests: a server on loopback that stands in for all of Google's APIs, with the replies
//! that a test gives it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde_json::{Value, json};
use windlass_state::Access;

use crate::api::client::Api;

pub(crate) type Reply = (u16, Value);

pub(crate) fn error_reply(status: u16, reason: &str) -> Reply {
    (
        status,
        json!({ "error": { "code": status, "message": "refused", "errors": [{ "reason": reason }] } }),
    )
}

pub(crate) fn failed_operation(status: u16, code: &str) -> Reply {
    let errors = json!([{ "code": code, "message": "refused" }]);
    (
        200,
        json!({ "status": "DONE", "httpErrorStatusCode": status, "error": { "errors": errors } }),
    )
}

pub(crate) struct FakeGoogle {
    /// Each service is below it, under its name.
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl FakeGoogle {
    /// `answer` is given the path without its query, and the number of earlier calls.
    pub fn start(answer: impl Fn(&str, usize) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let head: Vec<String> = reader
                    .by_ref()
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let Some(request) = head.first() else {
                    continue;
                };
                let length = head
                    .iter()
                    .find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
                reader.read_exact(&mut body).unwrap();
                let mut log = log.lock().unwrap();
                let (status, reply) = answer(request.split([' ', '?']).nth(1).unwrap(), log.len());
                log.push(format!("{request} {}", String::from_utf8_lossy(&body)));
                let reply = reply.to_string();
                let length = reply.len();
                let _ = write!(
                    stream,
                    "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{reply}"
                );
            }
        });
        Self { url, requests }
    }

    /// Each request's first line, and its body.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }

    pub fn access(&self) -> Access {
        let endpoints = ["IAM", "DNS", "CONTAINER", "RESOURCE_MANAGER", "STORAGE"].map(|name| {
            (
                format!("GOOGLE_{name}_CUSTOM_ENDPOINT"),
                format!("{}{}/", self.url, name.to_lowercase()),
            )
        });
        let token = ("GOOGLE_OAUTH_ACCESS_TOKEN".to_owned(), "token".to_owned());
        Access {
            variables: endpoints.into_iter().chain([token]).collect(),
            ..Access::default()
        }
    }

    pub fn compute_endpoint(&self) -> String {
        format!("{}compute/", self.url)
    }

    /// A client for the project `shop`.
    pub fn compute(&self) -> Api {
        Api::compute(&self.access(), Some(&self.compute_endpoint()), "shop").unwrap()
    }
}
