//! The objects of the stand-in for Google Cloud Storage, and the limits that Google documents for
//! them.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Fault;

const PAGE: usize = 1000;
/// This is the minimum size of each part of a multipart upload, except for the last.
const LEAST_PART_BYTES: usize = 5 << 20;

pub(super) struct Request {
    /// The method, the decoded path, a `?` and the query.
    pub line: String,
    pub method: String,
    pub path: String,
    pub query: HashMap<String, String>,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

pub(super) struct Response {
    pub status: u16,
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Response {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: body.into(),
        }
    }

    pub fn refusal(status: u16, code: &str) -> Self {
        Self::new(
            status,
            format!("<Error><Code>{code}</Code><Message>refused</Message></Error>"),
        )
    }

    fn with_generation(mut self, generation: u64) -> Self {
        self.headers
            .push(format!("x-goog-generation: {generation}"));
        self.headers
            .push("Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT".into());
        self
    }
}

struct Object {
    generation: u64,
    modified: Timestamp,
    bytes: Vec<u8>,
}

pub struct Bucket {
    /// An object that was created, replaced or deleted less than this long ago can't be changed.
    /// Google's interval is one second.
    pub write_interval: Duration,
    /// Each failure is used up by the first request whose method, path and query contain its text.
    pub faults: Vec<(String, Fault)>,
    /// How far the bucket's clock is ahead.
    pub clock_offset: Duration,
    /// How often each object has been changed.
    pub writes: HashMap<String, usize>,
    /// The size of the largest request's body.
    pub largest_request: usize,
    objects: BTreeMap<String, Object>,
    changed_at: HashMap<String, Instant>,
    /// The parts of each unfinished multipart upload, by its object's name and its id.
    uploads: HashMap<(String, String), BTreeMap<u32, Vec<u8>>>,
    generation: u64,
}

impl Default for Bucket {
    fn default() -> Self {
        Self {
            write_interval: Duration::from_secs(1),
            faults: Vec::new(),
            clock_offset: Duration::ZERO,
            writes: HashMap::new(),
            largest_request: 0,
            objects: BTreeMap::new(),
            changed_at: HashMap::new(),
            uploads: HashMap::new(),
            generation: 0,
        }
    }
}

impl Bucket {
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.objects.get(name).map(|object| object.bytes.as_slice())
    }

    /// Stores an object without throttling, and returns its generation.
    pub fn put(&mut self, name: &str, bytes: Vec<u8>) -> u64 {
        self.generation += 1;
        let object = Object {
            generation: self.generation,
            modified: Timestamp::now() + self.clock_offset,
            bytes,
        };
        self.objects.insert(name.into(), object);
        self.generation
    }

    pub fn names(&self) -> Vec<String> {
        self.objects.keys().cloned().collect()
    }

    /// How many multipart uploads are neither complete nor aborted.
    pub fn unfinished_uploads(&self) -> usize {
        self.uploads.len()
    }

    pub(super) fn answer(
        &mut self,
        request: Request,
        allows: &dyn Fn(&str, &str) -> bool,
    ) -> Response {
        let Request {
            method,
            path,
            query,
            headers,
            body,
            ..
        } = request;
        if path != "/state" && !path.starts_with("/state/") {
            return Response::refusal(404, "NoSuchBucket");
        }
        self.largest_request = self.largest_request.max(body.len());
        let name = path.strip_prefix("/state/").unwrap_or_default();
        let generation = self.objects.get(name).map(|object| object.generation);
        let is_multipart = query.contains_key("uploads") || query.contains_key("uploadId");
        let write = if generation.is_some() {
            "PUT"
        } else {
            "CREATE"
        };
        let actions = match method.as_str() {
            "DELETE" if is_multipart => vec!["multipartUploads.abort"],
            _ if is_multipart => vec!["multipartUploads.create", write],
            "PUT" => vec![write],
            other => vec![other],
        };
        if !actions.iter().all(|action| allows(action, name)) {
            return Response::refusal(403, "AccessDenied");
        }
        let condition = headers
            .get("x-goog-if-generation-match")
            .and_then(|text| text.parse::<u64>().ok());
        match method.as_str() {
            _ if is_multipart => self.multipart(&method, name, &query, body),
            "GET" if name.is_empty() => Response::new(200, self.list(&query)),
            "PUT" | "DELETE" if self.is_throttled(name) => Response::refusal(429, "SlowDown"),
            "PUT" if condition.is_some_and(|wanted| wanted != generation.unwrap_or(0)) => {
                Response::refusal(412, "PreconditionFailed")
            }
            "PUT" => {
                self.note_change(name);
                Response::new(200, "").with_generation(self.put(name, body))
            }
            _ if generation.is_none() => Response::refusal(404, "NoSuchKey"),
            "DELETE" => {
                self.note_change(name);
                self.objects.remove(name);
                Response::new(204, "")
            }
            _ => read(&self.objects[name], headers.get("range")),
        }
    }

    fn is_throttled(&self, name: &str) -> bool {
        self.changed_at
            .get(name)
            .is_some_and(|at| at.elapsed() < self.write_interval)
    }

    fn note_change(&mut self, name: &str) {
        self.changed_at.insert(name.into(), Instant::now());
        *self.writes.entry(name.into()).or_default() += 1;
    }

    fn multipart(
        &mut self,
        method: &str,
        name: &str,
        query: &HashMap<String, String>,
        body: Vec<u8>,
    ) -> Response {
        let Some(id) = query.get("uploadId") else {
            self.generation += 1;
            let id = format!("upload-{}", self.generation);
            self.uploads
                .insert((name.into(), id.clone()), BTreeMap::new());
            let result = format!(
                "<InitiateMultipartUploadResult><UploadId>{id}</UploadId></InitiateMultipartUploadResult>"
            );
            return Response::new(200, result);
        };
        let key = (name.to_owned(), id.clone());
        let is_throttled = self.is_throttled(name);
        let Some(parts) = self.uploads.get_mut(&key) else {
            return Response::refusal(404, "NoSuchUpload");
        };
        match method {
            "PUT" => {
                parts.insert(
                    query["partNumber"].parse().expect("the part's number"),
                    body,
                );
                Response::new(200, "")
            }
            "DELETE" => {
                self.uploads.remove(&key);
                Response::new(204, "")
            }
            _ if is_throttled => Response::refusal(429, "SlowDown"),
            _ if String::from_utf8_lossy(&body)
                .matches("<PartNumber>")
                .count()
                != parts.len() =>
            {
                Response::refusal(400, "InvalidPart")
            }
            _ if parts
                .values()
                .rev()
                .skip(1)
                .any(|part| part.len() < LEAST_PART_BYTES) =>
            {
                Response::refusal(400, "InvalidArgument")
            }
            _ => {
                let parts: Vec<Vec<u8>> = self
                    .uploads
                    .remove(&key)
                    .unwrap_or_default()
                    .into_values()
                    .collect();
                self.note_change(name);
                let result = "<CompleteMultipartUploadResult><ETag>same</ETag></CompleteMultipartUploadResult>";
                Response::new(200, result).with_generation(self.put(name, parts.concat()))
            }
        }
    }

    /// Returns one page of a listing with the delimiter `/`.
    fn list(&self, query: &HashMap<String, String>) -> String {
        let prefix = query.get("prefix").map_or("", String::as_str);
        let after = query.get("continuation-token").map_or("", String::as_str);
        let mut entries = BTreeMap::new();
        for (
            name,
            Object {
                modified, bytes, ..
            },
        ) in &self.objects
        {
            let Some(rest) = name.strip_prefix(prefix) else {
                continue;
            };
            if let Some((folder, _)) = rest.split_once('/') {
                let folder = format!("{prefix}{folder}/");
                entries.insert(
                    folder.clone(),
                    format!("<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>"),
                );
            } else {
                let fields = format!(
                    "<Key>{name}</Key><Size>{}</Size><LastModified>{modified:.3}</LastModified>",
                    bytes.len()
                );
                entries.insert(name.clone(), format!("<Contents>{fields}</Contents>"));
            }
        }
        let rest: Vec<(String, String)> = entries
            .into_iter()
            .filter(|(name, _)| name.as_str() > after)
            .collect();
        let mut page: Vec<String> = rest
            .iter()
            .take(PAGE)
            .map(|(_, entry)| entry.clone())
            .collect();
        page.sort();
        if rest.len() > PAGE {
            page.push(format!(
                "<NextContinuationToken>{}</NextContinuationToken>",
                rest[PAGE - 1].0
            ));
        }
        format!("<ListBucketResult>{}</ListBucketResult>", page.concat())
    }
}

/// Answers a download. With a `Range` header, it sends from the range's start to the object's end.
fn read(object: &Object, range: Option<&String>) -> Response {
    let start = range.and_then(|range| {
        range
            .strip_prefix("bytes=")?
            .split('-')
            .next()?
            .parse::<usize>()
            .ok()
    });
    let Some(start) = start else {
        return Response::new(200, object.bytes.clone()).with_generation(object.generation);
    };
    let size = object.bytes.len();
    if start >= size {
        return Response::refusal(416, "InvalidRange");
    }
    let mut response =
        Response::new(206, &object.bytes[start..]).with_generation(object.generation);
    response
        .headers
        .push(format!("Content-Range: bytes {start}-{}/{size}", size - 1));
    response
}
