//! Runs the checks of a project, and stops at the first failure that would fail all the others.

use reqwest::StatusCode;
use windlass_provider::{AccountCheck, Subject};
use windlass_state::{Access, GOOGLE_LOGIN_HINT};

use super::{apis, machines, quotas};
use crate::account::failures::{api_error, has_status, summary};
use crate::account::needs::ProjectNeeds;
use crate::api::client::Api;
use crate::api::error::ApiError;

/// Checks the credentials, the enabled APIs, the zones, the machine types and the quotas.
pub async fn check_project(access: &Access, needs: &ProjectNeeds<'_>) -> Vec<AccountCheck> {
    inspect_project(access, needs).await.0
}

/// Runs the checks of [`check_project`], and also returns the client for Compute Engine, unless
/// that API can't be used.
pub(super) async fn inspect_project(
    access: &Access,
    needs: &ProjectNeeds<'_>,
) -> (Vec<AccountCheck>, Option<Api>) {
    let location = needs.location;
    let refused = |error: &anyhow::Error| {
        vec![AccountCheck::failed(
            Subject::Credentials,
            summary(error),
            GOOGLE_LOGIN_HINT,
        )]
    };
    let compute = match Api::compute(access, location.endpoint.as_deref(), &location.project) {
        Ok(compute) => compute,
        Err(error) => return (refused(&error), None),
    };
    if let Err(error) = compute.token().await {
        return (refused(&error), None);
    }
    // The empty path is the project itself.
    let project = compute.get("").await;
    match &project {
        Err(error) if has_status(error, StatusCode::UNAUTHORIZED) => return (refused(error), None),
        Ok(None) => {
            let finding = format!("the project {} does not exist", location.project);
            let fix = "set spec.project to one of the IDs that `gcloud projects list` shows";
            return (
                vec![AccountCheck::failed(Subject::Credentials, finding, fix)],
                None,
            );
        }
        _ => {}
    }

    let mut checks = apis::check(access, &compute, needs, project.as_ref().err()).await;
    // Every further call would fail in the same way, unless only the permission to read the project
    // is missing.
    if project
        .as_ref()
        .is_err_and(|error| api_error(error).is_none_or(ApiError::is_api_disabled))
    {
        return (checks, None);
    }
    let region = compute.get(&format!("regions/{}", location.region)).await;
    checks.extend(machines::check_zones(needs, &region));
    if let Ok(Some(region)) = &region {
        let (of_types, machine_types) = machines::check_types(&compute, needs, region).await;
        checks.extend(of_types);
        let project = project.ok().flatten().unwrap_or_default();
        checks.extend(quotas::check(&compute, needs, &machine_types, region, &project).await);
    }
    (checks, Some(compute))
}
