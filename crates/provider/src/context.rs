//! The inputs from which a provider is built.

use std::rc::Rc;

use windlass_assets::{Cache, Progress};
use windlass_plan::Step;
use windlass_spec::ClusterName;
use windlass_state::{Prefix, Store};

/// How a provider tells the operator what is going on.
pub trait ProviderUi: Progress {
    fn warn(&self, message: &str);

    /// Shows what is being done or waited for now.
    fn doing(&self, activity: &str);

    /// Reports that a step of the plan has been applied.
    fn finished(&self, step: &Step);

    /// While any caller has this on, the first Ctrl-C only sets [`ProviderUi::is_interrupted`].
    fn catch_interrupt(&self, is_on: bool);

    fn is_interrupted(&self) -> bool;
}

/// The cluster that a command works on, and the parts of the command that a provider may use.
#[derive(Clone)]
pub struct ProviderContext {
    pub name: ClusterName,
    pub store: Store,
    /// The downloaded files on this host.
    pub cache: Cache,
    pub ui: Rc<dyn ProviderUi>,
}

impl ProviderContext {
    /// The cluster's documents in the state store.
    pub fn state(&self) -> Prefix {
        self.store.cluster(&self.name)
    }
}
