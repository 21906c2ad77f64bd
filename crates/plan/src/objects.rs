//! Lists of Kubernetes objects, or of a manifest's documents, in a form that can be compared.

use serde_json::Value;
use windlass_spec::SshKey;

/// Puts each object under the key `Kind/name`, so that a diff names the object rather than its
/// place in the list.
pub fn by_name(objects: &[Value]) -> Value {
    let entries = objects.iter().map(|object| {
        let key = format!("{}/{}", text(&object["kind"]), name(object));
        (key, object.clone())
    });
    Value::Object(entries.collect())
}

/// An SSHCredential may have no name, and then goes by its key's fingerprint.
fn name(object: &Value) -> String {
    let name = &object["metadata"]["name"];
    if name.is_null()
        && let Some(public_key) = object["spec"]["publicKey"].as_str()
        && let Ok(key) = public_key.parse::<SshKey>()
    {
        return key.fingerprint();
    }
    text(name)
}

fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}
