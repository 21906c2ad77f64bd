//! A stand-in for the XML API of Google Cloud Storage, with the bucket `state`. It exists because
//! no emulator honours generations, the object versions that conditional writes depend on.

mod bucket;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub use bucket::Bucket;
use bucket::{Request, Response};

/// A failure that a test injects into one request.
#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// The request is not carried out, and gets this status and error code.
    Refuse(u16, &'static str),
    /// The request is carried out, and the connection is closed without an answer.
    LoseAnswer,
    /// The connection is closed after this many bytes of the answer's body.
    CutAfter(usize),
}

/// Whether a caller may use a method on an object, whose name is empty for a listing. A PUT of a
/// new object is `CREATE`. The requests of a multipart upload are also `multipartUploads.create` or
/// `multipartUploads.abort`.
type AccessCheck = dyn Fn(IpAddr, &str, &str) -> bool + Send + Sync;

pub(crate) fn serve(listener: TcpListener, allows: Arc<AccessCheck>) -> Arc<Mutex<Bucket>> {
    let bucket = Arc::new(Mutex::new(Bucket::default()));
    let served = bucket.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let bucket = served.clone();
            let allows = allows.clone();
            std::thread::spawn(move || exchange(stream, &bucket, &*allows));
        }
    });
    bucket
}

fn exchange(mut stream: TcpStream, bucket: &Mutex<Bucket>, allows: &AccessCheck) -> io::Result<()> {
    let request = read_request(&stream)?;
    let caller = stream.peer_addr()?.ip();
    let is_head = request.method == "HEAD";

    let mut bucket = bucket.lock().expect("the bucket");
    let planned = bucket
        .faults
        .iter()
        .position(|(text, _)| request.line.contains(text.as_str()));
    let fault = planned.map(|index| bucket.faults.remove(index).1);
    let response = match fault {
        Some(Fault::Refuse(status, code)) => Response::refusal(status, code),
        _ => bucket.answer(request, &|action, name| allows(caller, action, name)),
    };
    drop(bucket);

    let Response {
        status,
        headers,
        body,
    } = response;
    let sent = match fault {
        Some(Fault::LoseAnswer) => return Ok(()),
        _ if is_head => 0,
        Some(Fault::CutAfter(bytes)) => bytes.min(body.len()),
        _ => body.len(),
    };
    // The ETag never changes, so a client that went by it instead of the generation would lose
    // updates.
    let mut head = format!(
        "HTTP/1.1 {status} -\r\nConnection: close\r\nETag: \"same\"\r\nContent-Length: {}\r\n",
        body.len()
    );
    for header in headers {
        head += &format!("{header}\r\n");
    }
    stream.write_all(format!("{head}\r\n").as_bytes())?;
    stream.write_all(&body[..sent])
}

fn read_request(stream: &TcpStream) -> io::Result<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let headers: HashMap<String, String> = head
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value.into()))
        .collect();
    let mut body = vec![
        0;
        headers
            .get("content-length")
            .and_then(|text| text.parse().ok())
            .unwrap_or(0)
    ];
    reader.read_exact(&mut body)?;
    let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ');
    let (method, target) = words
        .next()
        .zip(words.next())
        .ok_or(io::ErrorKind::InvalidData)?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let path = decode(path);
    Ok(Request {
        line: format!("{method} {path}?{query}"),
        method: method.into(),
        path,
        query: url::form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect(),
        headers,
        body,
    })
}

fn decode(text: &str) -> String {
    let mut parts = text.split('%');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        format!(
            "{text}{}{}",
            u8::from_str_radix(&part[..2], 16).map_or('?', char::from),
            &part[2..]
        )
    })
}
