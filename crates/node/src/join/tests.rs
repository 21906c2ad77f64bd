//! The real service and client, over TLS on loopback.

use jiff::{SignedDuration, Timestamp};
use windlass_pki::{Authority, Credential, Facts, JoinToken, PrivateKey, Profile, node_lifetime};
use windlass_spec::{Architecture, Lock, MachineTraits, NodeConfig, Role, Shape, catalog};
use windlass_state::Prefix;
use windlass_state::documents::{self, Admission, Publication, Standing, discovery};

use super::*;
use crate::credentials::NODE_CREDENTIALS;

fn cluster_id() -> ClusterId {
    ClusterId::from_random([1; 8])
}

pub(crate) fn config(role: Role) -> NodeConfig {
    config_with(role, "{}")
}

/// `fields` is YAML for the cluster's `spec`.
pub(crate) fn config_with(role: Role, fields: &str) -> NodeConfig {
    let mut values = Shape::default()
        .generate(&"dev".parse().unwrap(), "local")
        .unwrap()
        .values();
    values[0]["spec"] = windlass_spec::yaml::from_str(fields).unwrap();
    values[0]["spec"]["cloudProvider"] = "local".into();
    let (cluster, _) = windlass_spec::Manifest::from_values("test", &values)
        .unwrap()
        .resolve(None)
        .unwrap();
    let assets = catalog::assets(
        &cluster.kubernetes_version,
        &cluster.assets,
        Architecture::Amd64,
    )
    .unwrap();
    let lock = Lock::new(
        &cluster,
        cluster_id(),
        Architecture::Amd64,
        assets,
        ("127.0.0.1".into(), 1),
    );
    let group = cluster
        .groups
        .iter()
        .find(|group| group.role == role)
        .unwrap();
    NodeConfig::new(&cluster, group, &lock, MachineTraits::default(), &[].into())
}

struct Rig {
    _folder: tempfile::TempDir,
    state: Prefix,
    authority: Authority,
    port: u16,
}

impl Rig {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let state = Prefix::in_folder(folder.path());
        for config in [config(Role::Node), config(Role::ControlPlane)] {
            state
                .create_once(&documents::node_config(&config.revision()), &config)
                .await
                .unwrap();
        }
        let revision = config(Role::Node).revision();
        let publication = Publication {
            held: [].into(),
            held_addons: None,
            proposal: None,
            agents: [].into(),
            upkeep: Default::default(),
            groups: [("nodes".into(), revision.clone())].into(),
            pins: [].into(),
            addons: revision,
        };
        state
            .create_once(&documents::publication(), &publication)
            .await
            .unwrap();
        let servers = [("a".into(), Ipv4Addr::LOCALHOST)].into();
        state
            .discovery()
            .create_once(&discovery::control_planes(), &servers)
            .await
            .unwrap();

        let authority = Authority::generate("test", Timestamp::now()).unwrap();
        let profile = Profile::server(SERVER_NAME, vec![SERVER_NAME.into()]);
        let credential = authority
            .issue(&profile, Timestamp::now(), node_lifetime(None))
            .unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = Server {
            backups: None,
            gate: Self::gate(&state, &authority),
            trusted: authority.certificate.clone(),
            view: tokio::sync::watch::channel(View {
                routes: Some([].into()),
                ..View::default()
            })
            .1,
            registrar: crate::control_plane::registration::Registrar {
                api: crate::api::client(
                    &format!("https://127.0.0.1:{port}"),
                    &authority.certificate,
                    &credential,
                )
                .unwrap(),
                deleted: Default::default(),
            },
            running_agent: tokio::sync::watch::channel(None).1,
        };
        tokio::spawn(async move { server.serve(listener, &credential).await });
        Self {
            _folder: folder,
            state,
            authority,
            port,
        }
    }

    fn gate(state: &Prefix, authority: &Authority) -> Gate {
        let nodes = "127.0.0.0/8".parse().unwrap();
        Gate {
            cluster_id: cluster_id(),
            state: state.clone(),
            handed: crate::control_plane::handed::Handed {
                prefix: state.clone(),
                kms: None,
            },
            cloud: None,
            authority: authority.clone(),
            nodes,
        }
    }

    async fn invite(&self, name: &str, hours: i64) -> JoinToken {
        let (token, until) = (
            JoinToken::generate(),
            Timestamp::now() + SignedDuration::from_hours(hours),
        );
        let admission = Admission::new(
            "nodes",
            Role::Node,
            Standing::Invited {
                token: token.clone(),
                until,
            },
        );
        self.state
            .update(&documents::admission(name), |_| Some(admission.clone()))
            .await
            .unwrap();
        token
    }

    fn client(&self, credential: Option<Credential>) -> Client {
        Client::new(
            &self.state.discovery(),
            &self.authority.certificate,
            credential,
            self.port,
        )
    }

    async fn join(&self, request: &JoinRequest) -> Result<Grant, String> {
        self.client(None)
            .call("join", request)
            .await
            .map_err(|error| format!("{error:#}"))
    }
}

fn request(name: &str, token: &JoinToken, key: &PrivateKey) -> JoinRequest {
    let keys = NODE_CREDENTIALS
        .map(|credential| (credential.to_owned(), key.public().unwrap()))
        .into();
    let claim = Claim {
        cluster_id: cluster_id(),
        name: name.into(),
        keys,
    };
    JoinRequest {
        proof: Proof::Token {
            signature: token.sign(&claim.message()),
        },
        claim,
    }
}

fn key() -> PrivateKey {
    PrivateKey::generate().unwrap()
}

#[tokio::test]
async fn a_token_works_once() {
    let rig = Rig::start().await;
    let token = rig.invite("nodes-1", 1).await;
    let (first, second) = (
        request("nodes-1", &token, &key()),
        request("nodes-1", &token, &key()),
    );
    let (one, other) = tokio::join!(rig.join(&first), rig.join(&second));
    let (winner, grant, refusal) = if let Ok(grant) = one {
        (first, grant, other)
    } else {
        (second, other.unwrap(), one)
    };
    assert!(refusal.unwrap_err().contains("used already"));
    assert_eq!(
        Facts::from_pem(&grant.certificates["kubelet"])
            .unwrap()
            .common_name,
        "system:node:nodes-1"
    );
    assert_eq!(grant.config.parse().unwrap(), config(Role::Node));
    assert!(
        rig.join(&winner).await.is_ok(),
        "a node whose answer was lost must be able to ask again"
    );
}

#[tokio::test]
async fn a_token_works_for_its_own_name_cluster_and_keys_only() {
    let rig = Rig::start().await;
    let (token, _, expired) = (
        rig.invite("nodes-1", 1).await,
        rig.invite("nodes-2", 1).await,
        rig.invite("nodes-3", -1).await,
    );
    let mut swapped_key = request("nodes-1", &token, &key());
    swapped_key
        .claim
        .keys
        .insert("kubelet".into(), key().public().unwrap());
    let mut other_cluster = request("nodes-1", &token, &key());
    other_cluster.claim.cluster_id = ClusterId::from_random([2; 8]);
    let cases = [
        (
            request("nodes-2", &token, &key()),
            "not valid for this name",
        ),
        (
            request("nodes-9", &token, &key()),
            "not valid for this name",
        ),
        (
            request("../admissions/nodes-1", &token, &key()),
            "not valid for this name",
        ),
        (request("nodes-3", &expired, &key()), "expired"),
        (swapped_key, "not valid"),
        (other_cluster, "another cluster"),
    ];
    for (request, reason) in cases {
        assert!(
            rig.join(&request).await.unwrap_err().contains(reason),
            "{reason}"
        );
    }
    assert!(
        rig.join(&request("nodes-1", &token, &key())).await.is_ok(),
        "refusals must not spend the token"
    );
}

#[tokio::test]
async fn a_node_renews_by_certificate_until_it_is_replaced() {
    let rig = Rig::start().await;
    let key = key();
    let grant = rig
        .join(&request("nodes-1", &rig.invite("nodes-1", 1).await, &key))
        .await
        .unwrap();
    let client = |credential: &str| {
        rig.client(Some(Credential {
            certificate: grant.certificates[credential].clone(),
            key: key.clone(),
        }))
    };
    let renew = async |client: Client| client.call::<Certificates>("renew", &()).await;

    let renewed = renew(client("kubelet")).await.unwrap();
    assert_eq!(
        Facts::from_pem(&renewed["kubelet-server"])
            .unwrap()
            .addresses,
        [Ipv4Addr::LOCALHOST]
    );
    assert!(renew(rig.client(None)).await.unwrap_err().is::<Refused>());
    assert!(
        renew(client("kube-proxy"))
            .await
            .unwrap_err()
            .is::<Refused>()
    );
    let gate = Rig::gate(&rig.state, &rig.authority);
    let node = gate
        .recognise(Facts::from_pem(&renewed["kubelet"]).ok().as_ref())
        .await
        .unwrap();
    assert_eq!(
        gate.config_of(&node, None).await.unwrap().parse().unwrap(),
        config(Role::Node)
    );
    let api_service = config(Role::Node).network.api_service();
    assert!(
        gate.renew(&node, api_service, Timestamp::now())
            .await
            .unwrap_err()
            .is::<Refused>()
    );

    rig.join(&request(
        "nodes-1",
        &rig.invite("nodes-1", 1).await,
        &self::key(),
    ))
    .await
    .unwrap();
    assert!(renew(client("kubelet")).await.unwrap_err().is::<Refused>());
}

#[tokio::test]
async fn a_node_joins_again_by_its_own_admitted_key_only() {
    let (rig, own) = (Rig::start().await, key());
    let token = rig.invite("nodes-1", 1).await;
    let rejoin = async |name: &str, claimed: &PrivateKey, signer: &PrivateKey| {
        let claim = request(name, &token, claimed).claim;
        let proof = Proof::Key {
            signature: signer.sign(&claim.message()).unwrap(),
        };
        rig.client(None)
            .call::<Certificates>("rejoin", &JoinRequest { claim, proof })
            .await
            .is_ok()
    };
    assert!(!rejoin("nodes-1", &own, &own).await);
    rig.join(&request("nodes-1", &token, &own)).await.unwrap();
    let other = key();
    assert!(rejoin("nodes-1", &own, &own).await);
    assert!(
        !rejoin("nodes-1", &own, &other).await
            && !rejoin("nodes-1", &other, &other).await
            && !rejoin("nodes-2", &own, &own).await
    );
    rig.invite("nodes-1", 1).await;
    assert!(
        !rejoin("nodes-1", &own, &own).await,
        "a machine that was replaced must stay out"
    );
}

#[tokio::test]
async fn a_config_from_a_newer_windlass_is_passed_on_whole_under_its_published_revision() {
    let rig = Rig::start().await;
    let mut newer = serde_json::json!(config(Role::Node));
    newer["newField"] = "a".into();
    newer["network"]["newNestedField"] = "b".into();
    newer["network"]["provider"] = "a network that this version does not know".into();
    newer["secrets"]["newSecret"] = "0123456789abcdef".into();
    let revision = Revision::of(&newer);
    rig.state
        .create_once(&documents::node_config_as_published(&revision), &newer)
        .await
        .unwrap();
    let publish = |found: Option<Publication>| {
        Some(Publication {
            groups: [("nodes".into(), revision.clone())].into(),
            ..found?
        })
    };
    rig.state
        .update(&documents::publication(), publish)
        .await
        .unwrap();

    let grant = rig
        .join(&request("nodes-1", &rig.invite("nodes-1", 1).await, &key()))
        .await
        .unwrap();
    assert_eq!(serde_json::json!(grant.config), newer);
    assert_eq!(grant.config.revision(), revision);
    assert_eq!(
        rig.state
            .require(&documents::admission("nodes-1"))
            .await
            .unwrap()
            .granted,
        Some(revision)
    );
}

#[test]
fn a_published_config_says_whether_a_cloud_controller_initialises_the_node() {
    let mut config = config(Role::Node);
    assert!(!PublishedConfig::from(&config).has_external_cloud_provider());
    let kubelet = config
        .settings
        .components
        .entry("kubelet".into())
        .or_default();
    kubelet
        .flags
        .insert("cloud-provider".into(), "external".into());
    assert!(PublishedConfig::from(&config).has_external_cloud_provider());
}
