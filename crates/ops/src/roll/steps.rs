//! Carrying out a roll's steps. Each is safe to repeat, and to be killed in.

use std::cell::Cell;
use std::time::Duration;

use super::options::Selection;
use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use tokio::time::sleep;
use windlass_node::api::call_if_found;
use windlass_plan::roll::{Act, Mark, MemberState};
use windlass_plan::{Action, ResourceId, Step};
use windlass_spec::{Instance, Revision, Role};
use windlass_state::documents::backups::Reason;
use windlass_state::documents::requests::{self, Requests, Restart};
use windlass_state::documents::{
    self, Admission, Duty, ETCD_CLUSTERS, Publication, Standing, discovery,
};

use super::driver::Driver;
use crate::admitting::{self, Admitter};
use crate::drain::{Drain, DrainRules, Waiting, persist};
use crate::provider::{Launch, Machine, instance_id};

/// For a call that fails only while an API server comes or goes, or etcd's members meet.
pub(super) const HICCUP: Duration = Duration::from_secs(30);

/// The instance of a step, as it was seen when the step was decided.
pub(super) struct Subject {
    pub instance: Instance,
    pub admission: Admission,
    pub address: Option<std::net::Ipv4Addr>,
    pub has_api: bool,
    /// A control plane's kubelet hears of nothing while its own API server is down.
    pub is_cut_off: bool,
    /// Whether it is to be replaced for another reason than its config.
    pub is_called_for: bool,
    /// As it has reported.
    pub revision: Option<Revision>,
    /// All nodes whose machines the roll has still to terminate, which may include this one.
    pub doomed_nodes: Vec<String>,
    /// Whether a new machine takes the place of this one.
    pub is_replaced: bool,
    /// It has never run a pod, or has taken none since a roll checked its volumes.
    pub has_no_unchecked_data: bool,
}

pub(crate) fn resource_step(action: Action, resource: ResourceId, properties: Value) -> Step {
    let (destructive, after) = (action == Action::Delete, Default::default());
    Step {
        action,
        resource,
        reason: String::new(),
        destructive,
        changes: Vec::new(),
        properties,
        after,
    }
}

impl Driver<'_> {
    /// Returns what there is to say about it.
    pub(super) async fn carry_out(
        &self,
        act: Act,
        subject: Option<Subject>,
        waiting: Waiting<'_>,
    ) -> Result<String> {
        self.lease.check().await?;
        let Some(subject) = subject else {
            return self
                .republish(|publication| publication.groups.append(&mut publication.held))
                .await
                .map(|()| String::new());
        };
        let (name, member) = (
            &subject.instance.name,
            subject.instance.etcd_member.as_deref().unwrap_or_default(),
        );
        let drain = Drain {
            state: &self.state,
            client: &self.client,
            node: name,
        };
        if matches!(act, Act::Drain | Act::Withdraw) {
            self.require_reach(name, waiting).await?;
        }
        self.guard_volumes(act, &subject, waiting).await?;
        match act {
            Act::Snapshot => {
                return self
                    .session
                    .backup_on(&self.commander, &subject.instance, Reason::BeforeRoll)
                    .await;
            }
            Act::Drain => self.drain(&drain, &subject, waiting).await?,
            Act::Withdraw => {
                if subject.has_api && !matches!(self.scope.selection, Selection::Restart(_)) {
                    self.session
                        .rescue_audit_log(self.lock, &subject.instance)
                        .await?;
                }
                self.commander.withdraw(name, member).await?
            }
            Act::Expel => self.expel(&subject, member, waiting).await?,
            Act::Terminate => self.terminate(&subject, &drain).await?,
            Act::Retire => {
                // An SSH host's copy of its audit log is deleted when the host is cleaned.
                if subject.instance.role == Role::ControlPlane {
                    self.session.store_audit_logs().await?;
                }
                self.end(&subject, Mark::Leaving).await?
            }
            Act::Forget => self.forget(&subject.instance, waiting).await?,
            Act::Launch => match self.provider.groups() {
                Some(groups) => return self.succeed(groups, &subject, waiting).await,
                None => self.launch(&subject, Action::Create).await?,
            },
            Act::Start => self.launch(&subject, Action::Update).await?,
            Act::Restart => self.restart(&subject, waiting).await?,
            Act::Swap => self.swap(&subject, waiting).await?,
            Act::Confirm => self.confirm(&subject).await?,
            Act::Restore => {
                if self
                    .commander
                    .withdrawn
                    .borrow_mut()
                    .take_if(|withdrawn| withdrawn == member)
                    .is_some()
                {
                    self.commander.ask(None).await?;
                }
                drain.undo_cordon(HICCUP, waiting).await?;
            }
            Act::Release => {}
        }
        Ok(String::new())
    }

    async fn drain(
        &self,
        drain: &Drain<'_>,
        subject: &Subject,
        waiting: Waiting<'_>,
    ) -> Result<()> {
        let rules = DrainRules {
            timeout: self.options.drain_timeout,
            is_cut_off: subject.is_cut_off,
            // A pod that was kept would then end with its machine, which is worse than its eviction.
            checks_admission: !self.options.ignores_drain_errors,
            replaces_daemons: subject.is_replaced,
        };
        match drain.run(rules, &self.evicting, waiting).await {
            Err(error) if self.options.ignores_drain_errors => {
                self.session.ui.warn(&format!(
                    "warning: {} ends with pods on it: {error:#}",
                    drain.node
                ));
            }
            drained => drained.context("the machine was kept")?,
        }
        sleep(self.options.post_drain_delay).await;
        Ok(())
    }

    async fn restart(&self, subject: &Subject, waiting: Waiting<'_>) -> Result<()> {
        let (Selection::Restart(restarting), name) =
            (&self.scope.selection, &subject.instance.name)
        else {
            return Ok(());
        };
        let ask = async |request: Option<&Restart>| {
            let changed = |stored: Option<Requests>| {
                let mut requests = stored.unwrap_or_default();
                requests.restarts.remove(name);
                requests
                    .restarts
                    .extend(request.map(|request| (name.clone(), request.clone())));
                Some(requests)
            };
            self.state
                .discovery()
                .update(&requests::key(), changed)
                .await
        };
        admitting::change(&self.state, name, |admission| {
            admission.mark = admission.mark.or(Some(Mark::OnTrial))
        })
        .await?;
        self.lease.confirm().await?;
        // The agent that starts over brings its API server back by itself.
        self.commander.withdrawn.take();
        ask(Some(&restarting.request)).await?;
        let heard = async || {
            let machines = self.provider.machines(self.lock).await?;
            let machine = machines
                .iter()
                .find(|own| own.instance.name == *name && own.address.is_some());
            let has_begun = |machine: &Machine| {
                machine
                    .report
                    .as_ref()
                    .is_some_and(|own| own.restarted.as_ref() == Some(&restarting.request.id))
            };
            machine
                .and_then(|own| own.out_of_reach.as_ref())
                .map_or(Ok(()), |cause| Err(anyhow!("{cause}")))?;
            ensure!(
                machine.is_none_or(has_begun),
                "its agent has not taken up the request"
            );
            Ok(())
        };
        let outcome = persist(waiting, 4 * HICCUP, heard).await;
        outcome.and(ask(None).await.map_err(Into::into))
    }

    /// The intent comes first and the lease is confirmed last, so a command that has lost it does no harm.
    async fn commit(&self, subject: &Subject, mark: Mark) -> Result<()> {
        let name = &subject.instance.name;
        self.lease.intend(&instance_id(name).to_string()).await?;
        let marked = |stored: Option<Admission>| {
            Some(Admission {
                mark: Some(mark),
                ..stored.unwrap_or(subject.admission.clone())
            })
        };
        self.state
            .update(&documents::admission(name), marked)
            .await?;
        Ok(self.lease.confirm().await?)
    }

    async fn expel(&self, subject: &Subject, member: &str, waiting: Waiting<'_>) -> Result<()> {
        self.commit(subject, Mark::Leaving).await?;
        let attempts = Cell::new(0);
        let expel = async || {
            let (machines, answers) = self.commander.ask(None).await?;
            let is_healthy = |name: &String| {
                let main = answers
                    .get(name)
                    .and_then(|answer| answer.members.get(ETCD_CLUSTERS[0]));
                *name != subject.instance.name
                    && main.is_some_and(|own| own.state == MemberState::Healthy)
            };
            // etcd judges a removal by the connections of the member that is asked. One member can go on refusing while
            // another accepts, so each attempt asks the next.
            let healthy = machines
                .iter()
                .map(|machine| &machine.instance)
                .filter(|peer| is_healthy(&peer.name));
            let healthy: Vec<&Instance> = healthy.collect();
            let peer = healthy
                .iter()
                .cycle()
                .nth(attempts.replace(attempts.get() + 1));
            let Instance {
                name, etcd_member, ..
            } = peer.context("no other member is healthy")?;
            let duty = Duty::Expel {
                member: member.into(),
            };
            self.commander
                .assign(name, etcd_member.as_deref().unwrap_or_default(), duty)
                .await
        };
        persist(waiting, HICCUP, expel).await.map(drop)
    }

    async fn end(&self, subject: &Subject, mark: Mark) -> Result<()> {
        let id = instance_id(&subject.instance.name);
        self.commit(subject, mark).await?;
        let step = resource_step(
            Action::Delete,
            id.clone(),
            json!({ "seenAt": subject.address, "isLast": mark == Mark::Leaving }),
        );
        self.provider.execute(&step, self.lock, None).await?;
        self.commander
            .withdrawn
            .borrow_mut()
            .take_if(|own| Some(&*own) == subject.instance.etcd_member.as_ref());
        Ok(self.lease.settle(&id.to_string()).await?)
    }

    async fn terminate(&self, subject: &Subject, drain: &Drain<'_>) -> Result<()> {
        self.end(subject, Mark::Ending).await?;
        let (
            Instance {
                name,
                group,
                etcd_member,
                ..
            },
            publication,
        ) = (&subject.instance, self.session.publication().await?);
        // Only now, so that the old machine can never start with the new config.
        if let Some(member) = etcd_member
            && let Some(pin) = self.configs.next_pin(&publication, member, group).await?
        {
            self.republish(|publication| drop(publication.pins.insert(member.clone(), pin)))
                .await?;
        }
        // A Node that stays, as the only control plane's must, passes to the new machine.
        if subject.has_api
            && (etcd_member.is_none() || publication.pins.len() > 1)
            && self.delete_node(name).await.is_ok()
        {
            drain.mark(false).await?;
        }
        Ok(())
    }

    async fn delete_node(&self, name: &str) -> Result<()> {
        call_if_found(kube::Api::<Node>::all(self.client.clone()).delete(name, &Default::default()))
            .await
            .map(drop)
    }

    /// The admission goes last: while it is there, the next command knows that this removal is not finished.
    async fn forget(&self, instance: &Instance, waiting: Waiting<'_>) -> Result<()> {
        // The agent of a host that was given up may still run, and would have its Node made again.
        admitting::change(&self.state, &instance.name, |admission| {
            admission.standing = Standing::Closed
        })
        .await?;
        let deleted = persist(waiting, self.options.drain_timeout, async || {
            self.delete_node(&instance.name).await
        });
        deleted.await.context("can't delete its Node")?;
        if let Some(member) = &instance.etcd_member {
            self.lease.confirm().await?;
            self.provider
                .execute(
                    &resource_step(Action::Delete, self.provider.disk(member), json!({})),
                    self.lock,
                    None,
                )
                .await?;
            let unlist = |listed: Option<std::collections::BTreeMap<String, _>>| {
                listed.map(|listed| {
                    listed
                        .into_iter()
                        .filter(|(other, _)| other != member)
                        .collect()
                })
            };
            self.state
                .discovery()
                .update(&discovery::control_planes(), unlist)
                .await?;
            self.republish(|publication| drop(publication.pins.remove(member)))
                .await?;
        }
        Ok(self
            .state
            .remove(&documents::admission(&instance.name))
            .await?)
    }

    pub(super) async fn republish(&self, change: impl FnOnce(&mut Publication)) -> Result<()> {
        let mut publication = self.session.publication().await?;
        change(&mut publication);
        self.configs.release_addons(&mut publication).await?;
        self.session
            .publish(&publication, &self.configs, self.lease)
            .await?;
        self.session
            .keep_handed_over(&self.provider.site(self.lock), self.lock)
            .await
    }

    async fn launch(&self, subject: &Subject, action: Action) -> Result<()> {
        let (instance, mut launch) = (&subject.instance, Launch::new(&self.agent));
        if action == Action::Create {
            let by = Admitter::Roll {
                is_spare: subject.admission.is_spare,
            };
            let publication = self.session.publication().await?;
            launch.assignment = self
                .session
                .first_assignment(
                    self.provider,
                    self.lock,
                    instance,
                    &publication,
                    &self.configs,
                )
                .await?;
            launch.token = admitting::admit(&self.state, instance, by).await?;
        } else {
            admitting::change(&self.state, &instance.name, admitting::extend_invitation).await?;
        }
        if let Some(member) = &instance.etcd_member {
            self.provider
                .execute(
                    &resource_step(Action::Create, self.provider.disk(member), json!({})),
                    self.lock,
                    Some(&launch),
                )
                .await?;
        }
        let id = instance_id(&instance.name);
        self.provider
            .execute(
                &resource_step(action, id.clone(), json!(instance)),
                self.lock,
                Some(&launch),
            )
            .await?;
        if self.lease.inherited().contains(&id.to_string()) {
            self.lease.settle(&id.to_string()).await?;
        }
        Ok(())
    }

    async fn confirm(&self, subject: &Subject) -> Result<()> {
        let Instance { name, role, .. } = &subject.instance;
        sleep(if *role == Role::Node {
            self.options.node_interval
        } else {
            self.options.control_plane_interval
        })
        .await;
        if let Some(revision) = subject
            .revision
            .as_ref()
            .filter(|_| self.provider.hosts().is_some())
        {
            self.follow_with_pin(&subject.instance, revision).await?;
        }
        admitting::change(&self.state, name, |admission| admission.mark = None).await
    }
}
