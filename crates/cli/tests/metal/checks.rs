//! The preflight checks of a host's firewall and of the agent's binary.

use serde_json::json;
use windlass_testkit::run;

use crate::metal;

/// The rules are in the host's own network namespace.
#[test]
#[ignore = "needs root: see scripts/test"]
fn a_host_that_would_drop_pod_traffic_or_not_run_its_agent_is_refused_and_the_fixes_work_as_printed()
 {
    let metal = metal("firewalled", &["a", "b"]);
    metal.write_manifest(json!({}), &["a"], &["b"]);
    metal.on("a", "iptables -P FORWARD DROP").ok();
    metal
        .on("a", "nft 'table inet site { chain through { type filter hook forward priority 0; policy drop; }; }'")
        .ok();
    let plan = || metal.rig.windlass("up -f cluster.yaml");
    let refusal = plan().fails_with(&[
        "the FORWARD chain of iptables",
        "the nftables chain inet site through",
    ]);

    let fixes: Vec<&str> = refusal
        .stderr
        .split("; run `")
        .skip(1)
        .filter_map(|rest| rest.split('`').next())
        .collect();
    assert_eq!(fixes.len(), 2, "{refusal:?}");
    for fix in fixes {
        metal.on("a", fix).ok();
    }
    plan().ok();

    std::fs::write(metal.rig.path("mach-o"), b"\xcf\xfa\xed\xfe\x07\0\0\x01").unwrap();
    let mut from_macos = metal.rig.bare("up -f cluster.yaml");
    run(
        from_macos.env("WINDLASS_AGENT", metal.rig.path("mach-o")),
        "",
    )
    .fails_with(&["is a macOS binary", "cargo xtask dist"]);
}
