//! Checks of a Google Cloud project that change nothing in it. Clusters on GCE and on GKE share most of them.

mod apis;
mod bucket;
mod cluster;
mod machines;
mod quotas;
#[cfg(test)]
mod tests;

pub use apis::GoogleApi;
pub(crate) use bucket::require_uniform_access;
pub(crate) use cluster::check_cluster;
use reqwest::StatusCode;
use windlass_ops::{AccountCheck, Subject};
use windlass_spec::{ClusterId, ClusterName, Place, Share};
use windlass_state::Access;

use crate::api::{Api, LOGIN_HINT};
use crate::api_error::ApiError;

/// What a cluster needs of its project.
pub struct ProjectNeeds<'a> {
    pub name: &'a ClusterName,
    /// The instances and disks that are labelled with it are already part of the quotas' usage.
    pub id: &'a ClusterId,
    pub place: &'a Place,
    /// Besides Compute Engine and Resource Manager.
    pub apis: Vec<GoogleApi>,
    /// Those that the operator needs on the project.
    pub permissions: Vec<&'a str>,
    pub machines: Vec<MachineNeeds<'a>>,
    /// The type and the size in GiB of each disk that is not a boot disk.
    pub disks: Vec<(&'a str, u64)>,
}

/// The machines of one instance group.
pub struct MachineNeeds<'a> {
    pub group: &'a str,
    pub machine_type: &'a str,
    pub shares: Vec<Share>,
    pub disk_type: &'a str,
    /// In GiB.
    pub disk_size: u32,
    pub is_spot: bool,
    pub has_external_address: bool,
}

fn api_error(error: &anyhow::Error) -> Option<&ApiError> {
    error.downcast_ref()
}

fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
    api_error(error).is_some_and(|error| error.status == status)
}

fn first_line(error: &anyhow::Error) -> String {
    format!("{error:#}")
        .lines()
        .next()
        .unwrap_or_default()
        .to_owned()
}

/// The warning for something that could not be read. `permission` is the one that reading it takes.
fn unreadable(
    subject: Subject,
    what: &str,
    permission: &str,
    error: &anyhow::Error,
) -> AccountCheck {
    let fix = match api_error(error).and_then(ApiError::hint) {
        Some(hint) => hint,
        None if has_status(error, StatusCode::FORBIDDEN) => {
            format!("ask for the permission {permission}")
        }
        None => "check the connection to Google's APIs, and try again".into(),
    };
    AccountCheck::unknown(
        subject,
        format!("{what} could not be checked: {}", first_line(error)),
        fix,
    )
}

/// Checks the credentials, the enabled APIs, the zones, the machine types and the quotas.
pub async fn check_project(access: &Access, needs: &ProjectNeeds<'_>) -> Vec<AccountCheck> {
    inspect_project(access, needs).await.0
}

/// Also returns the client for Compute Engine, unless that API can't be used.
async fn inspect_project(
    access: &Access,
    needs: &ProjectNeeds<'_>,
) -> (Vec<AccountCheck>, Option<Api>) {
    let place = needs.place;
    let refused = |error: &anyhow::Error| {
        vec![AccountCheck::failed(
            Subject::Credentials,
            first_line(error),
            LOGIN_HINT,
        )]
    };
    let compute = match Api::compute(access, place.endpoint.as_deref(), &place.project) {
        Ok(compute) => compute,
        Err(error) => return (refused(&error), None),
    };
    if let Err(error) = compute.token().await {
        return (refused(&error), None);
    }
    let project = compute.get("").await;
    match &project {
        Err(error) if has_status(error, StatusCode::UNAUTHORIZED) => return (refused(error), None),
        Ok(None) => {
            let finding = format!("the project {} does not exist", place.project);
            let fix = "set spec.project to one of the IDs that `gcloud projects list` shows";
            return (
                vec![AccountCheck::failed(Subject::Credentials, finding, fix)],
                None,
            );
        }
        _ => {}
    }

    let mut checks = apis::check(access, &compute, needs, project.as_ref().err()).await;
    // Every further call would fail in the same way, unless only the permission to read the project is missing.
    if project
        .as_ref()
        .is_err_and(|error| api_error(error).is_none_or(ApiError::is_api_disabled))
    {
        return (checks, None);
    }
    let region = compute.get(&format!("regions/{}", place.region)).await;
    checks.extend(machines::check_zones(needs, &region));
    if let Ok(Some(region)) = &region {
        let (of_types, machine_types) = machines::check_types(&compute, needs, region).await;
        checks.extend(of_types);
        let project = project.ok().flatten().unwrap_or_default();
        checks.extend(quotas::check(&compute, needs, &machine_types, region, &project).await);
    }
    (checks, Some(compute))
}
