//! Kubernetes: an API without a socket, and the controllers and kubelets behind it.

mod client;
mod controllers;
mod handlers;
mod request;

pub use client::connect;
pub use controllers::run_controllers;
