//! Which crate serves each platform. This is the only file of the binary that names a provider's
//! backend.
//!
//! A backend is the object through which operations reach a platform. The [`Boot`] document is what
//! a provider gives each machine, to tell its agent where it is.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value;
use windlass_managed::Service;
use windlass_pki::Kms;
use windlass_protocol::{Boot, CloudMachine};
use windlass_provider::{Backend, CloudAccount, ProviderContext, SnapshotExaminer};
use windlass_spec::{ClusterId, Platform};
use windlass_state::Access;

/// All that the binary needs of a platform's crate.
struct Wiring {
    backend: fn(&ProviderContext) -> Result<Backend>,
    /// What the agent uses on the platform's machines, if it calls a cloud.
    machine: Option<MachineWiring>,
    /// The key service that `spec.keyEncryption.kms` can name.
    kms: Option<KmsConstructor>,
}

/// Both functions get the `cloud` section of the machine's [`Boot`] document.
struct MachineWiring {
    connect: for<'a> fn(&'a ClusterId, &'a Value, &'a Access) -> Connecting<'a>,
    /// Adds what the machine needs to reach the state store.
    prepare_store_access: fn(&Value, &mut Access),
}

type KmsConstructor = fn(&Access) -> Box<dyn Kms>;
type Connecting<'a> = Pin<Box<dyn Future<Output = Result<Arc<dyn CloudMachine>>> + 'a>>;

impl Wiring {
    /// Wires a platform that runs no agent, or whose agents call no cloud.
    const fn backend_only(backend: fn(&ProviderContext) -> Result<Backend>) -> Self {
        Self {
            backend,
            machine: None,
            kms: None,
        }
    }
}

/// Fails if this binary was built without the platform.
fn wiring(platform: Platform) -> Result<Wiring> {
    Ok(match platform {
        Platform::Local => Wiring::backend_only(local_backend),
        Platform::Metal => Wiring::backend_only(|context| {
            Ok(windlass_metal::backend(context, snapshot_examiner(context)))
        }),
        #[cfg(feature = "aws")]
        Platform::Aws => AWS,
        #[cfg(not(feature = "aws"))]
        Platform::Aws => anyhow::bail!(
            "this Windlass was built without AWS support; build it without --no-default-features"
        ),
        Platform::Gce => GCE,
        Platform::Eks => Wiring::backend_only(|context| {
            let account = eks_account(context);
            Ok(windlass_managed::backend(context, Service::Eks { account }))
        }),
        Platform::Gke => {
            Wiring::backend_only(|context| Ok(windlass_managed::backend(context, Service::Gke)))
        }
        Platform::Aks => {
            Wiring::backend_only(|context| Ok(windlass_managed::backend(context, Service::Aks)))
        }
    })
}

#[cfg(feature = "aws")]
const AWS: Wiring = Wiring {
    backend: |context| Ok(windlass_aws::backend(context, snapshot_examiner(context))),
    machine: Some(MachineWiring {
        connect: |cluster, settings, _| {
            Box::pin(async move {
                let machine = windlass_aws::Machine::connect(cluster, settings).await?;
                Ok(Arc::new(machine) as Arc<dyn CloudMachine>)
            })
        },
        // An EC2 instance has no region in its environment, and must look for its buckets in its
        // own partition.
        prepare_store_access: |settings, access| {
            if let Some(region) = settings["region"].as_str() {
                access
                    .variables
                    .entry("AWS_REGION".into())
                    .or_insert(region.into());
            }
        },
    }),
    kms: Some(|_| Box::new(windlass_aws::Kms)),
};

const GCE: Wiring = Wiring {
    backend: |context| Ok(windlass_gce::backend(context, snapshot_examiner(context))),
    machine: Some(MachineWiring {
        connect: |cluster, settings, access| {
            Box::pin(async move {
                let machine = windlass_gce::Machine::connect(cluster, settings, access).await?;
                Ok(Arc::new(machine) as Arc<dyn CloudMachine>)
            })
        },
        prepare_store_access: |_, _| {},
    }),
    kms: Some(|access| Box::new(windlass_gce::Kms(access.clone()))),
};

#[cfg(target_os = "linux")]
fn local_backend(context: &ProviderContext) -> Result<Backend> {
    Ok(windlass_local::backend(context))
}

#[cfg(not(target_os = "linux"))]
fn local_backend(context: &ProviderContext) -> Result<Backend> {
    anyhow::bail!(
        "cluster {} is local, and local clusters need a Linux host",
        context.name
    )
}

/// The backups of any platform are checked by a scratch etcd in a container on this host, which
/// needs Linux.
#[cfg(target_os = "linux")]
fn snapshot_examiner(context: &ProviderContext) -> Option<Rc<dyn SnapshotExaminer>> {
    Some(windlass_local::snapshot_examiner(context))
}

#[cfg(not(target_os = "linux"))]
fn snapshot_examiner(_: &ProviderContext) -> Option<Rc<dyn SnapshotExaminer>> {
    None
}

#[cfg(feature = "aws")]
fn eks_account(context: &ProviderContext) -> Option<Rc<dyn CloudAccount>> {
    Some(windlass_aws::eks_account(context))
}

#[cfg(not(feature = "aws"))]
fn eks_account(_: &ProviderContext) -> Option<Rc<dyn CloudAccount>> {
    None
}

pub fn backend(platform: Platform, context: &ProviderContext) -> Result<Backend> {
    (wiring(platform)?.backend)(context)
}

/// The wiring for the cloud that a [`Boot`] document's `cloud` section names.
fn machine_wiring(settings: &Value) -> Result<MachineWiring> {
    let name = &settings["name"];
    let unknown =
        || format!("the boot document names the cloud {name}, on which this agent can't run");
    let platform = name
        .as_str()
        .and_then(Platform::named)
        .with_context(unknown)?;
    wiring(platform)?.machine.with_context(unknown)
}

/// Extends `access` with what this agent's machine needs to reach the state store.
pub fn access_of_machine(boot: &Boot, mut access: Access) -> Result<Access> {
    if let Some(settings) = &boot.cloud {
        (machine_wiring(settings)?.prepare_store_access)(settings, &mut access);
    }
    Ok(access)
}

/// Connects to the cloud that this agent's machine is in, if any.
pub async fn cloud_of(boot: &Boot, access: &Access) -> Result<Option<Arc<dyn CloudMachine>>> {
    let Some(settings) = &boot.cloud else {
        return Ok(None);
    };
    let connect = machine_wiring(settings)?.connect;
    connect(&boot.cluster_id, settings, access).await.map(Some)
}

/// Passes each request to the key service of the cloud that has the key.
pub struct KeyServices(pub Access);

impl KeyServices {
    fn of(&self, key: &str) -> Result<Box<dyn Kms>, windlass_hint::Hinted> {
        let unknown = || {
            windlass_hint::hinted(
                format!("{key:?} does not name a key in AWS KMS or in Google Cloud KMS"),
                "set spec.keyEncryption.kms to the key's ARN or its full resource name",
            )
        };
        let platform = Platform::of_kms_key(key).ok_or_else(unknown)?;
        let wiring = wiring(platform)
            .map_err(|error| windlass_protocol::Explanation::of(&error).into_hinted())?;
        let connect = wiring.kms.ok_or_else(unknown)?;
        Ok(connect(&self.0))
    }
}

#[async_trait::async_trait]
impl Kms for KeyServices {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, windlass_hint::Hinted> {
        self.of(key)?.wrap(key, plain).await
    }

    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, windlass_hint::Hinted> {
        self.of(key)?.unwrap(key, wrapped).await
    }
}
