//! Terminates an instance, and waits until it has stopped running.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use aws_sdk_ec2::types::{Instance, InstanceStateName};
use tokio::time::Instant;
use windlass_retry::{Pace, Poller};

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{filter, tagged};
use crate::api::errors::{Fault, fault};
use crate::api::instances;
use crate::api::instances::{AUTO_SCALING_GROUP_TAG, is_in_group_or_surge, tag};
use crate::machines::listing::{is_terminating, lifecycle_state};
use crate::resources::auto_scaling_groups;
use crate::resources::auto_scaling_groups::DRAIN_HOOK;
use crate::tags;

/// Connection draining and Windlass's own lifecycle hook take five minutes each at most, by
/// default.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// EC2 can list an instance as shutting down for long after its power is off.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// Returns once the instance can never start again. Unless it `shrinks_group`, its group
/// launches another.
pub(crate) async fn terminate(
    client: &ClusterClient,
    name: &str,
    shrinks_group: bool,
) -> Result<()> {
    let mut termination = Termination {
        client,
        name,
        shrinks_group,
        is_requested: false,
        has_completed_hook: false,
    };
    let mut poller = Poller::unlimited(Pace::Cloud);
    let mut shutdown_start = None;
    loop {
        let filters = vec![
            tagged(tags::ID, client.cluster_id.as_str()),
            filter("instance-id", name),
        ];
        // An instance that somebody has detached from its group is theirs.
        let Some(instance) = instances::describe(&client.api, filters)
            .await?
            .pop()
            .filter(is_in_group_or_surge)
        else {
            return Ok(());
        };
        let wait = match instance.state().and_then(|state| state.name()) {
            Some(InstanceStateName::Terminated) => return Ok(()),
            // A control plane's successor starts as soon as the etcd disks are free, and by then
            // the caller must have stored what it is to start with.
            Some(InstanceStateName::ShuttingDown) if tag(&instance, tags::MEMBER).is_some() => {
                return Ok(());
            }
            // The deletion of a worker's Node lets its pods start elsewhere, so they must have
            // stopped here.
            Some(InstanceStateName::ShuttingDown) => {
                if shutdown_start.get_or_insert_with(Instant::now).elapsed() > SHUTDOWN_TIMEOUT {
                    return Ok(());
                }
                Wait::ShuttingDown
            }
            _ => {
                let wait = termination.advance(&instance).await?;
                ensure!(
                    poller.elapsed() < TIMEOUT,
                    "{name} is still running after {} minutes: {wait}",
                    TIMEOUT.as_secs() / 60
                );
                wait
            }
        };
        poller.wait(&wait).await;
    }
}

/// Why an instance is still running.
enum Wait {
    /// The request has failed with an error that will pass.
    Refused(anyhow::Error),
    Accepted,
    /// Auto Scaling is draining its connections, or a lifecycle hook holds it.
    InLifecycle {
        state: String,
        group: String,
        region: String,
    },
    ShuttingDown,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(error) => write!(f, "{error}"),
            Self::Accepted => {
                f.write_str("AWS has accepted the request, and has not begun to terminate it")
            }
            Self::InLifecycle {
                state,
                group,
                region,
            } => write!(
                f,
                "Auto Scaling has it in the state {state}\n\
                 hint: `aws autoscaling describe-lifecycle-hooks --region {region} --auto-scaling-group-name {group}` lists the hooks that may hold it"
            ),
            Self::ShuttingDown => f.write_str("the instance is shutting down"),
        }
    }
}

struct Termination<'a> {
    client: &'a ClusterClient,
    name: &'a str,
    shrinks_group: bool,
    /// A second request could lower the group's desired capacity twice.
    is_requested: bool,
    has_completed_hook: bool,
}

impl Termination<'_> {
    /// Makes the next call for an instance that is not shutting down yet. Returns what it is
    /// waiting for.
    async fn advance(&mut self, instance: &Instance) -> Result<Wait> {
        let name = self.name;
        let region = &self.client.location.region;
        let Some(group_name) = tag(instance, AUTO_SCALING_GROUP_TAG) else {
            return self.request(None).await;
        };
        let group = auto_scaling_groups::find(self.client, group_name).await?;
        let mut members = group.iter().flat_map(|group| group.instances());
        let Some(member) =
            members.find(|member| member.instance_id() == Some(name) && is_terminating(member))
        else {
            return self.request(Some(group_name)).await;
        };
        let state = lifecycle_state(member);
        if state == "Terminating:Retained" {
            bail!(
                "Auto Scaling has retained {name}, because a lifecycle hook of {group_name} was abandoned\n\
                 hint: once you no longer need it, run `aws autoscaling terminate-instance-in-auto-scaling-group --region {region} \
                 --instance-id {name} --no-should-decrement-desired-capacity`"
            );
        }
        // The node has been drained, or was to go without that, and the termination handler may not
        // be running. If the call fails, the hook times out by itself. Other people's hooks always
        // run their course.
        if state == "Terminating:Wait" && !self.has_completed_hook {
            let request = self
                .client
                .api
                .scaling
                .complete_lifecycle_action()
                .auto_scaling_group_name(group_name);
            let request = request
                .lifecycle_hook_name(DRAIN_HOOK)
                .instance_id(name)
                .lifecycle_action_result("CONTINUE");
            self.has_completed_hook = send!(request).is_ok();
        }
        Ok(Wait::InLifecycle {
            state: state.into(),
            group: group_name.into(),
            region: region.clone(),
        })
    }

    async fn request(&mut self, group: Option<&str>) -> Result<Wait> {
        if !self.is_requested {
            match self.send_request(group).await {
                Ok(()) => self.is_requested = true,
                // Auto Scaling refuses while it is busy with the instance, and may not know a new
                // one yet.
                Err(error)
                    if matches!(
                        fault(&error),
                        Fault::InUse | Fault::NotFound | Fault::Throttled
                    ) =>
                {
                    return Ok(Wait::Refused(error));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Wait::Accepted)
    }

    async fn send_request(&self, group: Option<&str>) -> Result<()> {
        let api = &self.client.api;
        let Some(group) = group else {
            return send!(api.ec2.terminate_instances().instance_ids(self.name)).map(drop);
        };
        if self.shrinks_group {
            send!(
                api.scaling
                    .update_auto_scaling_group()
                    .auto_scaling_group_name(group)
                    .min_size(0)
            )?;
        }
        let request = api
            .scaling
            .terminate_instance_in_auto_scaling_group()
            .instance_id(self.name);
        send!(request.should_decrement_desired_capacity(self.shrinks_group)).map(drop)
    }
}

#[cfg(test)]
mod tests;
