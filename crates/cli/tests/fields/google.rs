//! Tests the permissions and settings in the Terraform modules for GCE and GKE.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use windlass_testkit::gce::permissions;
use windlass_testkit::{samples, variants};

use crate::{modules, resolve};

fn module(documents: &[Value]) -> String {
    let (cluster, lockfile, _) = resolve(documents).unwrap();
    let module = modules::of(&cluster, &lockfile).unwrap().unwrap();
    assert!(module.contains("resource \"google_"), "{module}");
    module
}

/// The predefined roles that a module grants, and the permissions of its custom roles.
fn roles_and_permissions(module: &str) -> Vec<&str> {
    let mut names: Vec<&str> = module
        .match_indices("\"roles/")
        .filter_map(|(at, _)| module[at..].split('"').nth(1))
        .collect();
    for custom_role in module
        .split("resource \"google_project_iam_custom_role\"")
        .skip(1)
    {
        let list = custom_role.split(['[', ']']).nth(1).unwrap();
        names.extend(list.split('"').skip(1).step_by(2));
    }
    names
}

#[test]
fn every_permission_and_role_is_one_that_google_has() {
    let on_gce = variants::all()
        .into_iter()
        .map(|(spec, _)| spec)
        .filter(|spec| spec["cloudProvider"] == "gce");
    let modules: Vec<String> = on_gce
        .chain([json!({ "cloudProvider": "gke" })])
        .map(|spec| module(&variants::documents(spec)))
        .collect();
    let named: BTreeSet<&str> = modules
        .iter()
        .flat_map(|module| roles_and_permissions(module))
        .collect();
    for name in [
        "compute.instances.setLabels",
        "logging.logEntries.create",
        "roles/cloudkms.cryptoKeyDecrypter",
    ] {
        assert!(named.contains(name), "no variant has {name}");
    }
    let known = permissions::known();
    let unknown: Vec<&&str> = named
        .iter()
        .filter(|name| !known.contains(**name))
        .collect();
    assert!(
        unknown.is_empty(),
        "add {unknown:?} to crates/testkit/src/gce/permissions.txt, and run `cargo xtask check-google-permissions`"
    );
}

#[test]
fn cloud_nat_gives_a_busy_node_more_ports() {
    let subnet = json!({ "name": "a", "region": "us-east1", "type": "Private" });
    let module = module(&variants::documents(
        json!({ "cloudProvider": "gce", "subnets": [subnet] }),
    ));
    assert!(
        module
            .lines()
            .any(|line| line.contains("enable_dynamic_port_allocation") && line.ends_with("true"))
    );
}

#[test]
fn ssh_keys_go_to_a_user_that_the_image_can_have() {
    for (image, user) in [("ubuntu-24.04", "ubuntu"), ("cos-125", "admin")] {
        let mut documents = variants::documents(json!({ "cloudProvider": "gce" }));
        for group in documents
            .iter_mut()
            .filter(|document| document["kind"] == "InstanceGroup")
        {
            group["spec"]["image"] = json!(image);
        }
        let key = samples::ssh_key(1);
        documents.push(json!({ "apiVersion": "windlass/v1", "kind": "SSHCredential", "spec": { "publicKey": key } }));
        assert!(
            module(&documents).contains(&format!("{user}:{key}")),
            "{image}"
        );
    }
}
