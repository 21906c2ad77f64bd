//! The order of a cluster's backups, and which of them are kept.
//!
//! A wall clock can be wrong in either direction, and two control planes can disagree. So each
//! backup records a [`Position`] that comes from etcd and from a monotonic clock, and its date is
//! only a label. Backups that Windlass 0.1.0 took have no position.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// Clocks that differ by less than this many seconds count as right, as they do in `validate`.
const CLOCK_TOLERANCE: i64 = 120;

/// Where a backup stands among those of its cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    /// etcd's revision when the snapshot began. The higher one has the newer data.
    pub revision: u64,
    /// How long the cluster had run: the previous backup's value, plus what a monotonic clock has
    /// measured since. Time that no agent measured is left out, so a backup may seem younger than
    /// it is, but not older.
    pub running_seconds: u64,
    /// The latest date among the backups without a position that existed then. One with a later
    /// date was taken after this backup, by a control plane that still ran the older agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows_date: Option<i64>,
}

/// The facts about one backup that decide its order and retention. Dates are Unix times, by the
/// clock of whoever wrote them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    /// etcd's epoch when the backup was taken. Each restore raises the epoch.
    pub epoch: u32,
    pub date: i64,
    pub position: Option<Position>,
    pub is_scheduled: bool,
    /// The date at which a restore last began from this backup.
    pub restored_date: Option<i64>,
    /// The cluster's [`running_seconds`] at that moment.
    pub restored_after: Option<u64>,
}

/// How long the cluster had run at its last backup.
pub fn running_seconds(backups: &[Entry]) -> u64 {
    backups
        .iter()
        .filter_map(|backup| Some(backup.position?.running_seconds))
        .max()
        .unwrap_or(0)
}

/// The position of a backup that is taken `seconds_since_last` after the last of `backups`
/// appeared.
pub fn next_position(backups: &[Entry], revision: u64, seconds_since_last: u64) -> Position {
    let known_date = |backup: &Entry| {
        backup
            .position
            .map_or(Some(backup.date), |position| position.follows_date)
    };
    Position {
        revision,
        running_seconds: running_seconds(backups).saturating_add(seconds_since_last),
        follows_date: backups.iter().filter_map(known_date).max(),
    }
}

/// The indices of the backups that have a position, oldest first.
///
/// A new SSH host may take a backup before it has copied the others' records, and so count from
/// zero. Its backup then inherits the values of the one before it.
fn positioned(backups: &[Entry]) -> Vec<(usize, Position)> {
    let mut sorted: Vec<(usize, Position)> = backups
        .iter()
        .enumerate()
        .filter_map(|(index, backup)| Some((index, backup.position?)))
        .collect();
    sorted.sort_by_key(|(index, position)| {
        (
            backups[*index].epoch,
            position.revision,
            position.running_seconds,
        )
    });
    for later in 1..sorted.len() {
        let previous = sorted[later - 1].1;
        let position = &mut sorted[later].1;
        position.running_seconds = position.running_seconds.max(previous.running_seconds);
        position.follows_date = position.follows_date.max(previous.follows_date);
    }
    sorted
}

/// Whether the backup is dated later than `now`, by more than clocks may differ.
fn is_in_future(backup: &Entry, now: i64) -> bool {
    backup.date > now.saturating_add(CLOCK_TOLERANCE)
}

/// The indices of `backups`, oldest first. `now` matters only where positions don't decide: there a
/// backup that is dated in the future goes first, so that it is not taken for the latest.
pub fn order(backups: &[Entry], now: i64) -> Vec<usize> {
    let mut positions = vec![None; backups.len()];
    for (index, position) in positioned(backups) {
        positions[index] = Some(position);
    }
    let mut indices: Vec<usize> = (0..backups.len()).collect();
    indices.sort_by_key(|index| {
        let backup = &backups[*index];
        let believable_date = Some(backup.date).filter(|_| !is_in_future(backup, now));
        let position = positions[*index];
        let among_dated = position.map_or(believable_date, |position| position.follows_date);
        let among_positioned =
            position.map(|position| (position.revision, position.running_seconds));
        (
            backup.epoch,
            among_dated,
            among_positioned,
            believable_date,
            backup.date,
        )
    });
    indices
}

/// The indices of the backups whose date can't be right. `ordered` is in [`order`].
///
/// Those are the ones in the future or before the oldest backup, and the fewest others without
/// which the dates rise with the order.
pub fn misdated(ordered: &[Entry], now: i64) -> Vec<usize> {
    let oldest_date = ordered
        .iter()
        .find(|backup| !is_in_future(backup, now))
        .map_or(now, |backup| backup.date);
    let is_impossible =
        |backup: &Entry| is_in_future(backup, now) || backup.date + CLOCK_TOLERANCE < oldest_date;
    // For each backup, the length of the longest run of rising dates that ends with it, and the one
    // before it in that run.
    let mut runs: Vec<(usize, Option<usize>)> = Vec::new();
    for (index, backup) in ordered.iter().enumerate() {
        let may_precede = |earlier: &usize| {
            runs[*earlier].0 > 0 && ordered[*earlier].date <= backup.date + CLOCK_TOLERANCE
        };
        let previous = (0..index)
            .filter(may_precede)
            .max_by_key(|earlier| runs[*earlier].0);
        let length = if is_impossible(backup) {
            0
        } else {
            1 + previous.map_or(0, |earlier| runs[earlier].0)
        };
        runs.push((length, previous));
    }
    let ends = (0..ordered.len()).filter(|index| runs[*index].0 > 0);
    let last = ends.max_by_key(|index| (runs[*index].0, ordered[*index].date));
    let believable: HashSet<usize> = std::iter::successors(last, |index| runs[*index].1).collect();
    (0..ordered.len())
        .filter(|index| !believable.contains(index))
        .collect()
}

/// The indices of the backups that have passed their retention of `days`.
///
/// Ages count from the second newest backup, so the last two always stay. Scheduled ones thin out:
/// all of the last hour stay, then the first of each hour for a day, then the first of each day.
pub fn expired(backups: &[Entry], days: u32) -> Vec<usize> {
    let retention = u64::from(days) * DAY;
    let positioned = positioned(backups);
    let Some((reference_index, reference)) = positioned.iter().rev().nth(1) else {
        return Vec::new();
    };
    let age = |running_seconds: u64| reference.running_seconds.saturating_sub(running_seconds);

    let mut expired = Vec::new();
    let mut filled_periods = HashSet::new();
    for (index, position) in &positioned {
        let age = age(position.running_seconds);
        let period = if age <= DAY { HOUR } else { DAY };
        // `positioned` can give many backups the same inherited running time, as after the backup
        // of a member that was far behind. The times that they recorded themselves keep them in
        // separate periods, so that they are not thinned out as duplicates.
        let recorded = backups[*index]
            .position
            .map_or(0, |recorded| recorded.running_seconds);
        let is_thinned_out = backups[*index].is_scheduled
            && age > HOUR
            && !filled_periods.insert((
                period,
                position.running_seconds / period,
                recorded / period,
            ));
        if age > retention || is_thinned_out {
            expired.push(*index);
        }
    }
    // The date of a backup without a position may be wrong. So it also stays until the cluster has
    // run for the whole retention since it began to record positions.
    for (index, backup) in backups
        .iter()
        .enumerate()
        .filter(|(_, backup)| backup.position.is_none())
    {
        let date = backup.restored_date.unwrap_or(backup.date);
        if age(0) > retention && backups[*reference_index].date.abs_diff(date) > retention {
            expired.push(index);
        }
    }
    // The retention of a restored backup starts again with the first backup after the restore
    // began.
    let is_held = |restored_after: u64| {
        let mut times = positioned
            .iter()
            .map(|(_, position)| position.running_seconds);
        times
            .find(|time| *time > restored_after)
            .is_none_or(|first| age(first) <= retention)
    };
    expired.retain(|index| !backups[*index].restored_after.is_some_and(is_held));
    expired.sort_unstable();
    expired
}

#[cfg(test)]
mod tests;
