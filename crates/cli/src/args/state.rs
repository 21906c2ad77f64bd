//! The commands that repair a cluster's state.

use clap::Subcommand;

use super::{Consent, Format, Named};

#[derive(Debug, Subcommand)]
pub enum State {
    /// Repair a state that is older than its cluster or has lost a document, from the control
    /// planes and the backups
    Recover {
        #[command(flatten)]
        named: Named,
        /// An additional store in which to look for the cluster's backups
        #[arg(long, value_name = "STORE")]
        backup_store: Option<String>,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        format: Format,
    },
}
