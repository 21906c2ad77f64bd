//! The admission webhooks that run in the cluster, and without which no pod can be created.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhook,
    ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};

use super::refusal::Refusal;
use crate::error::Error;
use crate::eviction::Dependence;
use crate::list::{list_all, list_where};
use crate::pods::{controller, has_ended, is_pod_ready};
use crate::request::{call, call_if_found};

#[derive(Default)]
pub struct Webhooks(Vec<Webhook>);

struct Webhook {
    config: ValidatingWebhook,
    /// The namespace of the webhook's Service.
    namespace: String,
    /// Selects the pods behind the webhook's Service.
    backends: Selector,
}

fn covers_pod_creation(rule: &RuleWithOperations) -> bool {
    let lists = |values: &Option<Vec<String>>, wanted: &[&str]| {
        values
            .iter()
            .flatten()
            .any(|value| value == "*" || wanted.contains(&value.as_str()))
    };
    lists(&rule.api_groups, &[""])
        && lists(&rule.operations, &["CREATE"])
        && lists(&rule.resources, &["pods", "*/*"])
        && rule.scope.as_deref() != Some("Cluster")
}

fn selects(selector: Option<&LabelSelector>, labels: &BTreeMap<String, String>) -> bool {
    selector.is_none_or(|selector| {
        Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
    })
}

impl Webhook {
    fn is_served_by(&self, pod: &Pod) -> bool {
        pod.metadata.namespace.as_ref() == Some(&self.namespace)
            && self.backends.matches(pod.labels())
    }

    async fn pods(&self, client: &kube::Client) -> Result<Vec<Pod>, Error> {
        let pods = Api::<Pod>::namespaced(client.clone(), &self.namespace);
        list_where(
            &pods,
            ListParams::default().labels_from(&self.backends),
            |pod| !has_ended(pod),
        )
        .await
    }

    /// Whether this webhook would be asked to admit the replacement of `pod`, which is one of the
    /// webhook's own pods. A webhook with `matchConditions` is taken to exempt its own pods, since
    /// only the API server can evaluate those.
    async fn must_admit(&self, client: &kube::Client, pod: &Pod) -> Result<bool> {
        let has_conditions = self
            .config
            .match_conditions
            .iter()
            .flatten()
            .next()
            .is_some();
        if has_conditions || !selects(self.config.object_selector.as_ref(), pod.labels()) {
            return Ok(false);
        }
        let namespace = call(Api::<Namespace>::all(client.clone()).get(&self.namespace)).await?;
        Ok(selects(
            self.config.namespace_selector.as_ref(),
            namespace.labels(),
        ))
    }
}

impl Webhooks {
    /// Reads the validating and mutating webhooks that cover the creation of pods, whose
    /// `failurePolicy` is not `Ignore`, and that are served by pods in the cluster.
    pub async fn read(client: &kube::Client) -> Result<Self> {
        let validating =
            list_all(&Api::<ValidatingWebhookConfiguration>::all(client.clone())).await?;
        let mut configs: Vec<ValidatingWebhook> = validating
            .into_iter()
            .flat_map(|configuration| configuration.webhooks)
            .flatten()
            .collect();
        let mutating = list_all(&Api::<MutatingWebhookConfiguration>::all(client.clone())).await?;
        for webhook in mutating
            .into_iter()
            .flat_map(|configuration| configuration.webhooks)
            .flatten()
        {
            // A mutating webhook has all the fields of a validating one.
            configs.push(serde_json::from_value(serde_json::to_value(webhook)?)?);
        }
        let mut webhooks = Vec::new();
        for config in configs {
            let is_required = config.failure_policy.as_deref() != Some("Ignore")
                && config.rules.iter().flatten().any(covers_pod_creation);
            let Some(target) = config.client_config.service.clone().filter(|_| is_required) else {
                continue;
            };
            let services = Api::<Service>::namespaced(client.clone(), &target.namespace);
            let service = call_if_found(services.get(&target.name)).await?;
            if let Some(labels) = service
                .and_then(|service| service.spec?.selector)
                .filter(|labels| !labels.is_empty())
            {
                webhooks.push(Webhook {
                    config,
                    namespace: target.namespace,
                    backends: labels.into_iter().collect(),
                });
            }
        }
        Ok(Self(webhooks))
    }

    pub fn are_served_by(&self, pod: &Pod) -> bool {
        self.0.iter().any(|webhook| webhook.is_served_by(pod))
    }

    /// Whether a webhook that the API's `refusal` names has a pod that is not ready yet.
    pub(super) async fn is_one_starting(
        &self,
        client: &kube::Client,
        refusal: &Refusal,
    ) -> Result<bool> {
        let is_named = |webhook: &&Webhook| refusal.blames_webhook(&webhook.config.name);
        for webhook in self.0.iter().filter(is_named) {
            if webhook
                .pods(client)
                .await?
                .iter()
                .any(|pod| !is_pod_ready(pod))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the webhook, if any, whose only ready pod this is, and which could not get the pod
    /// back after an eviction. A dry run can't show that, because it passes for as long as the pod
    /// runs.
    pub async fn dependence_on(
        &self,
        client: &kube::Client,
        pod: &Pod,
    ) -> Result<Option<Dependence>> {
        for webhook in self
            .0
            .iter()
            .filter(|webhook| is_pod_ready(pod) && webhook.is_served_by(pod))
        {
            let has_controller = controller(pod).is_some();
            if has_controller && !webhook.must_admit(client, pod).await? {
                continue;
            }
            let mut peers = webhook.pods(client).await?;
            peers.retain(|other| other.uid() != pod.uid());
            if !peers.iter().any(is_pod_ready) {
                return Ok(Some(Dependence {
                    webhook: webhook.config.name.clone(),
                    has_controller,
                    is_lasting: peers.is_empty(),
                }));
            }
        }
        Ok(None)
    }
}
