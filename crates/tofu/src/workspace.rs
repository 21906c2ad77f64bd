//! A temporary directory in which OpenTofu runs. It holds the module and the saved plan.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use windlass_assets::{Cache, Progress};
use windlass_terraform::{Addresses, Module};

use crate::diagnostic::Failed;
use crate::install::{self, install};
use crate::process;
use crate::state_server::StateServer;

const PLAN: &str = "plan";
const IN_USE: &str = "in-use";

pub(crate) struct Workspace {
    folder: TempDir,
    binary: PathBuf,
    server: StateServer,
    /// The lock on this file tells other commands that the directory is not abandoned.
    _in_use: File,
}

/// Removes the workspaces of commands that were killed, because their plans hold secrets.
fn remove_abandoned(runs: &Path) {
    for folder in fs::read_dir(runs)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        if folder.join(install::SETTINGS).exists()
            && File::open(folder.join(IN_USE)).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

impl Workspace {
    /// Creates the directory, installs OpenTofu and the module's providers, and runs `tofu init`.
    pub async fn open(cache: &Cache, module: &Module, progress: &dyn Progress) -> Result<Self> {
        let runs = cache.root().join("tofu/runs");
        remove_abandoned(&runs);
        let create = || {
            fs::create_dir_all(&runs)?;
            let folder = tempfile::Builder::new()
                .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
                .tempdir_in(&runs)?;
            let in_use = File::create(folder.path().join(IN_USE))?;
            in_use.lock()?;
            fs::write(
                folder.path().join("backend.tf"),
                "terraform {\n  backend \"http\" {}\n}\n",
            )
            .map(|()| (folder, in_use))
        };
        let (folder, _in_use) =
            create().with_context(|| format!("can't create a directory in {}", runs.display()))?;
        let providers: Vec<&str> = module
            .required
            .iter()
            .map(|[name, ..]| name.as_str())
            .collect();
        let (binary, _) = install(cache, &providers, folder.path(), progress).await?;
        let workspace = Self {
            folder,
            binary,
            server: StateServer::bind()?,
            _in_use,
        };
        workspace.write(module)?;
        workspace
            .read_only("init", &["-input=false", "-json"], &Value::Null, drop)
            .await??;
        install::skip_repeated_checksums(&providers, workspace.folder.path())?;
        Ok(workspace)
    }

    /// Writes the module with the pinned provider versions, and returns its addresses.
    pub fn write(&self, module: &Module) -> Result<Addresses> {
        let mut module = module.clone();
        let mut addresses = Addresses::default();
        for [name, _, versions] in &mut module.required {
            *versions = install::version_of(name)?.into();
        }
        let text = module.render(&mut addresses);
        fs::write(self.folder.path().join("main.tf"), text)
            .context("can't write the Terraform module")?;
        Ok(addresses)
    }

    /// Builds the command for the subcommand `action`. The operator's environment reaches the
    /// providers, but no variable that would change what OpenTofu itself does.
    fn command(&self, action: &str, arguments: &[&str]) -> Result<tokio::process::Command> {
        let mut command = process::command();
        let configures_opentofu = |name: &String| {
            (name.starts_with("TF_") || name.starts_with("TOFU_")) && !name.starts_with("TF_LOG")
        };
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in names.filter(configures_opentofu) {
            command.env_remove(name);
        }
        command
            .env(
                "TF_CLI_CONFIG_FILE",
                self.folder.path().join(install::SETTINGS),
            )
            .env("TF_HTTP_ADDRESS", self.server.address()?);
        command
            .env("CHECKPOINT_DISABLE", "1")
            .env("TF_IN_AUTOMATION", "1")
            .current_dir(self.folder.path())
            .arg(&self.binary)
            .arg(action)
            .args(arguments);
        Ok(command)
    }

    /// Runs a subcommand that may read `state` and may not write it.
    async fn read_only(
        &self,
        action: &str,
        arguments: &[&str],
        state: &Value,
        on_message: impl FnMut(Value),
    ) -> Result<Result<(), Failed>> {
        tokio::select! {
            outcome = process::run(action, self.command(action, arguments)?, on_message, std::future::pending()) => outcome,
            error = self.server.serve(state, async |_| false) => Err(error),
        }
    }

    /// Plans the module that was last written against OpenTofu's `state`, and saves the plan in the
    /// directory. The inner error holds OpenTofu's own errors.
    pub async fn plan(
        &self,
        state: &Value,
        flags: &[String],
        on_message: impl FnMut(Value),
    ) -> Result<Result<(), Failed>> {
        let arguments = ["-input=false", "-json", "-lock=false", "-out", PLAN]
            .into_iter()
            .chain(flags.iter().map(String::as_str));
        self.read_only("plan", &arguments.collect::<Vec<_>>(), state, on_message)
            .await
    }

    /// Returns the last plan as JSON.
    pub async fn show(&self, state: &Value) -> Result<Value> {
        let mut shown = Value::Null;
        self.read_only("show", &["-json", PLAN], state, |message| shown = message)
            .await??;
        anyhow::ensure!(
            shown["format_version"].is_string(),
            "`tofu show` printed no plan"
        );
        Ok(shown)
    }

    /// Returns the state as the last plan has refreshed it, with what that plan would import.
    pub fn found(&self) -> Result<Value> {
        let read = || {
            anyhow::Ok(serde_json::from_reader(
                zip::ZipArchive::new(File::open(self.folder.path().join(PLAN))?)?
                    .by_name("tfstate")?,
            )?)
        };
        read().context("can't read OpenTofu's plan")
    }

    /// Applies the last plan. `write` stores each new state, and returns whether that has worked.
    /// OpenTofu is interrupted once `stop` is ready.
    pub async fn apply(
        &self,
        state: &Value,
        write: impl AsyncFn(Value) -> bool,
        on_message: impl FnMut(Value),
        stop: impl Future<Output = anyhow::Error>,
    ) -> Result<()> {
        let command = self.command("apply", &["-input=false", "-json", "-lock=false", PLAN])?;
        tokio::select! {
            outcome = process::run("apply", command, on_message, stop) => Ok(outcome??),
            error = self.server.serve(state, write) => Err(error),
        }
    }
}
