//! The provider `metal`, which runs nodes on existing hosts that it reaches over SSH. The hosts
//! reach neither the store nor the internet, so a command brings them all they need, and fetches
//! their reports, over one SSH connection each.

mod access;
mod binaries;
mod checks;
mod connection;
mod driver;
mod facts;
mod firewall;
mod fleet;
mod infrastructure;
mod inventory;
mod machines;
mod observe;
mod pipe;
mod release;
mod remote_folders;
mod script;
mod ssh;
mod state_copy;
mod tunnel;

pub use driver::DRIVER;
pub use release::{check_can_give_up, discard, give_up};
