//! The SDK's clients, and the macros that send their requests.

/// Sends a request, with the SDK's retries. Its error names the service and the action.
macro_rules! send {
    ($request:expr) => {
        $crate::api::errors::call($request.send()).await
    };
}

/// Sends an EC2 request without retries. It is for calls that have no idempotency token, which a
/// retry could apply twice.
macro_rules! send_once {
    ($request:expr) => {{
        let once =
            aws_sdk_ec2::Config::builder().retry_config(aws_config::retry::RetryConfig::disabled());
        send!($request.customize().config_override(once))
            .map_err($crate::api::errors::mark_if_unsure)
    }};
}

/// Returns the items of all pages. The second form names the list, where a page has several.
macro_rules! all {
    ($request:expr) => {
        $crate::api::errors::call($request.into_paginator().items().send().try_collect()).await
    };
    ($request:expr, $list:ident) => {
        $crate::api::errors::call($request.into_paginator().send().try_collect())
            .await
            .map(|pages| {
                pages
                    .iter()
                    .flat_map(|page| page.$list().to_vec())
                    .collect::<Vec<_>>()
            })
    };
}

/// Turns the tags of any of the SDK's types into a JSON object.
macro_rules! tags_of {
    ($tags:expr) => {
        $crate::tags::read($tags.iter().map(|tag| (tag.key(), tag.value())))
    };
}

// These come after the macros, so that they can use them.
pub(crate) mod clients;
pub(crate) mod cluster;
pub(crate) mod ec2_requests;
pub(crate) mod errors;
#[cfg(test)]
pub(crate) mod fake;
pub(crate) mod instances;
pub(crate) mod load_balancer_tags;
pub(crate) mod logging;
#[cfg(test)]
mod tests;
