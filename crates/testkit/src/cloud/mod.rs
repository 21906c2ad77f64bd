//! What the rigs of all clouds share: a network with no way out, servers on it, and a real machine for each instance.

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

use crate::yard::{ADDRESS, TestNetwork, Visit};
use crate::{Outcome, block_on};

/// The calling thread is in its network until it ends.
pub(crate) struct Ground {
    hosts: Arc<TestNetwork>,
    is_ending: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    _visit: Visit,
}

impl Ground {
    /// Each service of a machine has these `variables`.
    pub fn start(program: &Path, variables: &[(&str, String)]) -> Self {
        let hosts = Arc::new(hosts::start(program, variables));
        Self {
            _visit: hosts.visit(),
            hosts,
            is_ending: Arc::default(),
            threads: Vec::new(),
        }
    }

    pub fn serve<F: Future>(
        &mut self,
        address: &str,
        work: impl FnOnce(TcpListener) -> F + Send + 'static,
    ) {
        let (listener, is_ending) = (
            std::net::TcpListener::bind(address).expect("the port"),
            self.is_ending.clone(),
        );
        listener.set_nonblocking(true).expect("the port");
        let until_end = async move {
            while !is_ending.load(Ordering::SeqCst) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        self.threads.push(std::thread::spawn(move || {
            block_on(async { tokio::select! { _ = work(TcpListener::from_std(listener).expect("the port")) => {}, () = until_end => {} } })
        }));
    }

    /// From now on, every instance is a real machine. `account` has the `instances`, the `volumes` and the `targetGroups`.
    pub fn run_machines(&mut self, account: impl Fn() -> Value + Send + 'static) {
        let mut machines = Machines {
            hosts: self.hosts.clone(),
            running: [].into(),
            devices: [].into(),
            targets: Arc::default(),
        };
        let (targets, is_ending) = (machines.targets.clone(), self.is_ending.clone());
        self.serve(&format!("{ADDRESS}:443"), move |listener| {
            machines::balance(listener, targets)
        });
        self.threads.push(std::thread::spawn(move || {
            while !is_ending.load(Ordering::SeqCst) {
                machines.follow(&account());
                std::thread::sleep(Duration::from_millis(300));
            }
        }));
    }

    pub fn on(&self, instance: &str, script: &str) -> Outcome {
        self.hosts.on(instance, script)
    }

    pub fn stop(&mut self) {
        self.is_ending.store(true, Ordering::SeqCst);
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Ground {
    fn drop(&mut self) {
        self.stop();
    }
}
