//! Tests of the real operations, on in-memory machines and a paused clock.
//!
//! A `World` is plain data: a state store, machines with stand-ins for their agents, etcd and
//! Kubernetes. It knows nothing of an operation's steps. A command reaches it as it reaches a real
//! cluster, through the store, the provider's traits and a `kube::Client`. Each write by one of
//! those is an *effect*, and a command can be killed before or after any effect.
//!
//! `WINDLASS_TEST_SEED` chooses other faults and kill points, and `WINDLASS_TEST_EXHAUSTIVE=1`
//! tries every kill point and many more seeds.
#![cfg(test)]

mod agent;
mod clock;
mod command;
mod documents;
mod end_state;
mod etcd;
mod faults;
mod invariants;
mod keys;
mod kubernetes;
mod machine;
mod manifest;
mod objects;
mod process;
mod provider;
mod store;
mod tests;
mod watch_cache;
mod world;
