//! Data, on standard output, and the wording of errors.

mod addons;
mod rolling;
mod upkeep;
mod versions;

use std::fmt::Write as _;
use std::io::{ErrorKind, Write};

pub use addons::{addons, assets};
use anyhow::Result;
use rolling::node_volumes;
pub use rolling::{findings, rehearsal, roll};
use serde::Serialize;
pub use upkeep::{backups, certificates, dumped, restore, rotation, status};
pub use versions::versions;
use windlass_ops::{Failure, InstanceSummary, ListedInstance, Preview};
use windlass_plan::{Action, Change, Plan};
use windlass_spec::{Diagnostics, Manifest};

use crate::args::Output;

pub fn print(text: &str) -> Result<()> {
    print_exactly(&format!("{}\n", text.trim_end_matches('\n')))
}

/// A closed pipe is no error: it must neither stop a change midway nor hide a command's result.
pub fn print_exactly(text: &str) -> Result<()> {
    match std::io::stdout()
        .write_all(text.as_bytes())
        .and_then(|()| std::io::stdout().flush())
    {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("can't write the output"))
        }
        _ => Ok(()),
    }
}

pub fn print_as(
    output: Output,
    value: &impl Serialize,
    table: impl FnOnce() -> String,
) -> Result<()> {
    print(&match output {
        Output::Table => table(),
        Output::Json => serde_json::to_string_pretty(value)?,
        Output::Yaml => windlass_spec::yaml::to_string(value)?,
    })
}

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

fn node_row(instance: &InstanceSummary) -> [String; 6] {
    let InstanceSummary {
        name,
        group,
        role,
        address,
        version,
        status,
    } = instance;
    [
        name.clone(),
        group.clone(),
        role.to_string(),
        or_dash(*address),
        or_dash(version.as_ref()),
        status.to_string(),
    ]
}

pub fn nodes(instances: &[InstanceSummary]) -> String {
    table(
        ["NAME", "GROUP", "ROLE", "ADDRESS", "VERSION", "STATUS"],
        instances.iter().map(node_row),
    )
}

pub fn instances(instances: &[ListedInstance]) -> String {
    let row = |instance: &ListedInstance| {
        let [name, group, role, address, version, status] = node_row(&instance.summary);
        let fields: Vec<&str> = instance
            .reasons
            .iter()
            .map(|reason| reason.path.as_str())
            .collect();
        let more = if fields.len() > 2 {
            format!(" and {} more", fields.len() - 2)
        } else {
            String::new()
        };
        let stale = instance
            .needs_update
            .then(|| fields[..fields.len().min(2)].join(", ") + &more);
        [name, group, role, address, version, status, or_dash(stale)]
    };
    table(
        [
            "NAME",
            "GROUP",
            "ROLE",
            "ADDRESS",
            "VERSION",
            "STATUS",
            "NEEDS UPDATE",
        ],
        instances.iter().map(row),
    )
}

pub fn failures(failures: &[Failure]) -> String {
    failures.iter().map(Failure::in_full).collect()
}

pub fn changes(changes: &[Change], indent: usize) -> String {
    let text: Vec<String> = changes.iter().map(Change::to_string).collect();
    text.iter()
        .flat_map(|change| change.lines())
        .map(|line| format!("{:indent$}{line}\n", ""))
        .collect()
}

pub fn plan(plan: &Plan) -> String {
    let width = plan
        .steps
        .iter()
        .map(|step| step.resource.to_string().len())
        .max()
        .unwrap_or(0);
    let destructive = match plan.steps.iter().filter(|step| step.destructive).count() {
        0 => String::new(),
        count => format!(", {count} destructive"),
    };
    let mut text = format!(
        "Plan, {} step{}{destructive}:\n",
        plan.steps.len(),
        if plan.steps.len() == 1 { "" } else { "s" }
    );
    for step in &plan.steps {
        let sign = match step.action {
            Action::Create => '+',
            Action::Update => '~',
            Action::Replace => '!',
            Action::Delete => '-',
        };
        let mark = if step.destructive {
            "DESTRUCTIVE: "
        } else {
            ""
        };
        let _ = writeln!(
            text,
            "  {sign} {:7} {:width$}  {mark}{}",
            step.action.to_string(),
            step.resource,
            step.reason
        );
        text += &changes(&step.changes, 6);
    }
    text
}

/// The manifest of a cluster that `is_new` is all change, which its plan says better.
pub fn preview(preview: &Preview, is_new: bool) -> String {
    let mut text = String::new();
    if !is_new && !preview.manifest_changes.is_empty() {
        text += &format!("Manifest:\n{}", changes(&preview.manifest_changes, 2));
    }
    text += &match (preview.plan.steps.is_empty(), preview.has_changes) {
        (false, _) => plan(&preview.plan),
        (true, true) if preview.roll.as_ref().is_some_and(|roll| roll.has_changes) => String::new(),
        (true, true) if !preview.etcd_repairs.is_empty() => String::new(),
        (true, true) => "The manifest changes, and no machine does.\n".into(),
        (true, false) => "No changes.\n".into(),
    };
    text.extend(
        preview
            .etcd_repairs
            .iter()
            .map(|repair| format!("{repair}\n")),
    );
    text += &(findings(&preview.findings)
        + &rolling::obstacles(&preview.obstacles)
        + &node_volumes(&preview.volumes));
    if let Some(own) = &preview.roll {
        return text + &roll(own);
    }
    if !preview.stale_nodes.is_empty() {
        text += "These nodes keep the config that they started with, until `rolling-update cluster` replaces them:\n";
    }
    for alike in preview.stale_nodes.chunk_by(|a, b| a.reasons == b.reasons) {
        let names: Vec<&str> = alike.iter().map(|node| node.name.as_str()).collect();
        text += &format!("  {}\n{}", names.join(", "), changes(&alike[0].reasons, 6));
    }
    text
}

/// YAML is a stream of documents, and JSON is always an array. `replace -f` reads both back.
pub fn print_documents(output: Output, documents: &Manifest) -> Result<()> {
    print(&if output == Output::Json {
        serde_json::to_string_pretty(&documents.values())?
    } else {
        documents.to_yaml()?
    })
}

/// The error, its causes, and last the lines that start with `hint: `, the innermost first.
pub fn describe(error: &anyhow::Error) -> String {
    if let Some(diagnostics) = error.downcast_ref::<Diagnostics>() {
        return diagnostics.to_string();
    }
    let (mut text, mut hints) = (String::new(), Vec::new());
    for (depth, cause) in error.chain().enumerate() {
        let message = cause.to_string();
        // A privileged step's error arrives already worded.
        let (own_hints, lines): (Vec<&str>, Vec<&str>) = message
            .lines()
            .partition(|line| line.trim_start().starts_with("hint: "));
        text += if depth == 0 { "error: " } else { "\n  cause: " };
        text += lines.join("\n").trim_start_matches("error: ");
        hints.splice(
            ..0,
            own_hints
                .iter()
                .map(|hint| format!("\n  {}", hint.trim_start())),
        );
    }
    text + &hints.concat()
}
