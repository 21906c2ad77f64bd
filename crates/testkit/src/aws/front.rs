//! What stands before moto: it counts, delays and fails calls, holds machines to their policies, and is their metadata service.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::permissions::{self, Call};
use super::{ACCOUNT, MOTO};

/// In lockstep, a round ends once no call has come or been answered for this long.
const QUIET: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Front {
    /// Of the command, as `service:Action`.
    pub calls: Vec<String>,
    /// Of machines.
    pub allowed: Vec<String>,
    pub denied: Vec<String>,
    pub delay: Duration,
    /// Every so many calls, one is throttled or loses its answer.
    pub fails_one_in: Option<usize>,
    /// No call of this `service:Action` is carried out or answered.
    pub stalls_at: Option<&'static str>,
    /// With a number, the calls that are under way together are answered together, and those rounds are counted.
    pub rounds: Option<u32>,
    open: usize,
    stirred: Option<Instant>,
    failures: HashMap<String, u32>,
}

pub(super) type Shared = Arc<Mutex<Front>>;

pub(super) fn lock(front: &Shared) -> MutexGuard<'_, Front> {
    front
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn reply(status: u16, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    Response::builder()
        .status(status)
        .body(Full::new(body.into()))
        .expect("a response")
}

fn refusal(call: &Call, status: u16, code: &str) -> Response<Full<Bytes>> {
    let error = format!("<Error><Code>{code}</Code><Message>from the rig</Message></Error>");
    match call.service.as_str() {
        "s3" => reply(status, error),
        "ec2" => reply(
            status,
            format!("<Response><Errors>{error}</Errors></Response>"),
        ),
        "kms" | "sqs" | "events" | "ssm" | "servicequotas" => {
            reply(status, json!({ "__type": code }).to_string())
        }
        _ => reply(status, format!("<ErrorResponse>{error}</ErrorResponse>")),
    }
}

pub(super) async fn account(http: &reqwest::Client) -> reqwest::Result<Value> {
    http.get(format!("http://{MOTO}/rig"))
        .send()
        .await?
        .error_for_status()?
        .json()
        .await
}

pub(super) async fn serve(listener: TcpListener, front: Shared) {
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .pool_max_idle_per_host(0)
        .build()
        .expect("a client");
    while let Ok((stream, peer)) = listener.accept().await {
        let (front, http, _) = (front.clone(), http.clone(), stream.set_nodelay(true));
        let service = hyper::service::service_fn(move |request| {
            answer(request, peer.ip(), front.clone(), http.clone())
        });
        tokio::spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

async fn answer(
    request: Request<Incoming>,
    peer: IpAddr,
    front: Shared,
    http: reqwest::Client,
) -> Result<Response<Full<Bytes>>, Failure> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    if head.uri.path().starts_with("/latest/") {
        return Ok(metadata(&head, peer, &account(&http).await?));
    }
    let call = Call::read(&head, &body);
    let forward = async || {
        let request = http
            .request(head.method.clone(), format!("http://{MOTO}{}", head.uri))
            .headers(head.headers.clone());
        let answer = request.body(body.clone()).send().await?;
        let mut response = Response::builder().status(answer.status());
        *response.headers_mut().expect("headers") = answer.headers().clone();
        Ok::<_, Failure>(response.body(Full::new(answer.bytes().await?))?)
    };
    if let Some(machine) = call.machine() {
        let account = account(&http).await?;
        let own = &account["instances"][machine];
        if own.is_null()
            || (call.service == "sts" && !permissions::is_signed(&head, &body, machine))
        {
            return Ok(refusal(&call, 403, "SignatureDoesNotMatch"));
        }
        let user = format!(
            "{}:{machine}",
            own["role"]["id"].as_str().unwrap_or_default()
        );
        if call.service == "sts" {
            let arn = format!(
                "arn:aws:sts::{ACCOUNT}:assumed-role/{}/{machine}",
                own["role"]["name"].as_str().unwrap_or_default()
            );
            let result =
                format!("<Arn>{arn}</Arn><UserId>{user}</UserId><Account>{ACCOUNT}</Account>");
            return Ok(reply(
                200,
                format!(
                    "<GetCallerIdentityResponse><GetCallerIdentityResult>{result}</GetCallerIdentityResult></GetCallerIdentityResponse>"
                ),
            ));
        } else if !permissions::allows(&own["role"]["policies"], &call, &user, &account) {
            lock(&front)
                .denied
                .push(format!("{} {call}", own["role"]["name"]));
            return Ok(refusal(&call, 403, "AccessDenied"));
        }
        lock(&front).allowed.push(call.action.clone());
        return forward().await;
    }

    let (delay, stalls, fault) = {
        let mut front = lock(&front);
        front.calls.push(call.action.clone());
        (front.open, front.stirred) = (front.open + 1, Some(Instant::now()));
        let (count, every) = (front.calls.len(), front.fails_one_in);
        // No call fails so often that a sound client would give up.
        let failures = front
            .failures
            .entry(format!(
                "{} {} {:?}",
                call.action,
                head.uri,
                &body[..body.len().min(4096)]
            ))
            .or_default();
        let fault = every
            .filter(|every| count.is_multiple_of(*every) && *failures < 2)
            .map(|every| count / every % 2);
        *failures = fault.map_or(0, |_| *failures + 1);
        let is_stalled = front.stalls_at == Some(&call.action);
        (front.delay, is_stalled, fault)
    };
    sleep(delay).await;
    let response = match (fault, call.service.as_str()) {
        _ if stalls => std::future::pending().await,
        (Some(0), "s3") => Ok(refusal(&call, 503, "SlowDown")),
        (Some(0), "ec2") => Ok(refusal(&call, 503, "RequestLimitExceeded")),
        (Some(0), _) => Ok(refusal(&call, 400, "Throttling")),
        (Some(_), _) => forward()
            .await
            .map(|_| refusal(&call, 500, "InternalError")),
        (None, _) => forward().await,
    };
    end_of_round(&front).await;
    response
}

async fn end_of_round(front: &Shared) {
    let round = {
        let mut front = lock(front);
        (front.open, front.stirred) = (front.open - 1, Some(Instant::now()));
        front.rounds
    };
    while round.is_some() && lock(front).rounds == round {
        sleep(Duration::from_millis(5)).await;
        let mut front = lock(front);
        if front.rounds == round
            && front.open == 0
            && front.stirred.is_some_and(|at| at.elapsed() > QUIET)
        {
            front.rounds = round.map(|count| count + 1);
        }
    }
}

/// Only with a token, as IMDSv2 has it.
fn metadata(head: &http::request::Parts, peer: IpAddr, account: &Value) -> Response<Full<Bytes>> {
    let mut instances = account["instances"].as_object().into_iter().flatten();
    let Some((name, own)) = instances.find(|(_, own)| own["address"] == peer.to_string()) else {
        return reply(403, "");
    };
    match head
        .uri
        .path()
        .strip_prefix("/latest/meta-data/iam/security-credentials/")
    {
        _ if head.uri.path() == "/latest/api/token" => {
            let mut response = reply(200, "token");
            response
                .headers_mut()
                .insert("x-aws-ec2-metadata-token-ttl-seconds", 21_600.into());
            response
        }
        _ if !head.headers.contains_key("x-aws-ec2-metadata-token") => reply(401, ""),
        Some("") => reply(
            200,
            own["role"]["name"].as_str().unwrap_or_default().to_owned(),
        ),
        Some(_) => {
            let (id, secret) = permissions::keys(name);
            let keys = json!({
                "Code": "Success", "Type": "AWS-HMAC", "AccessKeyId": id, "SecretAccessKey": secret, "Token": "session",
                "LastUpdated": "2020-01-01T00:00:00Z", "Expiration": "2100-01-01T00:00:00Z",
            });
            reply(200, format!("{keys:#}"))
        }
        None => reply(404, ""),
    }
}
