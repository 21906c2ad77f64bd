//! The three managed services. Every decision that differs between them is a match on [`Service`],
//! with no wildcard.

use std::rc::Rc;

use anyhow::{Context, Result};
use windlass_provider::CloudAccount;
use windlass_spec::{Cluster, Lockfile};
use windlass_terraform::Module;
use windlass_tofu::{Attributes, Part, SpecialTypes};

use crate::inputs::Inputs;
use crate::schema::Schema;
use crate::{aks, eks, gke};

#[derive(Clone)]
pub enum Service {
    Eks {
        /// The client for the AWS account, which finds what the cluster's controllers have created.
        /// It is absent in a build without AWS's SDK.
        account: Option<Rc<dyn CloudAccount>>,
    },
    Gke,
    Aks,
}

impl Service {
    pub(crate) fn schema(&self) -> &'static Schema {
        match self {
            Self::Eks { .. } => &eks::SCHEMA,
            Self::Gke => &gke::SCHEMA,
            Self::Aks => &aks::SCHEMA,
        }
    }

    pub(crate) fn inputs<'a>(
        &self,
        cluster: &'a Cluster,
        lockfile: &'a Lockfile,
        known: Option<&'a Attributes>,
    ) -> Result<Inputs<'a>> {
        let managed = cluster
            .managed()
            .context("the cluster is not a managed one")?;
        Ok(Inputs {
            cluster,
            managed,
            lockfile,
            schema: self.schema(),
            known,
        })
    }

    pub(crate) fn model(&self, inputs: &Inputs) -> Module {
        match self {
            Self::Eks { .. } => eks::model(inputs),
            Self::Gke => gke::model(inputs),
            Self::Aks => aks::model(inputs),
        }
    }

    /// Fails if the cloud would not make the change from what exists, or would break the cluster by
    /// it.
    pub(crate) fn check_change(&self, inputs: &Inputs) -> Result<()> {
        match self {
            Self::Eks { .. } => Ok(()),
            Self::Gke => gke::check_change(inputs),
            Self::Aks => aks::check_change(inputs),
        }
    }

    /// Returns the Terraform types that need special handling: the `parts` that the cloud deletes
    /// together with the cluster, and the `grants` of IAM roles.
    ///
    /// Deleting a pool by itself waits for PodDisruptionBudgets, which can't be met while the whole
    /// cluster is being deleted. So pools are parts, except on EKS, which refuses to delete a
    /// cluster that has node groups.
    pub(crate) fn special_types(&self) -> SpecialTypes {
        match self {
            Self::Eks { .. } => SpecialTypes {
                parts: &[Part {
                    kind: eks::ADDON,
                    of: eks::CLUSTER,
                }],
                grants: &[],
            },
            Self::Gke => SpecialTypes {
                parts: &[Part {
                    kind: gke::POOL,
                    of: gke::CLUSTER,
                }],
                grants: windlass_gce::GRANT_TYPES,
            },
            Self::Aks => SpecialTypes {
                parts: &[Part {
                    kind: aks::POOL,
                    of: aks::CLUSTER,
                }],
                grants: &[],
            },
        }
    }

    /// The account in which load balancers outlive the cluster, unless Windlass deletes them.
    pub(crate) fn load_balancer_account(&self) -> Option<&dyn CloudAccount> {
        match self {
            Self::Eks { account } => account.as_deref(),
            Self::Gke | Self::Aks => None,
        }
    }
}
