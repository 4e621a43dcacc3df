//! The machine on virtual time. `world` plays its caller and the cluster, and `fleet` the nodes.

mod decisions;
mod fleet;
mod listed;
mod markers;
mod probe_rates;
mod random_fleets;
mod service_proxies;
mod simulation;
mod world;
