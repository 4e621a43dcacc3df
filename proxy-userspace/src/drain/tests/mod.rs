//! The machine on virtual time. `world` plays its caller and the cluster.

mod decisions;
mod pacing;
mod simulation;
mod world;
