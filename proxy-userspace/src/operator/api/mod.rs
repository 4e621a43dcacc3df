//! The resources of `outfall.dev/v1alpha1`. Doc comments here become the CRDs' descriptions.
//!
//! Whatever the API server admits must deserialize, or one object would stop the watch of all.
//! So addresses, durations and parts of Pods stay as they came, and are judged where they are used.

mod class;
mod condition;
mod crds;
mod egress_service;
mod group;
mod values;

pub use class::{ClassMetrics, ProxyClass, ProxyClassSpec};
pub use condition::{Condition, Truth};
pub use crds::manifest;
pub use egress_service::{
    Client, EgressService, EgressServiceSpec, EgressServiceStatus, ListenPort, ServicePort,
};
pub use group::{Drain, GroupType, ProxyGroup, ProxyGroupSpec, ProxyGroupStatus};
pub use values::Raw;

pub const API_GROUP: &str = "outfall.dev";
