//! The pieces that tables and lists are made of.

use jiff::Timestamp;
use windlass_plan::Change;

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = std::iter::once(header.map(String::from))
        .chain(rows)
        .collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn changes(changes: &[Change], indent: usize) -> String {
    let texts: Vec<String> = changes.iter().map(Change::to_string).collect();
    texts
        .iter()
        .flat_map(|text| text.lines())
        .map(|line| format!("{:indent$}{line}\n", ""))
        .collect()
}

/// Returns a number with its noun, such as `1 node` or `3 nodes`.
pub fn count(number: usize, word: &str) -> String {
    format!("{number} {word}{}", if number == 1 { "" } else { "s" })
}

/// Says how long ago or ahead a time is, in its largest unit.
pub(super) fn relative(time: Timestamp) -> String {
    let seconds = time.duration_since(Timestamp::now()).as_secs();
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let unit = units
        .iter()
        .find(|(length, _)| seconds.unsigned_abs() >= *length);
    let amount = unit.map_or("under a minute".into(), |(length, word)| {
        count((seconds.unsigned_abs() / length) as usize, word)
    });
    if seconds > 0 {
        format!("in {amount}")
    } else {
        format!("{amount} ago")
    }
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
