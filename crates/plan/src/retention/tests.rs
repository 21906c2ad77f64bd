use fastrand::Rng;

use super::*;

const START: i64 = 1_800_000_000;
const YEAR: i64 = 365 * DAY as i64;

fn without_position(date: i64) -> Entry {
    Entry {
        epoch: 1,
        date,
        position: None,
        is_scheduled: true,
        restored_date: None,
        restored_after: None,
    }
}

/// A cluster's backups in the order in which they were taken, each with the true time of that.
#[derive(Default)]
struct History {
    backups: Vec<Entry>,
    true_times: Vec<u64>,
    now: u64,
}

impl History {
    fn take(&mut self, seconds_later: u64, clock_error: i64, is_scheduled: bool) {
        self.now += seconds_later;
        let position = Some(next_position(&self.backups, self.now, seconds_later));
        self.backups.push(Entry {
            position,
            is_scheduled,
            ..without_position(self.date() + clock_error)
        });
        self.true_times.push(self.now);
    }

    fn take_with_old_agent(&mut self, seconds_later: u64, clock_error: i64) {
        self.now += seconds_later;
        self.backups
            .push(without_position(self.date() + clock_error));
        self.true_times.push(self.now);
    }

    fn date(&self) -> i64 {
        START + self.now as i64
    }

    /// Returns the removed backups, with their true ages.
    fn prune(&mut self, days: u32) -> Vec<(Entry, u64)> {
        let indices = expired(&self.backups, days).into_iter().rev();
        indices
            .map(|index| {
                (
                    self.backups.remove(index),
                    self.now - self.true_times.remove(index),
                )
            })
            .collect()
    }
}

/// From a second to decades, in either direction, or none.
fn clock_error(random: &mut Rng) -> i64 {
    let limit = 10_i64.pow(random.u32(0..10));
    if random.bool() {
        0
    } else {
        random.i64(-limit..=limit)
    }
}

#[test]
fn backups_thin_out_with_age() {
    let mut history = History::default();
    history.take(1000, 0, false);
    for _ in 0..4 * 24 * 40 {
        history.take(900, 0, true);
        history.prune(30);
        assert_eq!(
            history.true_times[0] == 1000,
            history.now - 900 - 1000 <= 30 * DAY
        );
    }
    let within = |age| {
        history
            .true_times
            .iter()
            .filter(|time| history.now - **time <= age)
            .count()
    };
    assert_eq!(within(HOUR), 5);
    assert!((27..=30).contains(&within(DAY)) && (56..=60).contains(&history.backups.len()));
}

#[test]
fn no_clock_changes_which_backups_are_kept_or_their_order() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let days = random.u32(1..10);
        let mut right = History::default();
        let mut wrong = History::default();
        // The clocks of three control planes. Now and then one breaks, or is corrected.
        let mut errors = [0; 3];
        for _ in 0..300 {
            if random.u8(..10) == 0 {
                errors[random.usize(..3)] = clock_error(&mut random);
            }
            let gap = [5, 900, 900, HOUR, 5 * HOUR, 3 * DAY][random.usize(..6)];
            let is_scheduled = random.u8(..10) > 0;
            right.take(gap, 0, is_scheduled);
            wrong.take(gap, errors[random.usize(..3)], is_scheduled);
            right.prune(days);
            for (backup, true_age) in wrong.prune(days) {
                let least = if backup.is_scheduled {
                    HOUR
                } else {
                    u64::from(days) * DAY
                };
                assert!(
                    true_age > least,
                    "seed {seed}: {backup:?} went at the age of {true_age}s"
                );
            }
            assert_eq!(wrong.true_times, right.true_times, "seed {seed}");

            let mut listed = wrong.backups.clone();
            random.shuffle(&mut listed);
            let ordered = order(&listed, wrong.date() + clock_error(&mut random));
            assert!(
                ordered
                    .iter()
                    .map(|index| &listed[*index])
                    .eq(&wrong.backups),
                "seed {seed}"
            );
        }
        assert_eq!(
            misdated(&right.backups, right.date()),
            [0; 0],
            "seed {seed}"
        );
    }
}

#[test]
fn backups_without_a_position_stay_for_the_whole_retention_under_any_clock_and_then_go() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let mut history = History::default();
        for _ in 0..random.usize(1..30) {
            history.take_with_old_agent(900, clock_error(&mut random));
            assert_eq!(history.prune(2), [], "seed {seed}");
        }
        for _ in 0..100 {
            history.take(HOUR, clock_error(&mut random), true);
            for (backup, true_age) in history.prune(2) {
                assert!(
                    backup.position.is_some() || true_age > 2 * DAY,
                    "seed {seed}: {backup:?}"
                );
            }
            let latest = order(&history.backups, history.date() + clock_error(&mut random)).pop();
            assert_eq!(latest, Some(history.backups.len() - 1), "seed {seed}");
        }
        assert!(
            history
                .backups
                .iter()
                .all(|backup| backup.position.is_some()),
            "seed {seed}"
        );
    }
}

#[test]
fn two_backups_from_the_future_delete_nothing_are_not_the_latest_and_are_named() {
    let mut history = History::default();
    for error in [0, 0, 70 * YEAR, 70 * YEAR, 0] {
        history.take_with_old_agent(900, error);
    }
    assert_eq!(history.prune(90), []);
    let indices = order(&history.backups, history.date());
    assert_eq!(indices, [2, 3, 0, 1, 4]);
    let ordered: Vec<Entry> = indices
        .iter()
        .map(|index| history.backups[*index])
        .collect();
    assert_eq!(misdated(&ordered, history.date()), [0, 1]);
}

#[test]
fn dates_that_contradict_the_order_are_named() {
    let cases: [(&[i64], &[usize]); 4] = [
        (&[0, 0, -YEAR, -YEAR, 0], &[2, 3]),
        (&[0, YEAR, 0, 0], &[1]),
        (&[0, -YEAR], &[1]),
        (&[0, 60, -60, 0], &[]),
    ];
    for (errors, expected) in cases {
        let mut history = History::default();
        errors
            .iter()
            .for_each(|error| history.take(5, *error, true));
        assert_eq!(
            misdated(&history.backups, history.date()),
            expected,
            "{errors:?}"
        );
    }
}

#[test]
fn a_backup_that_an_old_agent_takes_after_a_new_one_is_the_latest() {
    let mut history = History::default();
    history.take_with_old_agent(900, 0);
    history.take(900, 0, false);
    history.take_with_old_agent(900, 0);
    assert_eq!(order(&history.backups, history.date()), [0, 1, 2]);
}

#[test]
fn a_host_that_lacked_the_other_records_does_not_make_its_backup_look_old() {
    let mut history = History::default();
    for _ in 0..4 {
        history.take(20 * DAY, 0, false);
    }
    history.backups[2].position = Some(next_position(&[], 60 * DAY, 5));
    history.take(900, 0, false);
    assert_eq!(expired(&history.backups, 50), [0]);
}

#[test]
fn the_retention_of_a_restored_backup_starts_again() {
    let mut history = History::default();
    history.take(900, 0, true);
    history.take(900, 0, true);
    history.backups[0].restored_after = Some(running_seconds(&history.backups));
    history.take(100 * DAY, 0, false);
    history.take(900, 0, true);
    assert_eq!(expired(&history.backups, 90), [1]);
    history.take(91 * DAY, 0, true);
    history.take(900, 0, true);
    assert_eq!(expired(&history.backups, 90), [0, 1, 2, 3]);
}

#[test]
fn the_backup_of_a_member_that_is_far_behind_thins_out_no_other() {
    let mut history = History::default();
    for _ in 0..20 {
        history.take(DAY, 0, true);
    }
    let stale_revision = history.backups[9].position.unwrap().revision;
    history.take(60, 0, false);
    history.backups[20].position.as_mut().unwrap().revision = stale_revision;
    for _ in 0..4 {
        history.take(HOUR, 0, true);
    }
    let removed: Vec<u64> = history.prune(90).into_iter().map(|(_, age)| age).collect();
    assert_eq!(removed, [0; 0]);
}
