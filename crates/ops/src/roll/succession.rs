//! Where a cloud replaces the machine that a roll has ended, under another name.

use std::time::Duration;

use anyhow::{Result, bail};
use windlass_plan::roll::Mark;
use windlass_spec::Lock;
use windlass_state::Lease;
use windlass_state::documents::{self, Admission, Standing};

use super::driver::Driver;
use super::steps::Subject;
use crate::drain::{Waiting, persist};
use crate::provider::{Groups, Machine, instance_id};
use crate::session::Session;

const POLL: Duration = Duration::from_secs(1);

pub(super) async fn until_full(
    groups: &dyn Groups,
    lock: &Lock,
    group: &str,
    limit: Duration,
    waiting: Waiting<'_>,
) -> Result<()> {
    let check = async || {
        let Some(vacancy) = groups.vacancy(lock, group).await? else {
            return Ok(());
        };
        tokio::time::sleep(POLL).await;
        bail!(vacancy)
    };
    persist(waiting, limit, check).await
}

impl Session {
    /// A roll that was killed may have left a group short, which no scene would show.
    pub(super) async fn await_successors(
        &self,
        lock: &Lock,
        limit: Duration,
        lease: &Lease,
    ) -> Result<()> {
        let (provider, state) = (self.provider(lock.cloud)?, self.machines_state(lock)?);
        let Some(groups) = provider.groups() else {
            return Ok(());
        };
        let (admissions, machines) = (
            documents::admissions(&state).await?,
            provider.machines(lock).await?,
        );
        for (name, own) in admissions
            .iter()
            .filter(|(_, own)| own.mark.is_some_and(|mark| mark != Mark::Leaving))
        {
            if !machines
                .iter()
                .any(|machine| machine.instance.name == *name)
            {
                until_full(groups, lock, &own.group, limit, &|wait| self.ui.doing(wait)).await?;
                state.remove(&documents::admission(name)).await?;
                lease.settle(&instance_id(name).to_string()).await?;
            }
        }
        Ok(())
    }
}

impl Driver<'_> {
    /// Puts the new machine on trial in its predecessor's place, and returns its name. An autoscaler may want none.
    pub(super) async fn succeed(
        &self,
        groups: &dyn Groups,
        subject: &Subject,
        waiting: Waiting<'_>,
    ) -> Result<String> {
        let Subject {
            instance,
            admission,
            ..
        } = subject;
        let successor = if admission.is_spare {
            Some(groups.launch_spare(self.lock, &instance.group).await?)
        } else {
            until_full(
                groups,
                self.lock,
                &instance.group,
                self.options.validation_timeout,
                waiting,
            )
            .await?;
            let is_new = |own: &Machine| {
                own.instance.group == instance.group
                    && own
                        .in_group
                        .as_ref()
                        .is_some_and(|own| !own.is_spare && !own.is_terminating)
                    && self.known.borrow_mut().insert(own.instance.name.clone())
            };
            self.provider
                .machines(self.lock)
                .await?
                .into_iter()
                .find(is_new)
                .map(|own| own.instance.name)
        };
        if let Some(name) = &successor {
            let on_trial = |stored: Option<Admission>| {
                let stored = stored.unwrap_or(Admission::new(
                    &instance.group,
                    instance.role,
                    Standing::Closed,
                ));
                let (member, is_spare) = (instance.etcd_member.clone(), admission.is_spare);
                Some(Admission {
                    mark: Some(Mark::OnTrial),
                    member,
                    is_spare,
                    ..stored
                })
            };
            self.state
                .update(&documents::admission(name), on_trial)
                .await?;
        }
        self.state
            .remove(&documents::admission(&instance.name))
            .await?;
        self.arrived
            .borrow_mut()
            .extend(successor.clone().map(|name| (instance.name.clone(), name)));
        Ok(successor.unwrap_or_default())
    }
}
