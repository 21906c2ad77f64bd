//! What the mocks of all clouds share: an isolated network, servers on it, and a container that
//! boots like a real machine for each instance.

mod hosts;
pub(crate) mod http;
mod machines;
pub mod stand_in;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use machines::Machines;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::test_network::{ADDRESS, NamespaceGuard, TestNetwork};
use crate::{Outcome, block_on};

/// The network, the servers and the machines of a mocked cloud. The calling thread stays in that
/// network until this is dropped.
pub(crate) struct CloudEnvironment {
    hosts: Arc<TestNetwork>,
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    _namespace_guard: NamespaceGuard,
}

impl CloudEnvironment {
    /// Creates the network, and moves this thread into it. `binary` is the path of `windlass`.
    /// Every service on the machines gets these environment `variables`.
    pub fn start(binary: &Path, variables: &[(&str, String)]) -> Self {
        let hosts = Arc::new(hosts::start(binary, variables));
        Self {
            _namespace_guard: hosts.enter_namespace(),
            hosts,
            is_stopping: Arc::default(),
            threads: Vec::new(),
        }
    }

    /// Listens on `address`, and runs the server `work` on a thread until the environment stops.
    pub fn serve<F: Future>(
        &mut self,
        address: &str,
        work: impl FnOnce(TcpListener) -> F + Send + 'static,
    ) {
        let listener = std::net::TcpListener::bind(address).expect("the port");
        let is_stopping = self.is_stopping.clone();
        listener.set_nonblocking(true).expect("the port");
        let until_end = async move {
            while !is_stopping.load(Ordering::SeqCst) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        self.threads.push(std::thread::spawn(move || {
            block_on(async { tokio::select! { _ = work(TcpListener::from_std(listener).expect("the port")) => {}, () = until_end => {} } })
        }));
    }

    /// From now on, boots a machine for every instance, and serves the API's load balancer.
    /// `account` returns the mock's current `instances`, `volumes` and `targetGroups`.
    pub fn run_machines(&mut self, account: impl Fn() -> Value + Send + 'static) {
        let mut machines = Machines {
            hosts: self.hosts.clone(),
            running: [].into(),
            devices: [].into(),
            targets: Arc::default(),
        };
        let targets = machines.targets.clone();
        let is_stopping = self.is_stopping.clone();
        self.serve(&format!("{ADDRESS}:443"), move |listener| {
            machines::balance(listener, targets)
        });
        self.threads.push(std::thread::spawn(move || {
            while !is_stopping.load(Ordering::SeqCst) {
                machines.follow(&account());
                std::thread::sleep(Duration::from_millis(300));
            }
        }));
    }

    pub fn on(&self, instance: &str, script: &str) -> Outcome {
        self.hosts.on(instance, script)
    }

    pub fn stop(&mut self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Drop for CloudEnvironment {
    fn drop(&mut self) {
        self.stop();
    }
}
