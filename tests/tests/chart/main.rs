//! What the Helm chart renders. These need `helm`, and neither root nor a cluster.

mod agent;
mod agreement;
mod config;
mod conventions;
mod defaults;
mod helm;
mod host_network;
mod monitoring;
mod operator;
mod pods;
mod refusals;
mod release;
mod services;
mod witnesses;
