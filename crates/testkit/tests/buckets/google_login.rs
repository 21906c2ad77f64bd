//! Each way of giving Google's credentials, against token services on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use windlass_state::{Access, GoogleLogin};

const IMPERSONATION_PATH: &str =
    "/v1/projects/-/serviceAccounts/deployer@p.iam.gserviceaccount.com:generateAccessToken";

/// Each service gives a token only for the right proof.
fn token_for(request: &str) -> Option<Value> {
    let oauth = |token: &str| {
        let kind = "urn:ietf:params:oauth:token-type:access_token";
        json!({ "access_token": token, "token_type": "Bearer", "expires_in": 3600, "issued_token_type": kind })
    };
    let impersonated =
        |token: &str| json!({ "accessToken": token, "expireTime": "2100-01-01T00:00:00Z" });
    match request.split(' ').nth(1)? {
        "/oauth" if request.contains("the-refresh-token") => Some(oauth("of-user")),
        "/sts" if request.contains("subject_token=of-the-ci-job") => Some(oauth("federated")),
        "/computeMetadata/v1/instance/service-accounts/default/token" => Some(oauth("of-machine")),
        IMPERSONATION_PATH if request.contains("Bearer federated") => {
            Some(impersonated("deployer-for-ci"))
        }
        IMPERSONATION_PATH if request.contains("Bearer of-user") => {
            Some(impersonated("deployer-for-user"))
        }
        _ => None,
    }
}

/// Returns its address, and a switch that makes it refuse everything.
fn serve() -> (String, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let refuses = Arc::new(AtomicBool::new(false));
    let switch = refuses.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let mut request = String::new();
            while reader.read_line(&mut request).unwrap() > "\r\n".len() {}
            let length = request
                .lines()
                .find_map(|line| line.strip_prefix("content-length: ")?.parse::<u64>().ok());
            reader
                .take(length.unwrap_or(0))
                .read_to_string(&mut request)
                .unwrap();
            let (status, body) = match token_for(&request) {
                Some(token) if !refuses.load(Ordering::SeqCst) => (200, token.to_string()),
                _ => (400, json!({ "error": "invalid_grant" }).to_string()),
            };
            let headers = format!(
                "Connection: close\r\nMetadata-Flavor: Google\r\nContent-Length: {}",
                body.len()
            );
            write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{body}").unwrap();
        }
    });
    (address, switch)
}

fn user(address: &str) -> Value {
    json!({
        "type": "authorized_user", "client_id": "id", "client_secret": "secret", "refresh_token": "the-refresh-token",
        "token_uri": format!("http://{address}/oauth"),
    })
}

fn login(variables: &[(&str, &str)]) -> Result<GoogleLogin, String> {
    let variables = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    GoogleLogin::new(&Access {
        variables,
        ..Access::default()
    })
    .map_err(|error| error.to_string())
}

async fn token(variables: &[(&str, &str)]) -> Result<String, String> {
    login(variables)?
        .token()
        .await
        .map_err(|error| error.to_string())
}

#[tokio::test]
async fn a_credentials_file_may_federate_and_impersonate() {
    let (address, _) = serve();
    let folder = tempfile::tempdir().unwrap();
    let subject = folder.path().join("subject");
    std::fs::write(&subject, "of-the-ci-job").unwrap();
    let federated = json!({
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/ci/providers/github",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": format!("http://{address}/sts"),
        "credential_source": { "file": subject },
    });
    let impersonation_url = format!("http://{address}{IMPERSONATION_PATH}");
    let mut federated_deployer = federated.clone();
    federated_deployer["service_account_impersonation_url"] = json!(impersonation_url);
    let deployer = json!({
        "type": "impersonated_service_account",
        "service_account_impersonation_url": impersonation_url,
        "source_credentials": user(&address),
    });
    let file = folder.path().join("credentials.json").display().to_string();
    for (contents, expected) in [
        (user(&address), "of-user"),
        (federated, "federated"),
        (federated_deployer, "deployer-for-ci"),
        (deployer, "deployer-for-user"),
    ] {
        std::fs::write(&file, contents.to_string()).unwrap();
        assert_eq!(
            token(&[("GOOGLE_APPLICATION_CREDENTIALS", &file)])
                .await
                .as_deref(),
            Ok(expected)
        );
    }
}

#[tokio::test]
async fn a_service_accounts_key_signs_its_own_token() {
    let key = KeyPair::generate(KeySize::Rsa2048)
        .unwrap()
        .as_der()
        .unwrap();
    let pem = format!(
        "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n",
        BASE64_STANDARD.encode(key.as_ref())
    );
    let contents = json!({
        "type": "service_account", "project_id": "p", "private_key_id": "1", "private_key": pem,
        "client_email": "deployer@p.iam.gserviceaccount.com",
    });
    let signed = token(&[("GOOGLE_CREDENTIALS", &contents.to_string())])
        .await
        .unwrap();
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(signed.split('.').nth(1).unwrap())
        .unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!(claims["iss"], contents["client_email"]);
    assert_eq!(
        claims["scope"],
        "https://www.googleapis.com/auth/cloud-platform"
    );
}

#[tokio::test]
async fn a_token_comes_before_gclouds_login_and_that_before_the_machines_account() {
    let (address, _) = serve();
    let home = tempfile::tempdir().unwrap();
    let gcloud = home.path().join(".config/gcloud");
    std::fs::create_dir_all(&gcloud).unwrap();
    std::fs::write(
        gcloud.join("application_default_credentials.json"),
        user(&address).to_string(),
    )
    .unwrap();
    let variables = [
        ("GOOGLE_OAUTH_ACCESS_TOKEN", "given"),
        ("HOME", home.path().to_str().unwrap()),
        ("GCE_METADATA_HOST", address.as_str()),
    ];
    for (first, expected) in ["given", "of-user", "of-machine"].into_iter().enumerate() {
        assert_eq!(token(&variables[first..]).await.as_deref(), Ok(expected));
    }
    assert_eq!(
        token(&[]).await.unwrap_err(),
        "there are no Google credentials"
    );
}

#[tokio::test]
async fn a_refusal_names_the_credentials_and_is_not_remembered() {
    let (address, refuses) = serve();
    let login = login(&[("GOOGLE_CREDENTIALS", &user(&address).to_string())]).unwrap();
    refuses.store(true, Ordering::SeqCst);
    let error = login.token().await.unwrap_err().to_string();
    assert!(
        error.contains("GOOGLE_CREDENTIALS") && error.contains("invalid_grant"),
        "{error}"
    );
    refuses.store(false, Ordering::SeqCst);
    assert_eq!(login.token().await.unwrap(), "of-user");
}

#[tokio::test]
async fn bad_credentials_get_an_error_that_does_not_show_them() {
    for (value, cause) in [
        ("c2VjcmV0", "neither JSON nor a file"),
        ("{ c2VjcmV0", "not JSON"),
        (
            r#"{ "type": "other", "key": "c2VjcmV0" }"#,
            "\"other\" is not supported",
        ),
        (
            r#"{ "type": "external_account", "key": "c2VjcmV0" }"#,
            "missing field",
        ),
    ] {
        let error = token(&[("GOOGLE_CREDENTIALS", value)]).await.unwrap_err();
        assert!(
            error.contains(cause)
                && error.contains("GOOGLE_CREDENTIALS")
                && !error.contains("c2VjcmV0"),
            "{error}"
        );
    }
}
