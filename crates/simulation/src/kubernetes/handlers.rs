//! What an API server does with each request that the operations make.

use std::sync::Arc;

use serde_json::{Value, json};

use super::request::Request;
use crate::invariants;
use crate::objects::{WEB_MIN_AVAILABLE, in_seconds};
use crate::watch_cache::Served;
use crate::world::World;

/// The most objects in one page of a list. A server may return fewer objects than the client's
/// limit, so even these small lists exercise the paging.
const PAGE_SIZE: usize = 4;

pub struct Reply {
    pub code: u16,
    pub body: String,
}

fn success(body: String) -> Reply {
    Reply { code: 200, body }
}

fn status(code: u16, reason: &str, message: &str) -> Reply {
    let body = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "status": if code < 400 { "Success" } else { "Failure" },
        "code": code,
        "reason": reason,
        "message": message,
    });
    Reply {
        code,
        body: body.to_string(),
    }
}

fn not_found() -> Reply {
    status(404, "NotFound", "not found")
}

/// Answers any request but a watch. `server` is the name of the control plane that has got the
/// request.
pub fn handle(world: &mut World, server: &str, request: &Request) -> Reply {
    refresh(world);
    let target: Vec<&str> = request.target.iter().map(String::as_str).collect();
    match (request.method.as_str(), target.as_slice()) {
        ("GET", ["metrics"]) => {
            let serial = world.machines[server].serial;
            success(format!("process_start_time_seconds {serial}\n"))
        }
        // The checks before an upgrade ask for the APIs that the next version removes.
        ("GET", []) => not_found(),
        ("GET", [resource]) => list(world, resource, request),
        ("POST", ["pods" | "configmaps"]) if !request.is_write() => {
            let mut object = request.body.clone();
            object["metadata"]["creationTimestamp"] = json!(in_seconds(world.timestamp()));
            success(object.to_string())
        }
        (_, [resource, name, ..]) => match find(world, resource, name, request) {
            Some(served) => handle_object(world, server, request, &served),
            None => not_found(),
        },
        _ => unsupported(world, request),
    }
}

fn handle_object(world: &mut World, server: &str, request: &Request, served: &Served) -> Reply {
    let version = &request.body["metadata"]["resourceVersion"];
    if !version.is_null() && *version != served.json["metadata"]["resourceVersion"] {
        return status(409, "Conflict", "the object has been modified");
    }
    let target: Vec<&str> = request.target.iter().map(String::as_str).collect();
    match (request.method.as_str(), target.as_slice()) {
        ("GET", [_, _]) => {}
        ("PATCH", ["nodes", name]) => patch_node(world, name, served, &request.body),
        ("DELETE", ["nodes", name]) => drop(world.objects_mut().nodes.remove(*name)),
        ("POST", ["pods", name, "eviction"]) => return evict(world, name),
        ("DELETE", ["pods", name]) => {
            invariants::check_pod_deletion(world, name);
            delete_pod(world, name, request.body["gracePeriodSeconds"] == 0);
        }
        ("PUT", ["secrets", name]) => {
            let keys = world.machines[server]
                .keys
                .clone()
                .expect("a server's keys");
            let secrets = &mut world.objects_mut().secrets;
            secrets.insert((*name).into(), keys.encryption_keys[0].clone());
        }
        _ => return unsupported(world, request),
    }
    refresh(world);
    match find(world, target[0], target[1], request) {
        Some(served) => success(served.text.clone()),
        None => status(200, "", ""),
    }
}

/// Refuses a request that the simulation does not implement. An operation might ignore the error,
/// so this also fails the test.
fn unsupported(world: &mut World, request: &Request) -> Reply {
    let message = format!(
        "the simulated API has no {} {}",
        request.method, request.path
    );
    let reply = status(405, "MethodNotAllowed", &message);
    world.violate(message);
    reply
}

/// Brings the objects that the API serves up to date with etcd.
pub fn refresh(world: &mut World) {
    if let Some(etcd) = &world.etcd {
        world.watch_cache.follow(&etcd.objects);
    }
}

fn find(world: &World, resource: &str, name: &str, request: &Request) -> Option<Arc<Served>> {
    let objects = world.watch_cache.list(resource);
    let (_, served) = objects.into_iter().find(|(other, _)| *other == name)?;
    request.selects(&served.json).then(|| served.clone())
}

fn list(world: &World, resource: &str, request: &Request) -> Reply {
    let after = request.parameter("continue").unwrap_or_default();
    let mut objects = world.watch_cache.list(resource);
    objects.retain(|(name, served)| *name > after && request.selects(&served.json));

    let mut next = "";
    if let Some(limit) = request.parameter("limit") {
        let limit = PAGE_SIZE.min(limit.parse().expect("a number"));
        if objects.len() > limit {
            objects.truncate(limit);
            next = objects[limit - 1].0;
        }
    }
    let items: Vec<&str> = objects.iter().map(|(_, served)| &*served.text).collect();
    success(format!(
        r#"{{"metadata":{{"resourceVersion":"{}","continue":"{next}"}},"items":[{}]}}"#,
        world.watch_cache.revision,
        items.join(",")
    ))
}

/// Returns the lines that a watch gets for the changes after the resource version `revision`.
pub fn watch_events(world: &World, request: &Request, revision: u64) -> String {
    let mut lines = String::new();
    for change in world.watch_cache.changes_after(revision) {
        if change.resource != request.target[0] {
            continue;
        }
        let is_selected = |served: &&Arc<Served>| request.selects(&served.json);
        let before = change.before.as_ref().filter(is_selected);
        let after = change.after.as_ref().filter(is_selected);
        let (kind, served) = match (before, after) {
            (None, Some(served)) => ("ADDED", served),
            (Some(_), Some(served)) => ("MODIFIED", served),
            (Some(served), None) => ("DELETED", served),
            (None, None) => continue,
        };
        let mut object = served.json.clone();
        object["metadata"]["resourceVersion"] = json!(change.revision.to_string());
        lines += &format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n");
    }
    lines
}

fn patch_node(world: &mut World, name: &str, served: &Served, patch: &Value) {
    let mut patched = served.json.clone();
    merge(&mut patched, patch);
    let is_cordoned = patched["spec"]["unschedulable"] == true;
    if is_cordoned && !world.objects().nodes[name].is_cordoned {
        invariants::check_cordon(world, name);
    }
    let node = world.objects_mut().nodes.get_mut(name).expect("the Node");
    node.is_cordoned = is_cordoned;
    node.taints = serde_json::from_value(patched["spec"]["taints"].take()).unwrap_or_default();
    node.annotations =
        serde_json::from_value(patched["metadata"]["annotations"].take()).unwrap_or_default();
}

/// Applies a JSON merge patch.
fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else {
        return target.clone_from(patch);
    };
    for (key, value) in fields {
        if !value.is_null() {
            merge(&mut target[key], value);
        } else if let Some(target) = target.as_object_mut() {
            target.remove(key);
        }
    }
}

fn evict(world: &mut World, name: &str) -> Reply {
    let objects = world.objects();
    if objects.pods[name].is_healthy_replica() && objects.healthy_replicas() <= WEB_MIN_AVAILABLE {
        let message = "Cannot evict pod as it would violate the pod's disruption budget.";
        return status(429, "TooManyRequests", message);
    }
    delete_pod(world, name, false);
    status(201, "", "")
}

/// A pod on a node stays until its kubelet has stopped it, unless the deletion `is_forced`.
fn delete_pod(world: &mut World, name: &str, is_forced: bool) {
    let now = world.timestamp();
    let pods = &mut world.objects_mut().pods;
    match pods.get_mut(name) {
        Some(pod) if pod.node.is_some() && !is_forced => _ = pod.deleted_at.get_or_insert(now),
        _ => drop(pods.remove(name)),
    }
}
