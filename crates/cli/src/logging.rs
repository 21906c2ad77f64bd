//! The logs that `-v` turns on. They go to standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

/// Who reads the logs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Operator,
    /// The process is a service on a node. Its log is its only output, and the journal adds the
    /// time.
    Journal,
}

/// The numbers follow kOps and kubectl, where 4 is for debugging and 8 shows each API request.
fn level(verbosity: u8, reader: Reader) -> LevelFilter {
    match (verbosity, reader) {
        (0, Reader::Operator) => LevelFilter::OFF,
        (0..=3, _) => LevelFilter::INFO,
        (4..=7, _) => LevelFilter::DEBUG,
        (8.., _) => LevelFilter::TRACE,
    }
}

/// Only our own crates may log. The Kubernetes and AWS clients would log headers and bodies,
/// which hold tokens and Secrets.
fn filter(level: LevelFilter) -> Targets {
    Targets::new().with_target("windlass", level)
}

pub fn start(verbosity: u8, reader: Reader) {
    let level = level(verbosity, reader);
    if level == LevelFilter::OFF {
        return;
    }
    // A log that can't be written, as when a pipe has closed, must not disturb the command.
    let format = fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let subscriber = tracing_subscriber::registry().with(filter(level));
    match reader {
        Reader::Operator => subscriber.with(format).init(),
        Reader::Journal => subscriber
            .with(format.without_time().with_level(false))
            .init(),
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn other_crates_never_log() {
        let filter = filter(level(u8::MAX, Reader::Operator));
        assert!(filter.would_enable("windlass_state::backend", &Level::TRACE));
        for target in ["kube_client::client", "aws_smithy_runtime", "hyper_util"] {
            assert!(!filter.would_enable(target, &Level::ERROR), "{target}");
        }
    }
}
