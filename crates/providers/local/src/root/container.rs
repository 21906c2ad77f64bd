//! Starts and stops one container with runc, for the privileged helper.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit};

use super::oci::ContainerSpec;
use super::{cgroups, folder, system, toolbox};
use crate::layout::{Layout, Process, Run, inode_of, last_lines};
use crate::request::StateSource;

/// Returns a runc command. The host may have no runc, so the command must be run in the toolbox,
/// that is, with the node image as the root file system.
pub(super) fn runc(layout: &Layout) -> Command {
    let mut command = system::command("runc");
    command.arg("--root").arg(layout.runtime.join("runc"));
    if cgroups::host_has_systemd() {
        command.arg("--systemd-cgroup");
    }
    command
}

/// A container that this process has locked, so that no other process changes it meanwhile.
pub(super) struct Container<'a> {
    layout: &'a Layout,
    name: &'a str,
    _lock: File,
}

impl<'a> Container<'a> {
    pub fn lock(layout: &'a Layout, name: &'a str) -> Result<Self> {
        folder::create_runtime(layout)?;
        Ok(Self {
            layout,
            name,
            _lock: system::lock(&layout.runtime.join("locks").join(name))?,
        })
    }

    /// Kills the container, and removes all that belongs to its run.
    pub fn stop(&self) -> Result<()> {
        cgroups::destroy(&self.layout.id, Some(self.name))?;
        system::remove_all(&self.layout.runtime.join("runc").join(self.name))?;
        system::remove_all(&self.layout.bundle(self.name))
    }

    /// Creates the container's namespaces. Its command does not run until [`Container::start`].
    pub fn create(&self, spec: &ContainerSpec, stdin: Stdio) -> Result<Process> {
        let bundle = self.layout.bundle(self.name);
        let console = self.layout.console(self.name);
        let cgroups_path = cgroups::path(&self.layout.id, self.name, cgroups::host_has_systemd());
        let open_files = getrlimit(Resource::Nofile)
            .maximum
            .unwrap_or(u64::MAX)
            .min(1 << 20);
        system::write(
            &bundle.join("config.json"),
            spec.to_json(&cgroups_path, open_files).to_string(),
        )?;
        // The container keeps these streams, so they must not be the caller's pipes or terminal.
        let log = File::options().create(true).append(true).open(&console)?;
        let mut command = runc(self.layout);
        command
            .arg("create")
            .arg("--bundle")
            .arg(&bundle)
            .arg("--pid-file")
            .arg(bundle.join("pid"))
            .arg(self.name);
        command.stdin(stdin).stdout(log.try_clone()?).stderr(log);
        let status = toolbox::with(self.layout, None, || {
            command.status().context("can't run runc")
        })?;
        ensure!(
            status.success(),
            "runc can't create container {}: {}",
            self.name,
            last_lines(&console).join("; ")
        );
        Process::find(fs::read_to_string(bundle.join("pid"))?.trim().parse()?)
            .with_context(|| format!("container {} exited right after it was created", self.name))
    }

    pub fn start(&self) -> Result<()> {
        toolbox::with(self.layout, None, || {
            system::run(runc(self.layout).args(["start", self.name]), "")
        })
    }

    /// Notes which folder of the state the container has mounted, so that a plan can tell when
    /// another folder has taken its place.
    pub fn record_state_folder(&self, source: &StateSource) -> Result<()> {
        system::write_record(
            &self.layout.state_folder_record(self.name),
            &inode_of(&source.discovery()),
        )
    }

    /// Records that the container is running. This must be the last step of a start.
    pub fn record(&self, run: &Run) -> Result<()> {
        system::write_record(&self.layout.run_record(self.name), run)
    }
}
