//! What `-v` shows of a real cluster's life, and what it must never show.

use serde_json::Value;

use crate::rig;

/// Collects each run of 20 or more characters that could be part of a key or a token.
fn key_fragments(value: &Value, fragments: &mut Vec<String>) {
    match value {
        Value::String(text) => {
            if let Ok(nested @ Value::Object(_)) = serde_json::from_str(text) {
                return key_fragments(&nested, fragments);
            }
            let words = text.split(|character: char| !character.is_ascii_alphanumeric());
            fragments.extend(words.filter(|word| word.len() >= 20).map(String::from));
        }
        Value::Array(items) => items.iter().for_each(|item| key_fragments(item, fragments)),
        Value::Object(entries) => entries
            .values()
            .for_each(|item| key_fragments(item, fragments)),
        _ => {}
    }
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_highest_level_logs_steps_calls_and_requests_and_never_a_key() {
    let rig = rig("logging");
    let up = rig.windlass("up --isolated --node-count 1 --yes -v 10");
    let log = up.stderr.clone();
    up.ok();
    for line in ["starting a step", "store call", "Kubernetes request"] {
        assert!(log.contains(line), "{line} is not in:\n{log}");
    }

    let mut fragments = Vec::new();
    for entry in std::fs::read_dir(rig.state().join("private")).unwrap() {
        let path = entry.unwrap().path();
        if path.is_file() {
            let document = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
            key_fragments(&document, &mut fragments);
        }
    }
    assert!(fragments.len() > 10, "the keyring was not found");
    let journal = rig
        .on("control-plane-1", "journalctl -u windlass-agent")
        .ok();
    for text in [&log, &journal] {
        assert!(!text.contains("PRIVATE KEY"));
        assert!(!fragments.iter().any(|fragment| text.contains(fragment)));
    }
    rig.windlass("delete cluster --yes").ok();
}
