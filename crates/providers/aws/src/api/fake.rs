//! A fake AWS for unit tests, whose replies the test scripts. The SDK's own retries and parsers run
//! against it.

use std::fmt;
use std::sync::{Arc, Mutex};

use aws_config::Region;
use aws_credential_types::Credentials;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use windlass_spec::aws::CloudLocation;

use crate::api::clients::Api;
use crate::api::cluster::ClusterClient;

pub(crate) const CLUSTER_ID: &str = "0101010101010101";

/// An HTTP status and a body.
pub(crate) type Reply = (u16, String);

/// A reply with this status makes the connection fail, with the body as the cause.
pub(crate) const NO_REPLY: u16 = 0;

type Script = dyn FnMut(&str, &str) -> Reply + Send;

struct Connector(Arc<Mutex<Script>>);

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Connector")
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let body = String::from_utf8_lossy(request.body().bytes().unwrap_or_default());
        let action = body
            .strip_prefix("Action=")
            .and_then(|rest| rest.split('&').next())
            .unwrap_or_default();
        let mut script = self.0.lock().unwrap();
        let (status, reply) = (*script)(action, &body);
        if status == NO_REPLY {
            return HttpConnectorFuture::ready(Err(ConnectorError::other(reply.into(), None)));
        }
        let mut response = HttpResponse::new(status.try_into().unwrap(), SdkBody::from(reply));
        response
            .headers_mut()
            .insert("x-amzn-requestid", format!("id-of-{action}"));
        HttpConnectorFuture::ready(Ok(response))
    }
}

/// `script` gets the action and the body of each request.
pub(crate) async fn client(
    script: impl FnMut(&str, &str) -> Reply + Send + 'static,
) -> ClusterClient {
    let connector = SharedHttpConnector::new(Connector(Arc::new(Mutex::new(script))));
    let loader = aws_config::from_env()
        .region(Region::new("us-east-1"))
        .credentials_provider(Credentials::new("key", "secret", None, None, "test"))
        .http_client(http_client_fn(move |_, _| connector.clone()));
    let location = CloudLocation {
        region: "us-east-1".into(),
        ..CloudLocation::default()
    };
    let api = Api::load(loader).await;
    ClusterClient::new(
        api,
        "prod".parse().unwrap(),
        CLUSTER_ID.parse().unwrap(),
        location,
    )
}

pub(crate) fn ec2_reply(action: &str, content: &str) -> Reply {
    (
        200,
        format!("<{action}Response>{content}</{action}Response>"),
    )
}

pub(crate) fn ec2_error(status: u16, code: &str) -> Reply {
    (
        status,
        format!(
            "<Response><Errors><Error><Code>{code}</Code><Message>No.</Message></Error></Errors></Response>"
        ),
    )
}

/// Returns a reply in the format of Auto Scaling, Elastic Load Balancing, IAM and STS.
pub(crate) fn query_reply(action: &str, content: &str) -> Reply {
    (
        200,
        format!("<{action}Response><{action}Result>{content}</{action}Result></{action}Response>"),
    )
}

pub(crate) fn query_error(status: u16, code: &str, message: &str) -> Reply {
    (
        status,
        format!(
            "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
        ),
    )
}
