use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use windlass_pki::kubeconfig::{ADMIN_USER, Endpoint, Kubeconfigs, User};
use windlass_pki::{Authority, Credential, Profile};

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
    let authority = Authority::generate("test", now).unwrap();
    let admin = authority.issue(&Profile::client(ADMIN_USER, None), now, SignedDuration::from_hours(90)).unwrap();
    let server = "https://127.0.0.1:20000".into();
    (
        Endpoint {
            tls_name: None,
            former: String::new(),
            name: name.parse().unwrap(),
            server,
            authority: authority.certificate,
        },
        admin,
    )
}

fn scratch(text: &str) -> (tempfile::TempDir, std::path::PathBuf, Kubeconfigs) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config");
    fs::write(&path, text).unwrap();
    (folder, path.clone(), Kubeconfigs::new(path, Vec::new()))
}

fn read(path: &Path) -> Value {
    windlass_spec::yaml::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
fn a_chosen_user_a_namespace_and_the_current_context_stay() {
    let (_folder, path, files) = scratch(THEIRS);
    let before = read(&path);
    let (endpoint, admin) = cluster("dev");
    for user in [User::Untouched, User::AdminIfNeeded(admin.clone(), Timestamp::now())] {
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
    assert!(files.export(&endpoint, &User::Admin(admin)).unwrap().is_current);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    assert!(files.remove(&endpoint.name, "the authority of another cluster with this name").is_empty());
    assert_eq!(read(&path)["current-context"], "new");
    let broken = path.with_added_extension("broken");
    fs::write(&broken, "[").unwrap();
    assert_eq!(Kubeconfigs::new(broken, vec![path.clone()]).remove(&endpoint.name, &endpoint.authority).len(), 1);
    expected["current-context"] = "".into();
    assert_eq!(read(&path), expected);
}

#[test]
fn an_admin_is_renewed_only_when_it_is_due() {
    let (_folder, path, files) = scratch("");
    let ((endpoint, first), (_, second)) = (cluster("dev"), cluster("dev"));
    files.export(&endpoint, &User::AdminIfNeeded(first, Timestamp::now())).unwrap();
    let before = read(&path);
    files.export(&endpoint, &User::AdminIfNeeded(second.clone(), Timestamp::now())).unwrap();
    assert_eq!(read(&path), before);
    files.export(&endpoint, &User::AdminIfNeeded(second, Timestamp::now() + SignedDuration::from_hours(80))).unwrap();
    assert_ne!(read(&path), before);
}

#[test]
fn refusals_leave_the_file_as_it_was() {
    let named = User::Named("nobody".into());
    let k3s = "{clusters: [{name: dev, cluster: {server: 'https://127.0.0.1:6443'}}],
                contexts: [{name: dev, context: {cluster: dev, user: dev}}], users: [{name: dev, user: {token: t}}]}";
    let cases = [
        (k3s, "dev", User::Untouched, "another cluster, at https://127.0.0.1:6443"),
        ("contexts: [{name: dev, context: {cluster: prod}}]", "dev", User::Untouched, "for another cluster, \"prod\""),
        (THEIRS, "sso", User::Admin(cluster("sso").1), "a user \"sso\" that Windlass did not make"),
        (THEIRS, "prod", User::Untouched, "another cluster, at https://prod.test"),
        (THEIRS, "dev", named, "no user \"nobody\""),
        ("users: [{client-key-data: SECRET\n", "dev", User::Untouched, "is not a kubeconfig"),
    ];
    for (text, name, user, message) in cases {
        let (_folder, path, files) = scratch(text);
        let error = files.export(&cluster(name).0, &user).unwrap_err().to_string();
        assert!(error.contains(message) && !error.contains("SECRET"), "{error}");
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
}

#[test]
fn entries_go_to_the_listed_file_that_has_them_and_through_links() {
    let (folder, theirs, _) = scratch(THEIRS);
    let (first, link) = (folder.path().join("first"), folder.path().join("link"));
    fs::write(&first, "# empty\n").unwrap();
    symlink(&theirs, &link).unwrap();
    Kubeconfigs::new(first.clone(), vec![link.clone()]).export(&cluster("dev").0, &User::Untouched).unwrap();
    assert_eq!(fs::read_to_string(first).unwrap(), "# empty\n");
    assert!(link.is_symlink() && read(&theirs)["clusters"][1]["name"] == "dev");
}

#[test]
fn racing_writers_lose_nothing_even_after_one_was_killed() {
    let (folder, path, files) = scratch("");
    fs::write(folder.path().join("config.lock"), "windlass\n").unwrap();
    std::thread::scope(|scope| {
        for number in 0..8 {
            let (files, (endpoint, admin)) = (&files, cluster(&format!("c{number}")));
            scope.spawn(move || files.export(&endpoint, &User::Admin(admin)).unwrap());
        }
    });
    assert_eq!(read(&path)["users"].as_array().unwrap().len(), 8);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
