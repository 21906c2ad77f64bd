//! Exporting a cluster into the operator's kubeconfig must never lose or change other entries.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windlass_pki::kubeconfig::{ADMIN_USER, Endpoint, Kubeconfigs, User};
use windlass_pki::{CertificateAuthority, Credential, Profile};

const THEIRS: &str = "
current-context: prod
preferences: {colors: true}
clusters: [{name: prod, cluster: {server: 'https://prod.test', certificate-authority-data: cHJvZA==}}]
contexts:
- {name: prod, context: {cluster: prod, user: sso}}
- {name: dev, context: {cluster: dev, user: sso, namespace: team}}
users: [{name: sso, user: {exec: {command: login, args: ['--port', '8000', 'yes', '1.10']}}}]
";

fn cluster(name: &str) -> (Endpoint, Credential) {
    let now = Timestamp::now();
    let ca = CertificateAuthority::generate("test", now).unwrap();
    let admin = ca
        .issue(
            &Profile::client(ADMIN_USER, None),
            now,
            SignedDuration::from_hours(90),
        )
        .unwrap();
    let server = "https://127.0.0.1:20000".into();
    (
        Endpoint {
            tls_name: None,
            former_cas: String::new(),
            name: name.parse().unwrap(),
            server,
            ca_bundle: ca.certificate,
        },
        admin,
    )
}

fn scratch(text: impl AsRef<[u8]>) -> (tempfile::TempDir, std::path::PathBuf, Kubeconfigs) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config");
    fs::write(&path, text).unwrap();
    (folder, path.clone(), Kubeconfigs::new(path, Vec::new()))
}

fn read(path: &Path) -> Value {
    windlass_spec::yaml::go::first_document(&fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
fn a_chosen_user_a_namespace_and_the_current_context_stay() {
    let (_folder, path, files) = scratch(THEIRS);
    let before = read(&path);
    let (endpoint, admin) = cluster("dev");
    for user in [
        User::Untouched,
        User::AdminIfNeeded(admin.clone(), Timestamp::now()),
    ] {
        files.export(&endpoint, &user).unwrap();
        let after = read(&path);
        for key in ["current-context", "preferences", "contexts", "users"] {
            assert_eq!(after[key], before[key]);
        }
    }
    files.export(&endpoint, &User::Admin(admin)).unwrap();
    let context = &read(&path)["contexts"][1]["context"];
    assert!(context["user"] == "dev" && context["namespace"] == "team");
}

#[test]
fn export_then_remove_leaves_the_other_entries() {
    let (_folder, path, files) = scratch(THEIRS);
    let mut expected = read(&path);
    let (endpoint, admin) = cluster("new");
    assert!(
        files
            .export(&endpoint, &User::Admin(admin))
            .unwrap()
            .is_current
    );
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );

    assert!(
        files
            .remove(
                &endpoint.name,
                "the authority of another cluster with this name"
            )
            .is_empty()
    );
    assert_eq!(read(&path)["current-context"], "new");
    let broken = path.with_added_extension("broken");
    fs::write(&broken, "[").unwrap();
    assert_eq!(
        Kubeconfigs::new(broken, vec![path.clone()])
            .remove(&endpoint.name, &endpoint.ca_bundle)
            .len(),
        1
    );
    expected["current-context"] = "".into();
    assert_eq!(read(&path), expected);
}

#[test]
fn an_admin_is_renewed_only_when_it_is_due() {
    let (_folder, path, files) = scratch("");
    let (endpoint, first) = cluster("dev");
    let (_, second) = cluster("dev");
    files
        .export(&endpoint, &User::AdminIfNeeded(first, Timestamp::now()))
        .unwrap();
    let before = read(&path);
    files
        .export(
            &endpoint,
            &User::AdminIfNeeded(second.clone(), Timestamp::now()),
        )
        .unwrap();
    assert_eq!(read(&path), before);
    files
        .export(
            &endpoint,
            &User::AdminIfNeeded(second, Timestamp::now() + SignedDuration::from_hours(80)),
        )
        .unwrap();
    assert_ne!(read(&path), before);
}

#[test]
fn an_expired_admin_is_reported_and_is_replaced_when_one_is_needed() {
    let (_folder, _path, files) = scratch("");
    let (mut endpoint, _) = cluster("dev");
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    let hours = SignedDuration::from_hours;
    let ca = CertificateAuthority::generate("test", now - hours(48)).unwrap();
    endpoint.ca_bundle.clone_from(&ca.certificate);
    let admin = |issued| {
        ca.issue(&Profile::client(ADMIN_USER, None), issued, hours(18))
            .unwrap()
    };
    let expiry = |user| files.export(&endpoint, &user).unwrap().admin_expiry;

    assert_eq!(expiry(User::Untouched), None);
    assert_eq!(
        expiry(User::Admin(admin(now - hours(20)))),
        Some(now - hours(2))
    );
    assert_eq!(expiry(User::Untouched), Some(now - hours(2)));
    assert_eq!(
        expiry(User::AdminIfNeeded(admin(now), now)),
        Some(now + hours(18))
    );
    assert_eq!(expiry(User::Plugin(Vec::new())), None);
}

#[test]
fn refusals_leave_the_file_as_it_was() {
    let named = User::Named("nobody".into());
    let k3s = "{clusters: [{name: dev, cluster: {server: 'https://127.0.0.1:6443'}}],
                contexts: [{name: dev, context: {cluster: dev, user: dev}}], users: [{name: dev, user: {token: t}}]}";
    let cases = [
        (
            k3s,
            "dev",
            User::Untouched,
            "another cluster, at https://127.0.0.1:6443",
        ),
        (
            "contexts: [{name: dev, context: {cluster: prod}}]",
            "dev",
            User::Untouched,
            "for another cluster, \"prod\"",
        ),
        (
            THEIRS,
            "sso",
            User::Admin(cluster("sso").1),
            "a user \"sso\" that Windlass did not create",
        ),
        (
            THEIRS,
            "prod",
            User::Untouched,
            "another cluster, at https://prod.test",
        ),
        (THEIRS, "dev", named, "no user \"nobody\""),
        (
            "users: [{client-key-data: SECRET\n",
            "dev",
            User::Untouched,
            "is not a kubeconfig",
        ),
    ];
    for (text, name, user, message) in cases {
        let (_folder, path, files) = scratch(text);
        let error = files
            .export(&cluster(name).0, &user)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(message) && !error.contains("SECRET"),
            "{error}"
        );
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
}

#[test]
fn entries_go_to_the_listed_file_that_has_them_and_through_links() {
    let (folder, theirs, _) = scratch(THEIRS);
    let first = folder.path().join("first");
    let link = folder.path().join("link");
    fs::write(&first, "# empty\n").unwrap();
    symlink(&theirs, &link).unwrap();
    Kubeconfigs::new(first.clone(), vec![link.clone()])
        .export(&cluster("dev").0, &User::Untouched)
        .unwrap();
    assert_eq!(fs::read_to_string(first).unwrap(), "# empty\n");
    assert!(link.is_symlink() && read(&theirs)["clusters"][1]["name"] == "dev");
}

#[test]
fn racing_writers_lose_nothing_even_after_one_was_killed() {
    let (folder, path, files) = scratch("");
    fs::write(folder.path().join("config.lock"), "windlass\n").unwrap();
    std::thread::scope(|scope| {
        for number in 0..8 {
            let files = &files;
            let (endpoint, admin) = cluster(&format!("c{number}"));
            scope.spawn(move || files.export(&endpoint, &User::Admin(admin)).unwrap());
        }
    });
    assert_eq!(read(&path)["users"].as_array().unwrap().len(), 8);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(to_bytes)
        .collect()
}

/// The text of a kubeconfig after the cluster `new` was exported into it, and its first document.
fn after_export(contents: impl AsRef<[u8]>) -> (String, Value) {
    let (_folder, path, files) = scratch(contents);
    let (endpoint, admin) = cluster("new");
    files.export(&endpoint, &User::Admin(admin)).unwrap();
    (fs::read_to_string(&path).unwrap(), read(&path))
}

#[test]
fn every_form_that_kubectl_reads_keeps_its_entries() {
    let expected = windlass_spec::yaml::go::first_document(THEIRS).unwrap();
    let texts = [
        format!("{THEIRS}---\n"),
        format!("{THEIRS}---"),
        format!("{THEIRS}...\n"),
        format!("---{THEIRS}"),
        format!("%YAML 1.1\n# Generated.\n--- # The only one.{THEIRS}--- \n\n---\n"),
        format!("{THEIRS}current-context: prod\n"),
        format!("\u{feff}{THEIRS}"),
        format!("\u{feff}{THEIRS}\u{feff}current-context: prod\n"),
        format!("{THEIRS}---\n").replace('\n', "\r\n"),
        THEIRS.replace('\n', "\r"),
        expected.to_string(),
        format!("{expected:#}").replace("  ", "\t"),
    ];
    let from_powershell = [u16::to_le_bytes, u16::to_be_bytes]
        .map(|order| utf16(&THEIRS.replace('\n', "\r\n"), order));
    for contents in texts
        .map(String::into_bytes)
        .into_iter()
        .chain(from_powershell)
    {
        let (text, mut config) = after_export(&contents);
        for list in ["clusters", "contexts", "users"] {
            assert_eq!(
                config[list].as_array_mut().unwrap().pop().unwrap()["name"],
                "new"
            );
        }
        config["current-context"] = "prod".into();
        assert_eq!(config, expected, "{text}");
    }
}

#[test]
fn every_form_of_an_empty_kubeconfig_gets_the_entries() {
    for text in [
        "",
        "\n",
        "\u{feff}",
        "---\n",
        "---\n---\n",
        "null\n",
        "{}",
        "# Empty.",
        "clusters: null\nusers:\n",
    ] {
        let (_, config) = after_export(text);
        assert_eq!(config["clusters"][0]["name"], "new", "{text:?}");
        assert_eq!(config["users"][0]["name"], "new", "{text:?}");
    }
}

#[test]
fn what_kubectl_ignores_outlasts_a_rewrite() {
    for later in [
        "---\nusers: [{name: new, user: {token: KEPT}}]  # Spare.\n",
        "--- [{ not YAML\n",
    ] {
        let (text, config) = after_export(format!("{THEIRS}{later}"));
        assert!(text.ends_with(later), "{text}");
        assert_eq!(config["users"][1]["name"], "new");
    }

    let (text, config) = after_export(format!(
        "users: [{{name: hidden, user: {{token: KEPT}}}}]{THEIRS}"
    ));
    assert!(
        text.lines()
            .any(|line| line.starts_with('#') && line.contains("token: KEPT")),
        "{text}"
    );
    assert_eq!(config["users"][0]["name"], "sso");
}

#[test]
fn comments_stay_with_their_entries() {
    let (_folder, path, files) = scratch("# My clusters.\nkind: Config\n");
    let (endpoint, admin) = cluster("new");
    files.export(&endpoint, &User::Admin(admin)).unwrap();
    let exported = fs::read_to_string(&path)
        .unwrap()
        .replace("current-context: new\n", "");
    let theirs = "# Ask before use.\n- name: root\n  user:\n    # token: OLD\n    token: NEW # From May.\n# The end.\n";
    fs::write(&path, exported + theirs).unwrap();
    assert!(files.remove(&endpoint.name, &endpoint.ca_bundle).is_empty());
    let expected = "\
# My clusters.
kind: Config
clusters: []
contexts: []
users:
# Ask before use.
- name: root
  user:
    # token: OLD
    # From May.
    token: NEW
# The end.
";
    assert_eq!(fs::read_to_string(&path).unwrap(), expected);
}

#[test]
fn values_mean_the_same_to_kubectl_after_a_rewrite() {
    let texts = json!([
        "y",
        "N",
        "on",
        "~",
        "",
        "null",
        "0123",
        "089",
        "1_000",
        "1__0",
        "0x1F",
        "0X1f",
        "0o17",
        "0b1",
        "-0b1",
        "+1",
        "1e3",
        "1.10",
        "1.",
        ".5",
        ".inf",
        "<<",
        "---",
        "a\n---\n# b\n",
        " padded ",
        "é\u{85}\u{2028}",
        "long text ".repeat(30)
    ]);
    let others = "[yes, off, 0755, 1_000, 1.10, tRue, 2020-01-01, !!binary aGk=, !!str 1, {<<: {a: 1}, b: 2}]";
    let (text, config) = after_export(format!("texts: {texts}\nothers: {others}\n"));
    assert_eq!(config["texts"], texts, "{text}");
    assert_eq!(
        config["others"],
        json!([true, false, 493, 1000, 1.1, "tRue", "2020-01-01", "hi", "1", { "a": 1, "b": 2 }])
    );
}

#[test]
fn bytes_that_are_not_text_are_refused_rather_than_replaced() {
    let contents = b"users: [{name: a, user: {password: caf\xe9}}]";
    let (_folder, path, files) = scratch(contents);
    let error = files
        .export(&cluster("dev").0, &User::Untouched)
        .unwrap_err()
        .to_string();
    assert!(error.contains("is not UTF-8 or UTF-16 text"), "{error}");
    assert_eq!(fs::read(path).unwrap(), contents);
}
