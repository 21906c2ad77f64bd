//! Deletes the nftables chains that the last kube-proxy left empty, before the next one starts.
//!
//! kube-proxy empties the chain of an endpoint that is gone, and deletes it at its next sync. If
//! kube-proxy restarts in between and the endpoint is back, as the API server's is after its
//! restart, it assumes that the chain has its rules. All traffic to that endpoint is then lost.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::Value;

use super::process::{run, run_with_input};

/// kube-proxy's unit runs this before each start, as `windlass node before-proxy`.
pub async fn delete_emptied_chains() -> Result<()> {
    // There is no table before the first start, or in another mode.
    let Ok(table) = run("nft", &["--json", "list", "table", "ip", "kube-proxy"]).await else {
        return Ok(());
    };
    run_with_input(
        "nft",
        &["--file", "-"],
        &commands(&serde_json::from_str(&table)?),
    )
    .await?;
    Ok(())
}

/// Returns the `nft` commands that delete the empty endpoint chains. No rule jumps to those chains,
/// because kube-proxy also empties the chains of Services that are gone.
fn commands(table: &Value) -> String {
    let items = || table["nftables"].as_array().into_iter().flatten();
    let filled: HashSet<&str> = items()
        .filter_map(|item| item["rule"]["chain"].as_str())
        .collect();
    let chains = items().filter_map(|item| item["chain"]["name"].as_str());
    let emptied = chains.filter(|name| name.starts_with("endpoint-") && !filled.contains(name));
    emptied
        .map(|name| format!("delete chain ip kube-proxy {name}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_the_empty_chain_of_an_endpoint_is_deleted() {
        let chain = |name| json!({ "chain": { "name": name } });
        let items = json!([chain("endpoint-a"), chain("endpoint-b"), chain("services"), { "rule": { "chain": "endpoint-a" } }]);
        assert_eq!(
            super::commands(&json!({ "nftables": items })),
            "delete chain ip kube-proxy endpoint-b\n"
        );
    }
}
