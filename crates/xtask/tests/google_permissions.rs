//! The command `check-google-permissions`, on lists in the published format.

use std::process::Command;

use serde_json::{Value, json};
use windlass_testkit::gce::permissions;
use windlass_testkit::run;

#[test]
fn the_check_passes_only_if_the_list_has_every_name() {
    let (roles, names): (Vec<&str>, Vec<&str>) = permissions::known()
        .into_iter()
        .partition(|name| name.starts_with("roles/"));
    let roles: Vec<Value> = roles.iter().map(|role| json!({ "id": role })).collect();
    let check = |names: &[&str]| {
        let published: Value = names.iter().map(|name| (*name, json!(roles))).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, published.to_string()).unwrap();
        run(
            Command::new(env!("CARGO_BIN_EXE_xtask"))
                .arg("check-google-permissions")
                .arg(file.path()),
            "",
        )
    };
    assert!(
        check(&names)
            .ok()
            .contains("NOT CHECKED: support in custom roles")
    );
    check(&names[1..]).fails_with(&[&format!("the permission {} does not exist", names[0])]);
}
