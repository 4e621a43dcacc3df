//! The resources of `outfall.dev/v1alpha1`. Doc comments here become the CRDs' descriptions.
//!
//! Whatever the API server admits must deserialize, or one object would stop the watch of all.
//! So addresses, durations and parts of Pods stay as they came, and are judged where they are used.

mod api_server;
mod class;
mod condition;
mod crds;
mod egress_policy;
mod egress_service;
mod floating;
mod group;
mod ingress_service;
mod selector;
mod values;

pub use api_server::{ApiMode, KubeApiServer};
pub use class::{ClassMetrics, ProxyClass, ProxyClassSpec};
pub use condition::{Condition, NotReady, Truth};
pub use crds::manifest;
pub use egress_policy::{
    AnyPolicy, ClusterEgressPolicy, ClusterEgressPolicySpec, Destination, EgressPolicy,
    EgressPolicySpec, PolicyStatus,
};
pub use egress_service::{
    Client, ClientPods, CommonStatus, EgressService, EgressServiceSpec, EgressServiceStatus,
    ListenPort, ServicePort,
};
pub use floating::{Announce, FloatingAddress};
pub use group::{
    Drain, Grant, GroupService, GroupType, ProxyGroup, ProxyGroupSpec, ProxyGroupStatus,
    ServiceType, TrafficPolicy,
};
pub use ingress_service::{ExternalPort, IngressService, IngressServiceSpec, IngressServiceStatus};
pub use selector::Selector;
pub use values::Raw;

pub const API_GROUP: &str = "outfall.dev";
