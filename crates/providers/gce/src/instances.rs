//! The machines that the managed groups have made.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde_json::{Value, json};
use windlass_ops::{InGroup, Machine};
use windlass_spec::{ClusterId, Instance, Role};

use crate::api::{Api, items, last, word};
use crate::api_error::ApiError;
use crate::names;

/// Without the metadata, which holds the start-up script.
const FIELDS: &str =
    "id,name,zone,status,labels,labelFingerprint,machineType,networkInterfaces/networkIP";
const POLL: Duration = Duration::from_millis(500);
const LIMIT: Duration = Duration::from_secs(600);
const LABEL_RETRIES: u32 = 3;

/// A cluster's part of its project.
pub(crate) struct Scope {
    pub api: Api,
    pub id: ClusterId,
    pub region: String,
}

pub(crate) fn path_of(kind: &str, resource: &Value) -> String {
    format!(
        "zones/{}/{kind}/{}",
        last(&resource["zone"]),
        word(&resource["name"])
    )
}

pub(crate) fn group_of(manager: &Value) -> &str {
    names::group_of_base(word(&manager["baseInstanceName"]))
}

pub(crate) fn manages(manager: &Value, instance: &Value) -> bool {
    let base = word(&instance["name"])
        .rsplit_once('-')
        .map(|(base, _)| base);
    base == manager["baseInstanceName"].as_str()
        && last(&manager["zone"]) == last(&instance["zone"])
}

pub(crate) fn made_with(machine_type: &Value, labels: &Value) -> Value {
    json!({ "spec.machineType": last(machine_type), "the image, or another setting of the template": labels[names::MACHINE] })
}

/// Without its report. `template` is that of its group.
pub(crate) fn machine(own: &Value, template: Value) -> Option<Machine> {
    let (name, labels) = (word(&own["name"]), &own["labels"]);
    let etcd_member = labels[names::MEMBER].as_str().map(str::to_owned);
    let role = if etcd_member.is_some() {
        Role::ControlPlane
    } else {
        Role::Node
    };
    let in_group = InGroup {
        revision: word(&labels[names::REVISION]).parse().ok(),
        is_spare: names::is_spare(name),
        is_terminating: false,
        made_with: made_with(&own["machineType"], labels),
        template,
    };
    Some(Machine {
        address: Some(
            word(&own["networkInterfaces"][0]["networkIP"])
                .parse()
                .ok()?,
        ),
        in_group: Some(in_group),
        ..Machine::stopped(Instance {
            name: name.into(),
            group: labels[names::GROUP].as_str()?.into(),
            role,
            etcd_member,
        })
    })
}

impl Scope {
    /// Those that have not begun to end.
    pub async fn instances(&self, name: Option<&str>) -> Result<Vec<Value>> {
        let only = name.map_or(String::new(), |name| format!(" (name = {name:?})"));
        let mut all = self
            .api
            .in_region(
                &self.region,
                "instances",
                &format!("(labels.{} = \"{}\"){only}", names::ID, self.id),
                FIELDS,
            )
            .await?;
        all.retain(|own| {
            ["PROVISIONING", "STAGING", "RUNNING", "REPAIRING"].contains(&word(&own["status"]))
        });
        Ok(all)
    }

    pub async fn managers(&self) -> Result<Vec<Value>> {
        let filter = format!("(description = {:?})", names::mark(&self.id));
        self.api
            .in_region(
                &self.region,
                "instanceGroupManagers",
                &filter,
                "name,zone,baseInstanceName,instanceTemplate,targetSize",
            )
            .await
    }

    /// The addresses of the API's load balancer. There are two while it changes between public and internal.
    pub async fn addresses(&self) -> Result<Vec<Value>> {
        let filter = format!("(description = {:?})", names::mark(&self.id));
        self.api
            .in_region(
                &self.region,
                "addresses",
                &filter,
                "address,creationTimestamp",
            )
            .await
    }

    /// Those that it has, or is making, and is not deleting.
    pub async fn members(&self, manager: &Value) -> Result<Vec<Value>> {
        let take = |page: &Value| {
            items(&page["managedInstances"])
                .filter(|own| !["DELETING", "ABANDONING"].contains(&word(&own["currentAction"])))
                .cloned()
                .collect()
        };
        self.api
            .pages(
                Method::POST,
                &format!(
                    "{}/listManagedInstances",
                    path_of("instanceGroupManagers", manager)
                ),
                &[],
                take,
            )
            .await
    }

    pub async fn has_member(&self, manager: &Value, name: &str) -> Result<bool> {
        Ok(self
            .members(manager)
            .await?
            .iter()
            .any(|own| own["name"] == name || last(&own["instance"]) == name))
    }

    /// A listing lags behind changes, and others set labels too, so the fingerprint in `resource` may be out of date.
    pub async fn set_label(
        &self,
        kind: &str,
        resource: &Value,
        key: &str,
        value: &str,
    ) -> Result<()> {
        let path = path_of(kind, resource);
        let mut current = resource.clone();
        let mut retries = 0;
        while current["labels"][key] != value {
            let mut body = json!({ "labels": current["labels"], "labelFingerprint": current["labelFingerprint"] });
            body["labels"][key] = json!(value);
            match self
                .api
                .change(Method::POST, &format!("{path}/setLabels"), Some(&body))
                .await
            {
                Ok(existed) => {
                    ensure!(existed, "{path} has gone");
                    break;
                }
                Err(error)
                    if retries < LABEL_RETRIES
                        && error
                            .downcast_ref::<ApiError>()
                            .is_some_and(ApiError::is_fingerprint_stale) => {}
                Err(error) => return Err(error),
            }
            retries += 1;
            current = self
                .api
                .get(&path)
                .await?
                .with_context(|| format!("{path} has gone"))?;
        }
        Ok(())
    }

    /// Why the group has failed to make a machine, such as an exhausted quota or zone, after a colon. Empty if it has not.
    async fn launch_failure(&self, manager: &Value) -> Result<String> {
        let members = self.members(manager).await?;
        let cause = members
            .iter()
            .find_map(|member| member["lastAttempt"]["errors"]["errors"][0]["message"].as_str());
        Ok(cause.map_or(String::new(), |cause| format!(": {cause}")))
    }

    pub async fn vacancy(&self, group: &str) -> Result<Option<String>> {
        let (instances, managers) = tokio::try_join!(self.instances(None), self.managers())?;
        for manager in managers.iter().filter(|own| group_of(own) == group) {
            let count = instances
                .iter()
                .filter(|own| {
                    manages(manager, own) && own["networkInterfaces"][0]["networkIP"].is_string()
                })
                .count() as u64;
            let wanted = manager["targetSize"].as_u64().unwrap_or(0);
            if count < wanted {
                let cause = self.launch_failure(manager).await?;
                return Ok(Some(format!(
                    "GCE has made {count} of the {wanted} machines of {group} in {}{cause}",
                    last(&manager["zone"])
                )));
            }
        }
        Ok(None)
    }

    /// The group grows by one.
    async fn add(&self, manager: &Value, name: &str) -> Result<()> {
        if !self.has_member(manager, name).await? {
            let (path, body) = (
                format!(
                    "{}/createInstances",
                    path_of("instanceGroupManagers", manager)
                ),
                json!({ "instances": [{ "name": name }] }),
            );
            ensure!(
                self.api.change(Method::POST, &path, Some(&body)).await?,
                "{} has gone",
                manager["name"]
            );
        }
        Ok(())
    }

    async fn await_listing(&self, name: &str, is_listed: bool) -> Result<()> {
        let start = Instant::now();
        while self
            .instances(Some(name))
            .await?
            .iter()
            .any(|own| machine(own, Value::Null).is_some())
            != is_listed
        {
            ensure!(
                start.elapsed() < LIMIT,
                "{name} does not {}",
                if is_listed { "start" } else { "end" }
            );
            tokio::time::sleep(POLL.max(start.elapsed() / 20)).await;
        }
        Ok(())
    }

    pub async fn launch_spare(&self, group: &str) -> Result<String> {
        let managers = self.managers().await?;
        let manager = managers
            .iter()
            .filter(|own| group_of(own) == group)
            .max_by_key(|own| own["targetSize"].as_u64());
        let manager = manager.with_context(|| format!("group {group} does not exist"))?;
        let name = names::machine(
            word(&manager["baseInstanceName"]),
            true,
            &windlass_tofu::uuid(&windlass_pki::random::<8>()),
        );
        self.add(manager, &name).await?;
        // Until it is listed, a roll would take it for one that has ended.
        if let Err(error) = self.await_listing(&name, true).await {
            bail!(
                "{error:#}{}",
                self.launch_failure(manager).await.unwrap_or_default()
            );
        }
        Ok(name)
    }

    /// A group would make it anew under its name, which the cluster knows with other keys. So the group first gets a successor,
    /// whose name follows from this one: a command that is killed in between leaves the size as it was once it is run again.
    pub async fn end(&self, name: &str, is_last: bool) -> Result<()> {
        let (instances, managers) = tokio::try_join!(self.instances(Some(name)), self.managers())?;
        let Some(own) = instances.first() else {
            return Ok(());
        };
        let manager = managers
            .iter()
            .find(|manager| manages(manager, own))
            .context("no group of the cluster has it")?;
        if !is_last && !names::is_spare(name) && self.has_member(manager, name).await? {
            self.add(
                manager,
                &names::machine(word(&manager["baseInstanceName"]), false, word(&own["id"])),
            )
            .await?;
        }
        let body = json!({ "instances": [path_of("instances", own)], "skipInstancesOnValidationError": true });
        self.api
            .change(
                Method::POST,
                &format!(
                    "{}/deleteInstances",
                    path_of("instanceGroupManagers", manager)
                ),
                Some(&body),
            )
            .await?;
        self.await_listing(name, false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake_google::{FakeGoogle, error_reply};

    #[tokio::test]
    async fn a_label_is_set_on_top_of_those_that_somebody_has_changed_meanwhile() {
        let google = FakeGoogle::start(|_, earlier_calls| match earlier_calls {
            0 => error_reply(412, "conditionNotMet"),
            1 => (
                200,
                json!({ "labels": { "team": "a" }, "labelFingerprint": "new" }),
            ),
            _ => (200, json!({ "status": "DONE" })),
        });
        let scope = Scope {
            api: google.compute(),
            id: ClusterId::from_random([1; 8]),
            region: "us-east1".into(),
        };
        let listed =
            json!({ "name": "a", "zone": "us-east1-b", "labels": {}, "labelFingerprint": "old" });
        scope
            .set_label("instances", &listed, "key", "value")
            .await
            .unwrap();
        let requests = google.requests();
        assert!(
            requests[2]
                .ends_with(r#"{"labels":{"team":"a","key":"value"},"labelFingerprint":"new"}"#),
            "{requests:?}"
        );
    }
}
