//! Reads the health reports that nodes have written to the bucket, and accepts only those that each
//! node has signed itself.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use jsonwebtoken::jwk::JwkSet;
use serde_json::Value;
use windlass_protocol::Report;
use windlass_provider::Machine;
use windlass_spec::ClusterId;
use windlass_state::{Prefix, documents};
use windlass_terraform::json::text_or_empty;

use crate::api::client::last_segment;
use crate::identity::signing::Statement;
use crate::identity::token::GoogleKeys;

const CONCURRENT_READS: usize = 32;

/// Checks the signatures on what the instances of one cluster have written.
pub(crate) struct Verifier<'a> {
    pub cluster: &'a ClusterId,
    pub project: &'a str,
    pub google_keys: &'a GoogleKeys,
}

impl Verifier<'_> {
    /// Checks that `instance` has signed the statement, which is a report or a dump. The inner
    /// error says why the statement is rejected, and the outer error why it could not be checked.
    pub async fn verify(&self, statement: &Statement, instance: &Value) -> Result<Result<()>> {
        let keys = match statement.identity_token() {
            Some(token) => self.google_keys.for_token(token).await?,
            None => JwkSet { keys: Vec::new() },
        };
        Ok(statement.check(instance, self.cluster, self.project, &keys))
    }

    /// Reads and verifies the report that is stored under the name `writer`, if there is one. The
    /// inner error says why the report is rejected. It is separate from the outer error, so that
    /// one node's bad report does not hide the other nodes' reports.
    async fn read(
        &self,
        reports: &Prefix,
        writer: &str,
        instance: &Value,
    ) -> Result<Result<Option<Report>>> {
        let mut document = match reports.read(&documents::report::<Value>(writer)).await {
            Ok(Some(document)) => document,
            Ok(None) => return Ok(Ok(None)),
            Err(error @ windlass_state::Error::Unusable { .. }) => return Err(error.into()),
            Err(error) => return Ok(Err(error.into())),
        };
        let verdict = self
            .verify(&Statement::of_report(&mut document), instance)
            .await?;
        Ok(verdict.and_then(|()| Ok(Some(serde_json::from_value(document)?))))
    }

    /// Returns the machines, each with its verified report or with a note on where to look instead.
    /// `instances` are the same machines as Compute Engine lists them, and `writers` the names in
    /// the folder of reports.
    pub async fn with_reports(
        &self,
        machines: Vec<Machine>,
        instances: &[Value],
        reports: &Prefix,
        writers: &HashSet<String>,
    ) -> Result<Vec<Machine>> {
        let by_name: HashMap<&str, &Value> = instances
            .iter()
            .map(|instance| (text_or_empty(&instance["name"]), instance))
            .collect();
        let with_report = async |mut machine: Machine| {
            let name = machine.instance.name.clone();
            let Some(&instance) = by_name.get(name.as_str()) else {
                return anyhow::Ok(machine);
            };
            let writer = format!("{}:{name}", text_or_empty(&instance["id"]));
            if writers.contains(&writer) {
                match self.read(reports, &writer, instance).await? {
                    Ok(report) => machine.report = report,
                    Err(cause) => machine.console.push(format!(
                        "the report stored for {name} is ignored: {cause:#}"
                    )),
                }
            }
            if machine.report.is_none() {
                machine.console.push(format!(
                    "`gcloud compute instances get-serial-port-output {name} --zone {} --project {}` shows the boot log",
                    last_segment(&instance["zone"]),
                    self.project
                ));
            }
            Ok(machine)
        };
        stream::iter(machines)
            .map(with_report)
            .buffered(CONCURRENT_READS)
            .try_collect()
            .await
    }
}
