//! Which config each node gets. Control planes are pinned, and workers get the newest that the lowest pin allows.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use windlass_plan::skew;
use windlass_spec::{Cluster, NodeConfig, Revision, Role};
use windlass_state::Lease;
use windlass_state::documents::{self, Publication};

use crate::session::Session;
use crate::staleness::Configs;

impl Configs {
    pub async fn of_pins(&self, publication: &Publication) -> Result<Vec<Rc<NodeConfig>>> {
        try_join_all(publication.pins.values().map(|pin| self.get(pin))).await
    }

    /// `targets` has each group's config. A pin stays where it is, also while its member is still `leaving`.
    pub async fn next_publication(
        &self,
        cluster: &Cluster,
        targets: &BTreeMap<String, Revision>,
        addons: Revision,
        published: Option<&Publication>,
        leaving: &[&String],
    ) -> Result<Publication> {
        let pin_of = |member: &String| published.and_then(|published| published.pins.get(member));
        let mut next = Publication {
            groups: targets.clone(),
            pins: BTreeMap::new(),
            addons,
            held: BTreeMap::new(),
            held_addons: None,
            upkeep: cluster.upkeep,
            proposal: None,
            agents: BTreeMap::new(),
        };
        next.pins.extend(
            leaving
                .iter()
                .filter_map(|member| Some(((*member).clone(), pin_of(member)?.clone()))),
        );
        for instance in cluster.instances() {
            let pin = |member| {
                (
                    pin_of(&member).unwrap_or(&targets[&instance.group]).clone(),
                    member,
                )
            };
            next.pins.extend(
                instance
                    .etcd_member
                    .clone()
                    .map(pin)
                    .map(|(pin, member)| (member, pin)),
            );
        }

        let pins = self.of_pins(&next).await?;
        let lowest = pins.iter().min_by_key(|pin| &pin.kubernetes_version);
        let Some(lowest) = lowest.filter(|pin| {
            skew::holds_workers(&cluster.kubernetes_version, [&pin.kubernetes_version])
        }) else {
            return Ok(next);
        };
        for group in cluster
            .groups
            .iter()
            .filter(|group| group.role == Role::Node)
        {
            let target = &targets[&group.name];
            let meanwhile = match published.and_then(|published| published.groups.get(&group.name))
            {
                Some(earlier) => earlier.clone(),
                None => self.add(self.get(target).await?.with_programs_of(lowest)),
            };
            next.groups.insert(group.name.clone(), meanwhile);
            next.held.insert(group.name.clone(), target.clone());
        }
        Ok(next)
    }

    /// Where a roll would move a member's pin now.
    pub async fn next_pin(
        &self,
        publication: &Publication,
        member: &str,
        group: &str,
    ) -> Result<Option<Revision>> {
        let Some((pin, target)) = publication.pins.get(member).zip(publication.target(group))
        else {
            return Ok(None);
        };
        let others = publication
            .pins
            .iter()
            .filter(|(other, _)| *other != member);
        let (others, config) = (
            try_join_all(others.map(|(_, pin)| self.get(pin))).await?,
            self.get(target).await?,
        );
        Ok(Some(
            match skew::holds_kubelet(
                &config.kubernetes_version,
                others.iter().map(|pin| &pin.kubernetes_version),
            ) {
                true => self.add(config.with_kubelet_of(&*self.get(pin).await?)),
                false => target.clone(),
            },
        ))
    }
}

impl Session {
    pub(crate) async fn publication(&self) -> Result<Publication> {
        match documents::published(&self.state()).await? {
            Some(publication) => Ok(publication),
            None => Err(self.not_applied().await),
        }
    }

    pub(crate) async fn store_configs(
        &self,
        next: &Publication,
        before: Option<&Publication>,
        configs: &Configs,
    ) -> Result<()> {
        let stored: HashSet<_> = before
            .into_iter()
            .flat_map(Publication::revisions)
            .collect();
        let store = async |revision| {
            anyhow::Ok(
                self.state()
                    .create_once(
                        &documents::node_config(revision),
                        &*configs.get(revision).await?,
                    )
                    .await?,
            )
        };
        let new: HashSet<_> = next
            .revisions()
            .filter(|revision| !stored.contains(revision))
            .collect();
        try_join_all(new.into_iter().map(store)).await.map(drop)
    }

    /// The documents are inert until the pointer moves.
    pub(crate) async fn publish(
        &self,
        publication: &Publication,
        configs: &Configs,
        lease: &Lease,
    ) -> Result<()> {
        let state = self.state();
        let (before, version) = state
            .read_versioned(&documents::publication())
            .await?
            .map(|found| (found.value, found.version))
            .unzip();
        self.store_configs(publication, before.as_ref(), configs)
            .await?;
        lease.confirm().await?;
        state
            .write(&documents::publication(), publication, version.as_ref())
            .await
            .map(drop)
            .context("can't publish")
    }
}
