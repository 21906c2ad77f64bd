//! The SDK's clients, and the macros that send their requests.

mod errors;
#[cfg(test)]
pub(crate) mod fake;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{ConfigLoader, Region, SdkConfig};
use aws_sdk_ec2::config::retry::{RetryPartition, TokenBucket};
use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use serde_json::Value;
use tokio::sync::Mutex;

pub(crate) use self::errors::{
    Fault, call, fault, if_found, is_call_error, mark_if_unsure, relist,
};
use crate::properties::Read;
use crate::tags;

/// EC2 takes no more values in one call's filters.
pub(crate) const MOST_FILTER_VALUES: usize = 200;

/// Sends a request.
macro_rules! send {
    ($request:expr) => {
        $crate::api::call($request.send()).await
    };
}

/// Sends an EC2 request that has no token, so that a blind retry could make a twin.
macro_rules! send_once {
    ($request:expr) => {{
        let once =
            aws_sdk_ec2::Config::builder().retry_config(aws_config::retry::RetryConfig::disabled());
        send!($request.customize().config_override(once)).map_err($crate::api::mark_if_unsure)
    }};
}

/// The items of all pages. The second form names the list, where a page has several.
macro_rules! all {
    ($request:expr) => {
        $crate::api::call($request.into_paginator().items().send().try_collect()).await
    };
    ($request:expr, $list:ident) => {
        $crate::api::call($request.into_paginator().send().try_collect())
            .await
            .map(|pages| {
                pages
                    .iter()
                    .flat_map(|page| page.$list().to_vec())
                    .collect::<Vec<_>>()
            })
    };
}

/// The tags of anything that has them.
macro_rules! tags_of {
    ($tags:expr) => {
        $crate::tags::read($tags.iter().map(|tag| (tag.key(), tag.value())))
    };
}

#[derive(Clone)]
pub(crate) struct Api {
    pub config: SdkConfig,
    pub ec2: aws_sdk_ec2::Client,
    pub scaling: aws_sdk_autoscaling::Client,
    pub balancing: aws_sdk_elasticloadbalancingv2::Client,
    pub iam: aws_sdk_iam::Client,
    pub dns: aws_sdk_route53::Client,
}

impl Api {
    /// One for each region, so that credentials are fetched once.
    pub async fn connect(region: &str) -> Self {
        static KNOWN: Mutex<BTreeMap<String, Api>> = Mutex::const_new(BTreeMap::new());
        let mut known = KNOWN.lock().await;
        if let Some(api) = known.get(region) {
            return api.clone();
        }
        let api = Self::load(aws_config::from_env().region(Region::new(region.to_owned()))).await;
        known.entry(region.into()).or_insert(api).clone()
    }

    async fn load(loader: ConfigLoader) -> Self {
        // The SDK retries what is throttled or has failed on AWS's side, with jitter, and never a refusal.
        let retries = RetryConfig::standard()
            .with_max_attempts(10)
            .with_initial_backoff(Duration::from_millis(200));
        let limits = TimeoutConfig::builder()
            .operation_attempt_timeout(Duration::from_secs(60))
            .build();
        let config = loader
            .retry_config(retries)
            .timeout_config(limits)
            .load()
            .await;
        // By default a client stops retrying after 100 retries in all. A plan sends a call for each group and each role
        // at once, so a throttled account would use those up before any call has had its ten attempts.
        macro_rules! client {
            ($sdk:ident) => {{
                let partition = RetryPartition::custom(stringify!($sdk))
                    .token_bucket(TokenBucket::unlimited())
                    .build();
                $sdk::Client::from_conf(
                    $sdk::config::Builder::from(&config)
                        .retry_partition(partition)
                        .build(),
                )
            }};
        }
        Self {
            ec2: client!(aws_sdk_ec2),
            scaling: client!(aws_sdk_autoscaling),
            balancing: client!(aws_sdk_elasticloadbalancingv2),
            iam: client!(aws_sdk_iam),
            dns: client!(aws_sdk_route53),
            config,
        }
    }

    pub async fn account(&self) -> Result<String> {
        Ok(
            send!(aws_sdk_sts::Client::new(&self.config).get_caller_identity())?
                .account
                .unwrap_or_default(),
        )
    }

    /// Of anything in EC2.
    pub async fn retag(&self, want: &Value, have: &Value) -> Result<()> {
        let (set, dropped) = tags::changes(want, have);
        if !dropped.is_empty() {
            let keys = dropped
                .into_iter()
                .map(|key| Tag::builder().key(key).build())
                .collect();
            send!(
                self.ec2
                    .delete_tags()
                    .resources(have.word("id"))
                    .set_tags(Some(keys))
            )?;
        }
        if !set.is_null() {
            send!(
                self.ec2
                    .create_tags()
                    .resources(have.word("id"))
                    .set_tags(Some(ec2_tags(&set)))
            )?;
        }
        Ok(())
    }
}

pub(crate) fn filter(name: &str, value: &str) -> Filter {
    Filter::builder().name(name).values(value).build()
}

/// Matches any of `values`, of which one call takes at most [`MOST_FILTER_VALUES`].
pub(crate) fn any_of(name: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Filter {
    Filter::builder()
        .name(name)
        .set_values(Some(values.into_iter().map(Into::into).collect()))
        .build()
}

pub(crate) fn tagged(key: &str, value: &str) -> Filter {
    filter(&format!("tag:{key}"), value)
}

pub(crate) fn ec2_tags(all: &Value) -> Vec<Tag> {
    tags::pairs(all)
        .map(|(key, value)| Tag::builder().key(key).value(value).build())
        .collect()
}

/// So that nothing ever exists without its tags.
pub(crate) fn tags_for(kind: &str, want: &Value) -> TagSpecification {
    TagSpecification::builder()
        .resource_type(ResourceType::from(kind))
        .set_tags(Some(ec2_tags(&want["tags"])))
        .build()
}

#[cfg(test)]
mod tests;
