//! What the `windlass` binary needs of this crate.

use std::sync::Arc;

use windlass_protocol::CloudMachine;
use windlass_provider::{AgentDriver, PlatformDriver};

use crate::agent::Machine;
use crate::backend::backend;
use crate::kms::Kms;

pub const DRIVER: PlatformDriver = PlatformDriver {
    backend: |context, shared| Ok(backend(context, (shared.snapshot_examiner)(context))),
    agent: Some(AgentDriver {
        connect: |cluster, settings, access| {
            Box::pin(async move {
                let machine = Machine::connect(cluster, settings, access).await?;
                Ok(Arc::new(machine) as Arc<dyn CloudMachine>)
            })
        },
        // The store's client gets its credentials from the metadata server, and needs no region.
        prepare_store_access: |_, _| {},
    }),
    kms: Some(|access| Box::new(Kms(access.clone()))),
};
