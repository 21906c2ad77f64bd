//! Terminates an instance, and waits until it has stopped running.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use aws_sdk_ec2::types::{Instance, InstanceStateName};

use crate::api::{Fault, fault, filter, tagged};
use crate::instances::{self, OF_GROUP, is_managed, is_terminating, lifecycle_state, tag};
use crate::resources::Scope;
use crate::resources::groups::{self, HOOK};
use crate::tags;

/// Connection draining and Windlass's own lifecycle hook take five minutes each at most, by default.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// EC2 can list an instance as shutting down for long after its power is off.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// Returns once the instance can never start again. Unless it `is_last`, its group launches another.
pub(crate) async fn terminate(scope: &Scope, name: &str, is_last: bool) -> Result<()> {
    let mut termination = Termination {
        scope,
        name,
        is_last,
        is_requested: false,
        has_completed_hook: false,
    };
    let start = Instant::now();
    let mut shutdown_start = None;
    loop {
        let filters = vec![
            tagged(tags::ID, scope.id.as_str()),
            filter("instance-id", name),
        ];
        // An instance that somebody has detached from its group is theirs.
        let Some(instance) = instances::describe(&scope.api, filters)
            .await?
            .pop()
            .filter(is_managed)
        else {
            return Ok(());
        };
        match instance.state().and_then(|state| state.name()) {
            Some(InstanceStateName::Terminated) => return Ok(()),
            // A control plane's successor starts as soon as the etcd disks are free, and by then the caller must have
            // stored what it is to start with.
            Some(InstanceStateName::ShuttingDown) if tag(&instance, tags::MEMBER).is_some() => {
                return Ok(());
            }
            // The deletion of a worker's Node lets its pods start elsewhere, so they must have stopped here.
            Some(InstanceStateName::ShuttingDown) => {
                if shutdown_start.get_or_insert_with(Instant::now).elapsed() > SHUTDOWN_TIMEOUT {
                    return Ok(());
                }
            }
            _ => {
                let obstacle = termination.advance(&instance).await?;
                ensure!(
                    start.elapsed() < TIMEOUT,
                    "{name} is still running after {} minutes: {obstacle}",
                    TIMEOUT.as_secs() / 60
                );
            }
        }
        tokio::time::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(250), Duration::from_secs(3)),
        )
        .await;
    }
}

struct Termination<'a> {
    scope: &'a Scope,
    name: &'a str,
    is_last: bool,
    /// A second request could lower the group's desired capacity twice.
    is_requested: bool,
    has_completed_hook: bool,
}

impl Termination<'_> {
    /// Makes the next call for an instance that is not shutting down yet. Returns what it is waiting for.
    async fn advance(&mut self, instance: &Instance) -> Result<String> {
        let (name, region) = (self.name, &self.scope.place.region);
        let Some(group_name) = tag(instance, OF_GROUP) else {
            return self.request(None).await;
        };
        let group = groups::find(self.scope, group_name).await?;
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
        // The node has been drained, or was to go without that, and the termination handler may not be running.
        // If the call fails, the hook times out by itself. Other people's hooks always run their course.
        if state == "Terminating:Wait" && !self.has_completed_hook {
            let request = self
                .scope
                .api
                .scaling
                .complete_lifecycle_action()
                .auto_scaling_group_name(group_name);
            let request = request
                .lifecycle_hook_name(HOOK)
                .instance_id(name)
                .lifecycle_action_result("CONTINUE");
            self.has_completed_hook = send!(request).is_ok();
        }
        Ok(format!(
            "Auto Scaling has it in the state {state}\n\
             hint: `aws autoscaling describe-lifecycle-hooks --region {region} --auto-scaling-group-name {group_name}` lists the hooks that may hold it"
        ))
    }

    async fn request(&mut self, group: Option<&str>) -> Result<String> {
        if !self.is_requested {
            match self.send_request(group).await {
                Ok(()) => self.is_requested = true,
                // Auto Scaling refuses while it is busy with the instance, and may not know a new one yet.
                Err(error)
                    if matches!(
                        fault(&error),
                        Fault::InUse | Fault::Unknown | Fault::Throttled
                    ) =>
                {
                    return Ok(error.to_string());
                }
                Err(error) => return Err(error),
            }
        }
        Ok("AWS has accepted the request, and has not begun to terminate it".into())
    }

    async fn send_request(&self, group: Option<&str>) -> Result<()> {
        let api = &self.scope.api;
        let Some(group) = group else {
            return send!(api.ec2.terminate_instances().instance_ids(self.name)).map(drop);
        };
        if self.is_last {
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
        send!(request.should_decrement_desired_capacity(self.is_last)).map(drop)
    }
}

#[cfg(test)]
mod tests;
