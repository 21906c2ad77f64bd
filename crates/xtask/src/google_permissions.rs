//! `check-google-permissions`: whether Google has every permission and predefined role that
//! Windlass names.
//!
//! A test checks every OpenTofu module that Windlass renders against the GCE mock's list of
//! permissions. This task checks that list against Google's.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use windlass_testkit::gce::permissions;

fn read(path: &Path) -> Result<Value> {
    let bytes = std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
    serde_json::from_slice(&bytes).with_context(|| format!("{} is not JSON", path.display()))
}

/// Returns a message for each of `names` that does not exist, or can't be in a custom role.
/// `published` has the roles of each permission. `testable` has each permission's level of support
/// in custom roles.
fn problems(
    names: &BTreeSet<String>,
    published: &Value,
    testable: Option<&Value>,
) -> Result<Vec<String>> {
    let published = published
        .as_object()
        .context("the published list must map each permission to its roles")?;
    let roles: BTreeSet<&str> = published
        .values()
        .filter_map(Value::as_array)
        .flatten()
        .filter_map(|role| role["id"].as_str())
        .collect();
    let testable = testable
        .map(|list| {
            list.as_array()
                .context("the testable permissions must be a list")
        })
        .transpose()?;
    let mut problems = Vec::new();
    for name in names {
        if name.starts_with("roles/") {
            if !roles.contains(name.as_str()) {
                problems.push(format!("the role {name} does not exist"));
            }
        } else if !published.contains_key(name) {
            problems.push(format!("the permission {name} does not exist"));
        } else if let Some(testable) = testable {
            // Google leaves the level out where it is SUPPORTED.
            let entry = testable.iter().find(|entry| entry["name"] == *name);
            if entry.is_none_or(|entry| entry["customRolesSupportLevel"] == "NOT_SUPPORTED") {
                problems.push(format!(
                    "the permission {name} can't be in a project's custom role"
                ));
            }
        }
    }
    Ok(problems)
}

pub fn run(published: &Path, testable: Option<&Path>) -> Result<()> {
    let mut names = permissions::of_addons();
    names.extend(permissions::known().into_iter().map(str::to_owned));
    let testable = testable.map(read).transpose()?;
    let problems = problems(&names, &read(published)?, testable.as_ref())?;
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    println!("All {} permissions and roles exist.", names.len());
    if testable.is_none() {
        println!("NOT CHECKED: support in custom roles, which needs --testable.");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_name_that_google_lacks_or_keeps_out_of_custom_roles_is_reported() {
        let published = json!({ "a.b.get": [{ "id": "roles/a.viewer" }], "a.b.list": [] });
        let testable = json!([{ "name": "a.b.get" }, { "name": "a.b.list", "customRolesSupportLevel": "NOT_SUPPORTED" }]);
        let names: BTreeSet<String> = [
            "a.b.get",
            "a.b.list",
            "a.c.get",
            "roles/a.admin",
            "roles/a.viewer",
        ]
        .map(String::from)
        .into();
        assert_eq!(
            problems(&names, &published, Some(&testable)).unwrap(),
            [
                "the permission a.b.list can't be in a project's custom role",
                "the permission a.c.get does not exist",
                "the role roles/a.admin does not exist",
            ]
        );
    }
}
