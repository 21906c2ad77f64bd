//! OpenTofu with the real AWS provider, from conda-forge.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use windlass_spec::{Asset, Origin};

use crate::Outcome;

const PROVIDER: &str = "6.46.0";

fn fetch(program: &str, file: &str, sha256: &str) -> PathBuf {
    let (origin, programs) = (Origin::Conda { file: file.into() }, vec![program.into()]);
    let asset = Asset {
        name: "tofu".into(),
        version: "test".into(),
        origin,
        sha256: Some(sha256.into()),
        programs,
        control_plane_only: false,
    };
    crate::fetch(&asset).join(program)
}

/// Returns the program, and the file of its settings. The first call needs a way out.
pub fn install() -> (PathBuf, PathBuf) {
    let name = format!("terraform-provider-aws_v{PROVIDER}");
    let provider = fetch(
        &name,
        "terraform-provider-aws-6.46.0-h520bb56_0.conda",
        "63a69da2df254f8d5c4ce76162ad9b1f56f065877875d35cf95828fa5e6af7a7",
    );
    let mirror = crate::cache().root().join("providers");
    let (folder, settings) = (
        mirror.join(format!("registry.opentofu.org/hashicorp/aws/{PROVIDER}/linux_amd64")),
        mirror.join("settings.tfrc"),
    );
    if !settings.exists() {
        let _ = fs::create_dir_all(&folder).and_then(|()| fs::hard_link(provider, folder.join(name)));
        fs::write(
            &settings,
            format!("provider_installation {{\n  filesystem_mirror {{\n    path = {mirror:?}\n  }}\n}}\n"),
        )
        .expect("the settings");
    }
    (
        fetch(
            "tofu",
            "opentofu-1.11.5-ha770c72_0.conda",
            "e960bb0f76a530a78c50a36f9e4cbfc69c64dcf2162382a1d250afa7f8dca27b",
        ),
        settings,
    )
}

/// `env` is that program, with the environment to run in.
pub fn run(mut env: Command, folder: &Path, words: &str) -> Outcome {
    let (program, settings) = install();
    env.env("TF_CLI_CONFIG_FILE", settings).env("CHECKPOINT_DISABLE", "1").current_dir(folder);
    crate::run(env.arg(program).args(words.split(' ')).arg("-no-color"), "")
}
