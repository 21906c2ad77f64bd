//! Whether the APIs are enabled, and whether the operator has the permissions to create a cluster.
//!
//! Each API is asked directly. Some must be enabled in the project of the credentials rather than
//! in the cluster's, so the list of the project's enabled services would not say whether a call
//! succeeds.

use futures::future::join_all;
use reqwest::Method;
use serde_json::json;
use windlass_provider::{AccountCheck, Subject};
use windlass_spec::CloudLocation;
use windlass_state::Access;
use windlass_terraform::json::items;

use crate::account::failures::{api_error, unreadable};
use crate::account::needs::{GoogleApi, ProjectNeeds};
use crate::api::client::Api;
use crate::api::error::ApiError;

impl GoogleApi {
    fn service(self) -> &'static str {
        match self {
            Self::Iam => "iam.googleapis.com",
            Self::Dns => "dns.googleapis.com",
            Self::Container => "container.googleapis.com",
        }
    }

    /// Makes a cheap call to this API, and returns its error if it fails. The environment variables
    /// that override the endpoints are those that Google's provider for Terraform reads.
    async fn probe(
        self,
        access: &Access,
        compute: &Api,
        location: &CloudLocation,
    ) -> Option<anyhow::Error> {
        let (variable, version, path) = match self {
            Self::Iam => (
                "GOOGLE_IAM_CUSTOM_ENDPOINT",
                "v1",
                "serviceAccounts".to_owned(),
            ),
            Self::Dns => (
                "GOOGLE_DNS_CUSTOM_ENDPOINT",
                "dns/v1",
                "managedZones".to_owned(),
            ),
            Self::Container => (
                "GOOGLE_CONTAINER_CUSTOM_ENDPOINT",
                "v1",
                format!("locations/{}/serverConfig", location.region),
            ),
        };
        let endpoint = access
            .variable(variable)
            .unwrap_or_else(|| format!("https://{}/{version}/", self.service()));
        compute
            .with_base(endpoint)
            .get(&format!("projects/{}/{path}", location.project))
            .await
            .err()
    }
}

/// Judges whether a service is enabled. `error` is what a call to the service has failed with, or
/// `None` if the call has succeeded.
fn check_enabled(service: &str, project: &str, error: Option<&anyhow::Error>) -> AccountCheck {
    let Some(error) = error else {
        return AccountCheck::passed(Subject::Apis, format!("{service} is enabled"));
    };
    match api_error(error).filter(|error| error.is_api_disabled()) {
        Some(disabled) => AccountCheck::failed(
            Subject::Apis,
            format!("{service} can't be used: {}", disabled.message),
            disabled.hint().unwrap_or_else(|| {
                format!("run `gcloud services enable {service} --project {project}`")
            }),
        ),
        None => unreadable(
            Subject::Apis,
            service,
            &format!("to read the resources of {service}"),
            error,
        ),
    }
}

/// Checks that the operator has each of `needs.permissions` on the project. A missing permission is
/// only a warning, because a conditional role binding may still allow the call.
async fn check_permissions(
    access: &Access,
    compute: &Api,
    needs: &ProjectNeeds<'_>,
) -> AccountCheck {
    let project = &needs.location.project;
    let endpoint = access.variable("GOOGLE_RESOURCE_MANAGER_CUSTOM_ENDPOINT");
    let api = compute.with_base(
        endpoint.unwrap_or_else(|| "https://cloudresourcemanager.googleapis.com/v1/".into()),
    );
    let body = json!({ "permissions": needs.permissions });
    let granted = match api
        .call(
            Method::POST,
            &format!("projects/{project}:testIamPermissions"),
            &[],
            Some(&body),
        )
        .await
    {
        Ok(granted) => granted.unwrap_or_default(),
        // Roles on the project are granted through this API, so a cluster that gets service
        // accounts can't do without it.
        Err(error)
            if needs.apis.contains(&GoogleApi::Iam)
                && api_error(&error).is_some_and(ApiError::is_api_disabled) =>
        {
            return check_enabled("cloudresourcemanager.googleapis.com", project, Some(&error));
        }
        Err(error) => {
            return unreadable(
                Subject::Credentials,
                "your permissions",
                "resourcemanager.projects.get",
                &error,
            );
        }
    };
    let mut missing = needs.permissions.clone();
    missing.retain(|permission| {
        !items(&granted["permissions"]).any(|held| held.as_str() == Some(*permission))
    });
    if missing.is_empty() {
        return AccountCheck::passed(
            Subject::Credentials,
            format!(
                "the credentials may create the cluster's main resources in the project {project}"
            ),
        );
    }
    AccountCheck::unknown(
        Subject::Credentials,
        format!(
            "the credentials lack these permissions on the project {project}: {}",
            missing.join(", ")
        ),
        "ask an owner of the project for roles that have them; the role Editor can't grant roles or create custom ones",
    )
}

/// Checks the operator's permissions, and each API that the cluster needs. `compute_error` is what
/// reading the project from Compute Engine has failed with.
pub(super) async fn check(
    access: &Access,
    compute: &Api,
    needs: &ProjectNeeds<'_>,
    compute_error: Option<&anyhow::Error>,
) -> Vec<AccountCheck> {
    let project = &needs.location.project;
    let probes = join_all(
        needs
            .apis
            .iter()
            .map(|api| api.probe(access, compute, needs.location)),
    );
    let (permissions, errors) = tokio::join!(check_permissions(access, compute, needs), probes);
    let mut checks = vec![
        permissions,
        check_enabled("compute.googleapis.com", project, compute_error),
    ];
    checks.extend(
        needs
            .apis
            .iter()
            .zip(&errors)
            .map(|(api, error)| check_enabled(api.service(), project, error.as_ref())),
    );
    checks
}
