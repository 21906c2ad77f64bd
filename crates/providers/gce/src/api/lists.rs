//! Lists that have several pages, or that span zones.

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::Value;
use windlass_hint::hinted;
use windlass_terraform::json::{items, text_or_empty};

use crate::api::client::Api;

/// The zones and regions that a page of an aggregated list has left out, because Google could not
/// reach them.
fn unreachable_locations<'a>(page: &'a Value, kind: &str) -> Vec<&'a str> {
    let mut locations: Vec<&str> = items(&page["unreachables"]).map(text_or_empty).collect();
    for (location, list) in page["items"].as_object().into_iter().flatten() {
        let warning = text_or_empty(&list["warning"]["code"]);
        if ["UNREACHABLE", "PARTIAL_SUCCESS"].contains(&warning)
            || (list[kind].is_null() && !["", "NO_RESULTS_ON_PAGE"].contains(&warning))
        {
            locations.push(location);
        }
    }
    locations
}

impl Api {
    /// Collects what `take` finds in each page.
    pub async fn pages(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        take: impl Fn(&Value) -> Vec<Value>,
    ) -> Result<Vec<Value>> {
        self.pages_with_body(method, path, query, None, take).await
    }

    pub async fn pages_with_body(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
        take: impl Fn(&Value) -> Vec<Value>,
    ) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        let mut next = String::new();
        loop {
            let page = self
                .call(
                    method.clone(),
                    path,
                    &[query, &[("pageToken", &next)]].concat(),
                    body,
                )
                .await?;
            let page = page
                .with_context(|| format!("{method} {} failed with HTTP 404", self.url_of(path)))?;
            all.extend(take(&page));
            next = text_or_empty(&page["nextPageToken"]).into();
            if next.is_empty() {
                return Ok(all);
            }
        }
    }

    /// Lists a kind of resource in every zone and region. Only the `fields` of each are returned.
    pub async fn everywhere(&self, kind: &str, filter: &str, fields: &str) -> Result<Vec<Value>> {
        self.aggregated(None, kind, filter, fields).await
    }

    /// Lists resources that can only be in `region`, so that an outage elsewhere does not matter.
    pub async fn in_region(
        &self,
        region: &str,
        kind: &str,
        filter: &str,
        fields: &str,
    ) -> Result<Vec<Value>> {
        self.aggregated(Some(region), kind, filter, fields).await
    }

    /// Lists a kind of resource across zones. It fails if Google can't reach a location that
    /// matters: one in `region`, or any if that is `None`. With a partial list, callers would take
    /// the missing machines for terminated ones.
    async fn aggregated(
        &self,
        region: Option<&str>,
        kind: &str,
        filter: &str,
        fields: &str,
    ) -> Result<Vec<Value>> {
        let path = format!("aggregated/{kind}");
        let fields =
            format!("nextPageToken,unreachables,items/*/warning/code,items/*/{kind}({fields})");
        let query = [("filter", filter), ("fields", fields.as_str())];
        let pages = self
            .pages(Method::GET, &path, &query, |page| vec![page.clone()])
            .await?;
        let is_elsewhere = |location: &str| {
            (location.contains("zones/") || location.contains("regions/"))
                && region.is_some_and(|region| !location.contains(region))
        };
        let mut all = Vec::new();
        for page in &pages {
            let mut missing = unreachable_locations(page, kind);
            missing.retain(|location| !is_elsewhere(location));
            ensure!(
                missing.is_empty(),
                hinted(
                    format!(
                        "GET {} returned an incomplete list, because Google can't reach {}",
                        self.url_of(&path),
                        missing.join(", ")
                    ),
                    "check https://status.cloud.google.com, and try again later"
                )
            );
            all.extend(
                page["items"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .flat_map(|(_, list)| items(&list[kind]))
                    .cloned(),
            );
        }
        Ok(all)
    }
}
