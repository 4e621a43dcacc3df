//! Plain data that every layer shares.

pub mod api_proxy;
pub mod capture;
pub mod container;
pub mod drain;
pub mod floating;
pub mod forbidden;
pub mod handover;
pub mod names;
pub mod pods;
pub mod settings;
pub mod spelling;
pub mod status;
pub mod symptoms;
pub mod tenancy;
pub mod traffic;
pub mod witness;

pub use names::{Family, Port, PortRange, Protocol, ServiceName, Target};
