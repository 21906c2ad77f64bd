//! Choosing the agent binary with WINDLASS_AGENT.

use windlass_testkit::run;

use crate::{account, shapes};

#[test]
#[ignore = "needs root: see scripts/test"]
fn an_agent_that_the_machines_cannot_run_is_refused_and_the_chosen_one_is_uploaded() {
    let aws = account("agents.example.test");
    let rig = &aws.rig;
    aws.create_zone("example.test");
    shapes::public(&aws);
    let with_agent = |file: &str, words: &str| {
        run(
            rig.bare(&format!("--name {} {words}", rig.name))
                .env("WINDLASS_AGENT", rig.path(file)),
            "",
        )
    };

    std::fs::write(rig.path("mach-o"), b"\xcf\xfa\xed\xfe\x07\0\0\x01").unwrap();
    let before = aws.account();
    with_agent("mach-o", "update cluster --yes")
        .fails_with(&["is a macOS binary", "export WINDLASS_AGENT="]);
    with_agent("missing", "update cluster --yes").fails_with(&["unset WINDLASS_AGENT"]);
    assert_eq!(aws.account(), before);

    // This image's name shows Ubuntu 24.04, whose glibc is too old for a binary that needs 2.99.
    let binary = std::fs::read("/usr/bin/true").unwrap();
    let mut too_new = binary.clone();
    let version = binary
        .windows(10)
        .position(|text| text == b"GLIBC_2.34")
        .unwrap();
    too_new[version..version + 10].copy_from_slice(b"GLIBC_2.99");
    std::fs::write(rig.path("too-new"), too_new).unwrap();
    let groups = rig.windlass("get ig -o json").json();
    for group in groups.as_array().unwrap() {
        let name = group["metadata"]["name"].as_str().unwrap();
        rig.windlass(&format!("edit ig {name} --set spec.image=ami-0a1"))
            .ok();
    }
    with_agent("too-new", "update cluster")
        .fails_with(&["ami-0a1", "needs glibc 2.99, and the system has 2.39"]);

    std::fs::write(rig.path("linux"), &binary).unwrap();
    let plan = with_agent("linux", "update cluster --yes").ok();
    assert!(
        plan.contains(&windlass_assets::sha256(&binary)[..12]),
        "{plan}"
    );
    assert_eq!(with_agent("linux", "update cluster").ok(), "No changes.\n");
}
