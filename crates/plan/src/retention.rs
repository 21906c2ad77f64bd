//! Which of a cluster's backups are kept.

use std::collections::HashSet;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

/// `backups` has each one's time in seconds, oldest first, and whether it was scheduled. Returns the indices of those that go.
///
/// Ages count from the newest, so neither a wrong clock nor a cluster that has stopped taking backups loses the last ones.
/// Scheduled ones thin out: all of the last hour stay, then the first of each hour for a day, then the first of each day.
pub fn expired(backups: &[(i64, bool)], days: u32) -> Vec<usize> {
    // The second newest, so that one backup from the far future does not age all the others.
    let Some((now, _)) = backups.iter().rev().nth(1) else { return Vec::new() };
    let mut seen = HashSet::new();
    let mut goes = |(when, is_scheduled): (i64, bool)| match now - when {
        age if age > i64::from(days) * DAY => true,
        age if age <= HOUR || !is_scheduled => false,
        age => {
            let period = if age <= DAY { HOUR } else { DAY };
            !seen.insert((period, when / period))
        }
    };
    (0..backups.len()).filter(|index| goes(backups[*index])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backups_thin_out_with_age_and_the_last_ones_always_stay() {
        let mut kept = vec![(1000, false)];
        for quarter in 2..4 * 24 * 40 {
            kept.push((quarter * 900, true));
            expired(&kept, 30).into_iter().rev().for_each(|index| _ = kept.remove(index));
            assert_eq!(kept[0].0 == 1000, (quarter - 1) * 900 - 1000 <= 30 * DAY);
        }
        let now = kept[kept.len() - 1].0;
        let within = |age| kept.iter().filter(|(when, _)| now - when <= age).count();
        assert_eq!([within(HOUR), within(DAY), kept.len()], [5, 29, 58]);
        assert_eq!(expired(&[(0, true), (DAY, true), (9000 * DAY, true)], 30), [0; 0]);
    }
}
