//! Ctrl-C and SIGTERM. They end the program at once, unless it has asked to stop by itself at the first.

use std::cell::Cell;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::signal::unix::{SignalKind, signal};

#[derive(Default)]
pub struct Interrupt {
    is_listening: Cell<bool>,
    catchers: Arc<AtomicUsize>,
    has_come: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn has_come(&self) -> bool {
        self.has_come.load(SeqCst)
    }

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
            let (Ok(mut signals), catchers, has_come) =
                (signal(kind), self.catchers.clone(), self.has_come.clone())
            else {
                continue;
            };
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    if catchers.load(SeqCst) == 0 || has_come.swap(true, SeqCst) {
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
