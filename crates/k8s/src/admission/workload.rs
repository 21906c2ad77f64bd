//! A pod's controller, and a dry run of the request by which it would replace the pod.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::core::Selector;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::refusal::Refusal;
use crate::error::Error;
use crate::list::list_where;
use crate::pods::{controller, has_ended, is_terminating, namespace};
use crate::request::{call_if_found, call_within};

/// A webhook may take 30 s to time out, and only then does the API server name it.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(40);

/// Kubernetes' own controllers of pods: the API group, the kind, and the service account that
/// creates the pods.
const CONTROLLERS: [(&str, &str, &str); 5] = [
    ("apps", "ReplicaSet", "replicaset-controller"),
    ("apps", "StatefulSet", "statefulset-controller"),
    ("apps", "DaemonSet", "daemon-set-controller"),
    ("batch", "Job", "job-controller"),
    ("", "ReplicationController", "replication-controller"),
];

/// The controller that owns a pod, such as a ReplicaSet.
pub struct Workload<'a> {
    client: &'a kube::Client,
    pod: &'a Pod,
    owner: &'a OwnerReference,
    /// This is absent if the controller is an operator's custom resource.
    built_in: Option<BuiltInController>,
}

struct BuiltInController {
    object: Value,
    service_account: &'static str,
}

impl std::fmt::Display for Workload<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {}/{}",
            self.owner.kind,
            namespace(self.pod),
            self.owner.name
        )
    }
}

impl<'a> Workload<'a> {
    /// Looks up the pod's controller. Returns `None` if nothing will try to replace the pod.
    pub async fn of(client: &'a kube::Client, pod: &'a Pod) -> Result<Option<Self>> {
        let Some(owner) = controller(pod).filter(|owner| owner.kind != "Node" && !has_ended(pod))
        else {
            return Ok(None);
        };
        let (group, version) = owner
            .api_version
            .split_once('/')
            .unwrap_or(("", &owner.api_version));
        let Some((.., account)) = CONTROLLERS
            .iter()
            .find(|(known_group, kind, _)| *known_group == group && *kind == owner.kind)
        else {
            return Ok(Some(Self {
                client,
                pod,
                owner,
                built_in: None,
            }));
        };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &owner.kind));
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace(pod), &resource);
        let object = call_if_found(api.get(&owner.name)).await?;
        let wants_pods = |object: &DynamicObject| {
            object.metadata.deletion_timestamp.is_none() && object.data["spec"]["replicas"] != 0
        };
        Ok(object.filter(wants_pods).map(|object| Self {
            client,
            pod,
            owner,
            built_in: Some(BuiltInController {
                object: object.data,
                service_account: account,
            }),
        }))
    }

    /// Why the API would refuse the pod's replacement, once the pod itself is gone.
    pub async fn refusal_of(client: &kube::Client, pod: &Pod) -> Result<Option<Refusal>> {
        let Some(workload) = Workload::of(client, pod).await? else {
            return Ok(None);
        };
        Ok(workload
            .dry_run()
            .await?
            .filter(|refusal| !refusal.is_quota_only_full))
    }

    /// Counts the workload's pods that have not ended and are not being deleted. Returns `None` if
    /// the workload has no fixed number of replicas.
    pub(super) async fn count_pods(&self) -> Result<Option<usize>> {
        let Some(BuiltInController { object, .. }) = self
            .built_in
            .as_ref()
            .filter(|built_in| built_in.object["spec"]["replicas"].is_u64())
        else {
            return Ok(None);
        };
        let mut selector = object["spec"]["selector"].clone();
        if self.owner.kind == "ReplicationController" {
            selector = json!({ "matchLabels": selector });
        }
        let selector = Selector::try_from(serde_json::from_value::<LabelSelector>(selector)?)?;
        let counts = |pod: &Pod| {
            !is_terminating(pod)
                && !has_ended(pod)
                && controller(pod).is_some_and(|owner| owner.uid == self.owner.uid)
        };
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace(self.pod));
        Ok(Some(
            list_where(&pods, ListParams::default().labels_from(&selector), counts)
                .await?
                .len(),
        ))
    }

    /// Returns why the API refuses the workload's pods, if the workload has fewer than `count`
    /// although it wants that many. A workload may be short for other reasons, as a StatefulSet is
    /// while it starts its pods in order.
    pub(super) async fn why_fewer_than(&self, count: usize) -> Result<Option<Refusal>> {
        let Some(BuiltInController { object, .. }) = &self.built_in else {
            return Ok(None);
        };
        let wanted = count.min(object["spec"]["replicas"].as_u64().unwrap_or(0) as usize);
        if self
            .count_pods()
            .await?
            .is_none_or(|present| present >= wanted)
        {
            return Ok(None);
        }
        let mut conditions = object["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        let failure = conditions.find(|condition| {
            condition["type"] == "ReplicaFailure" && condition["status"] == "True"
        });
        // A full quota refuses a ReplicaSet until the evicted pod is gone, and the condition stays
        // until the ReplicaSet tries again.
        match failure
            .and_then(|failure| failure["message"].as_str())
            .map(Refusal::parse)
            .filter(|refusal| !refusal.is_quota_only_full)
        {
            Some(refusal) => Ok(Some(refusal)),
            None => self.dry_run().await,
        }
    }

    /// The pod as its controller would send it. The running pod differs, since mutating webhooks
    /// have changed it.
    fn replacement(&self) -> Value {
        let running = json!(self.pod);
        let template = self
            .built_in
            .as_ref()
            .map_or(&running, |built_in| &built_in.object["spec"]["template"]);
        let mut spec = template["spec"].clone();
        if self.built_in.is_none()
            && let Some(fields) = spec.as_object_mut()
        {
            fields
                .retain(|field, _| !["nodeName", "ephemeralContainers"].contains(&field.as_str()));
        }
        if self.owner.kind == "StatefulSet" {
            // Its template mounts the volumes of its volumeClaimTemplates without listing them.
            let listed = |spec: &Value| spec["volumes"].as_array().cloned().unwrap_or_default();
            let mut volumes = listed(&spec);
            for volume in listed(&running["spec"]) {
                if volume["persistentVolumeClaim"].is_object()
                    && !volumes.iter().any(|known| known["name"] == volume["name"])
                {
                    volumes.push(volume);
                }
            }
            spec["volumes"] = json!(volumes);
        }
        let metadata = json!({
            "generateName": format!("{}-", self.owner.name),
            "labels": self.pod.labels(),
            "annotations": template["metadata"]["annotations"],
            "ownerReferences": [OwnerReference { block_owner_deletion: None, ..self.owner.clone() }],
        });
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })
    }

    /// Creates the replacement pod as a dry run, and returns the API's reason if it refuses.
    async fn dry_run(&self) -> Result<Option<Refusal>> {
        let mut request = http::Request::post(format!(
            "/api/v1/namespaces/{}/pods?dryRun=All",
            namespace(self.pod)
        ))
        .header(http::header::CONTENT_TYPE, "application/json");
        if let Some(built_in) = &self.built_in {
            // A policy may go by who asks.
            request = request.header(
                "Impersonate-User",
                format!(
                    "system:serviceaccount:kube-system:{}",
                    built_in.service_account
                ),
            );
        }
        let request = request.body(serde_json::to_vec(&self.replacement())?)?;
        let Err(error) = call_within(ADMISSION_TIMEOUT, self.client.request_text(request)).await
        else {
            return Ok(None);
        };
        if let Error::Refused { code, message } = &error {
            let refusal = Refusal::of_dry_run(*code, message, self.built_in.is_some());
            // Any other client error says nothing about the controller's own request, and must not
            // block every roll.
            if refusal.is_some() || ((400..500).contains(code) && *code != 429) {
                return Ok(refusal);
            }
        }
        let context = format!("can't tell whether {self} could create a pod");
        Err(anyhow::Error::from(error).context(context))
    }
}
