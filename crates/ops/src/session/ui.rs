//! How an operation talks to the operator.

use anyhow::Result;
use windlass_provider::ProviderUi;
use windlass_spec::Secret;

use crate::events::Event;
use crate::wait::Wait;

pub trait Ui: ProviderUi {
    /// Reports the progress of a roll.
    fn event(&self, event: &Event);

    /// Shows what an operation is waiting for.
    fn waiting(&self, wait: &Wait) {
        self.doing(&format!("waiting: {wait}"));
    }

    /// Asks for the passphrase of the cluster's keys. A new passphrase (`is_new`) can't be checked
    /// against anything, so a terminal should ask for it twice.
    fn passphrase(&self, is_new: bool) -> Result<Secret>;
}
