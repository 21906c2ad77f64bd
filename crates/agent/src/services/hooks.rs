//! The systemd units of the manifest's `hooks`.

use windlass_spec::{Hook, HookAction};

use super::{File, Node, containerd, systemd};
use crate::paths;

const MOUNTS: [&str; 3] = [
    "src=/,dst=/rootfs,options=rbind:rslave",
    "src=/run/dbus,dst=/var/run/dbus,options=rbind:rprivate",
    "src=/run/systemd,dst=/run/systemd,options=rbind:rprivate",
];

pub(super) fn files(node: &Node) -> Vec<File> {
    let file = |(name, hook): (&String, &Hook)| {
        Some(File::new(
            format!("{}/{name}", paths::UNITS),
            text(node, name, hook)?,
        ))
    };
    node.config.settings.hooks.iter().filter_map(file).collect()
}

fn text(node: &Node, name: &str, hook: &Hook) -> Option<String> {
    let lines = |key: &str, units: &[String]| {
        units
            .iter()
            .map(|unit| format!("{key}={unit}\n"))
            .collect::<String>()
    };
    let head = format!(
        "[Unit]\nDescription=Hook {name}\n{}{}",
        lines("Requires", &hook.requires),
        lines("Before", &hook.before)
    );
    match &hook.action {
        HookAction::Disabled {} => None,
        HookAction::RawManifest(text) => Some(text.to_string()),
        HookAction::Manifest(text) => Some(format!("{head}\n[Service]\n{text}\n")),
        HookAction::ExecContainer {
            image,
            command,
            environment,
        } => {
            let ctr = containerd::ctr(node);
            let image = windlass_assets::full_image_name(image).unwrap_or(image.clone());
            let strings = |words: &[&str]| {
                words
                    .iter()
                    .map(|&word| word.to_owned())
                    .collect::<Vec<_>>()
            };
            // An image from `load image` is in no registry.
            let script = r#""$@" images list --quiet | grep -qxF "$0" || "$@" images pull --hosts-dir=/etc/containerd/certs.d "$0""#;
            let pull = [strings(&["/bin/sh", "-c", script, &image]), ctr.clone()].concat();
            let run = [
                ctr,
                strings(&["run", "--rm", "--net-host", "--privileged"]),
                MOUNTS
                    .iter()
                    .map(|mount| format!("--mount=type=bind,{mount}"))
                    .collect(),
                environment
                    .iter()
                    .map(|(name, value)| format!("--env={name}={value}"))
                    .collect(),
                vec![
                    image,
                    format!("hook-{}", windlass_spec::Revision::of(&name)),
                ],
                command.clone(),
            ];
            let pull = systemd::command_line(&pull);
            let run = systemd::command_line(&run.concat());
            Some(format!(
                "{head}Requires=containerd.service\nAfter=containerd.service\n\n[Service]\nType=oneshot\nExecStartPre={pull}\nExecStart={run}\n"
            ))
        }
    }
}
