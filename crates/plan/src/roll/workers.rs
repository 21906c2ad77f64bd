//! Workers: a canary, and then the groups side by side.

use super::*;

/// One group, in one round.
#[derive(Default)]
struct Tally<'a> {
    size: usize,
    available: usize,
    under_way: usize,
    /// The stale nodes that have not been begun.
    pending: Vec<&'a Node>,
    /// How many of the group's own nodes are stale or under way.
    unfinished: usize,
    spares: usize,
    idle_spares: Vec<&'a Node>,
    free_names: Vec<&'a Node>,
    missing: Option<&'a Node>,
}

impl Roll {
    pub(super) fn workers(&mut self, scene: &Scene, round: &mut Round) {
        let workers = || {
            scene
                .nodes
                .iter()
                .filter(|node| node.control_plane.is_none())
        };
        let mut tallies: Vec<Tally> = scene.groups.iter().map(|_| Tally::default()).collect();
        for node in workers() {
            self.count(scene, node, &mut tallies[node.group], round);
        }

        // What an earlier command left cordoned is taken up again or given back, before anything else is begun.
        let is_left_over = |node: &&Node| {
            node.is_cordoned && !self.begun.contains_key(&node.name) && !node.is_doomed()
        };
        let mut left_over: Vec<&Node> = workers()
            .filter(|node| node.is_selected)
            .filter(is_left_over)
            .collect();
        for node in left_over
            .extract_if(.., |_| !scene.has_api)
            .filter(|_| !self.is_cloud_only)
        {
            round.wait(node, Reason::NoApi);
        }
        let mut under_way: usize = tallies.iter().map(|tally| tally.under_way).sum();
        for (index, mut tally) in tallies.into_iter().enumerate() {
            tally.pending.sort_by_key(|node| node.rank());
            if !left_over.is_empty() {
                tally.pending.retain(|node| node.is_cordoned);
                tally.idle_spares.retain(|node| node.is_cordoned);
                tally.free_names.clear();
            }
            self.fill(scene, index, tally, &mut under_way, round);
        }
        let acted: HashSet<String> = round.steps.iter().map(|step| step.node.clone()).collect();
        for node in left_over
            .into_iter()
            .filter(|node| self.is_idle(node) && !acted.contains(&node.name))
        {
            round.act(Act::Restore, node);
        }
    }

    /// Counts a node, and moves it on if it is under way.
    fn count<'a>(
        &mut self,
        scene: &Scene,
        node: &'a Node,
        tally: &mut Tally<'a>,
        round: &mut Round,
    ) {
        let (is_busy, is_begun) = (
            self.busy.contains(&node.name),
            self.begun.contains_key(&node.name),
        );
        if node.is_free_name() && !is_busy {
            return tally.free_names.extend(node.is_selected.then_some(node));
        }
        let is_stale = node.is_selected
            && node.fate != Fate::Keep
            && (node.runs() || !matches!(node.fate, Fate::Restart { .. }));
        // A stale machine that has died waits for its turn like any that is broken.
        let needs_repair = node.health == Health::Absent
            || (node.health == Health::Stopped && (!is_stale || node.is_spare));
        let is_under_way =
            node.is_selected && (is_busy || is_begun || node.mark.is_some() || needs_repair);
        let is_own = !node.is_spare && node.destiny() != Fate::Remove;
        tally.size += usize::from(is_own);
        tally.spares += usize::from(node.is_spare);
        tally.under_way += usize::from(is_under_way);
        tally.unfinished += usize::from(is_own && (is_stale || is_under_way));
        if node.health == Health::Ready && !is_under_way {
            tally.available += 1;
        } else if !is_under_way {
            tally.missing.get_or_insert(node);
        }

        match node.health {
            _ if !self.is_idle(node) => {}
            _ if !is_under_way && node.is_spare => tally.idle_spares.push(node),
            _ if !is_under_way => tally.pending.extend(is_stale.then_some(node)),
            Health::Absent if !is_own => round.act(Act::Forget, node),
            Health::Absent => round.act(Act::Launch, node),
            _ if is_begun
                || node.is_doomed()
                || (is_stale && node.mark.is_some() && node.health != Health::Ready) =>
            {
                self.take_out(scene, node, round)
            }
            Health::Stopped => round.act(Act::Start, node),
            // Its critical pods can't start while it is cordoned.
            _ if node.is_cordoned && scene.has_api => {}
            health => {
                self.proven
                    .extend((health == Health::Ready && !is_stale).then_some(node.group));
                round.try_out(node, None);
            }
        }
    }

    fn take_out(&mut self, scene: &Scene, node: &Node, round: &mut Round) {
        let needs_drain = node.runs()
            && node.is_drained_first()
            && !self.is_cloud_only
            && self.has_done(node).is_none();
        match node.is_spare || node.destiny() == Fate::Remove {
            _ if matches!(node.destiny(), Fate::Restart { .. }) => round.act(Act::Restart, node),
            _ if needs_drain && !scene.has_api => round.wait(node, Reason::NoApi),
            _ if needs_drain => self.begin(Act::Drain, node, round),
            false if matches!(node.destiny(), Fate::Swap { .. }) => {
                self.begin(Act::Swap, node, round)
            }
            true => self.begin(Act::Retire, node, round),
            false => self.begin(Act::Terminate, node, round),
        }
    }

    /// Begins as many of a group's nodes as the limits allow.
    fn fill(
        &mut self,
        scene: &Scene,
        group: usize,
        mut tally: Tally,
        under_way: &mut usize,
        round: &mut Round,
    ) {
        let Limits {
            max_surge,
            max_unavailable,
        } = scene.groups[group];
        // Each group has its own config, so its first new machine goes alone too.
        let width = if self.proven.contains(&group) {
            max_surge.saturating_add(max_unavailable)
        } else {
            1
        };
        let limit = if self.proven.is_empty() {
            1
        } else {
            scene.max_concurrent
        };
        let least = tally.size.saturating_sub(max_unavailable);

        let serving = tally
            .pending
            .iter()
            .filter(|node| node.health == Health::Ready)
            .count();
        let launches = max_surge.min(serving).saturating_sub(tally.spares);
        let (broken, sound): (Vec<&Node>, Vec<&Node>) = tally
            .pending
            .iter()
            .partition(|node| node.health != Health::Ready);
        let is_useless = |node: &&Node| tally.unfinished == 0 || node.health == Health::Failed;
        let turns = (broken.into_iter())
            .chain(tally.free_names.into_iter().take(launches))
            .chain(sound)
            .chain(tally.idle_spares.into_iter().filter(is_useless));
        for node in turns {
            let serves = node.health == Health::Ready;
            let is_short = serves && tally.available <= least;
            let reason = match () {
                _ if !scene.has_api && !self.is_cloud_only => Reason::NoApi,
                _ if tally.under_way >= width || (is_short && tally.under_way > 0) => return,
                _ if is_short => {
                    let missing = tally.missing.map(|node| node.name.clone());
                    Reason::GroupIsShort {
                        available: tally.available,
                        least,
                        missing,
                    }
                }
                _ if *under_way >= limit && self.proven.is_empty() => Reason::Canary,
                _ if *under_way >= limit => Reason::Concurrency { limit },
                _ => {
                    if node.is_free_name() {
                        round.act(Act::Launch, node)
                    } else {
                        self.take_out(scene, node, round)
                    }
                    tally.available -= usize::from(serves);
                    tally.under_way += 1;
                    *under_way += 1;
                    continue;
                }
            };
            return round.wait(node, reason);
        }
    }
}
