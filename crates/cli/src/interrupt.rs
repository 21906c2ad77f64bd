//! Handles Ctrl-C and SIGTERM. They end the process at once, unless an operation is catching them
//! in order to stop at a safe point. A second signal always ends the process.

use std::cell::Cell;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::signal::unix::{SignalKind, signal};

#[derive(Default)]
pub struct Interrupt {
    /// Whether the signal handlers have been installed.
    is_listening: Cell<bool>,
    /// How many operations are catching the signals.
    catchers: Arc<AtomicUsize>,
    was_received: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn was_received(&self) -> bool {
        self.was_received.load(SeqCst)
    }

    /// Starts or stops catching the signals. Calls may nest.
    pub fn catch(&self, is_on: bool) {
        if is_on {
            self.catchers.fetch_add(1, SeqCst)
        } else {
            self.catchers.fetch_sub(1, SeqCst)
        };
        if self.is_listening.replace(true) {
            return;
        }
        // A handler stays for the life of the process, so it must also do what the default would.
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let Ok(mut signals) = signal(kind) else {
                continue;
            };
            let catchers = self.catchers.clone();
            let was_received = self.was_received.clone();
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    if catchers.load(SeqCst) == 0 || was_received.swap(true, SeqCst) {
                        std::process::exit(128 + kind.as_raw_value());
                    }
                    let _ = writeln!(
                        std::io::stderr(),
                        "\nStopping at a safe point. Press Ctrl-C again to stop at once."
                    );
                }
            });
        }
    }
}
