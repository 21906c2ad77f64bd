//! Trying a change on a twin: a small local cluster that is made from the same manifest, and changed under traffic.

mod change;
mod recorder;
mod report;
mod run;
mod script;
mod traffic;
mod workloads;

pub use self::report::{NodeStep, Rehearsal, Timed};
pub use self::run::{Finished, Twin, run};
pub use self::script::{Request, Script};
pub use self::workloads::Workloads;
