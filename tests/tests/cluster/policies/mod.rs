//! Transparent egress: the operator, its agents and a floating group, between Pods and a partner.

mod changes;
mod clients;
mod commands;
mod downloads;
mod first_acts;
mod footprint;
mod identity;
mod limits;
mod networks;
mod outages;
mod rolls;
pub mod scene;
