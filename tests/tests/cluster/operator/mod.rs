//! The operator, as the chart installs it.

mod admission;
mod commands;
mod floating;
mod groups;
mod ingress;
mod leadership;
mod manual;
mod postgres;
mod services;
mod teams;

use outfall_tests::{
    TARGET_PORT,
    cluster::{Cluster, Operator},
};
use serde_json::json;

/// The operator, with the group `main` and its Service `default/echo`, once both are ready.
fn serving(cluster: &Cluster) -> (Operator<'_>, std::net::SocketAddr) {
    let operator = Operator::install(cluster);
    operator.apply("ProxyGroup", "main", json!({}));
    operator.apply("EgressService", "default/echo", operator.echo_spec("main"));
    operator.await_ready("ProxyGroup", "main");
    operator.await_ready("EgressService", "default/echo");
    let front = operator.front("default/echo", TARGET_PORT);
    (operator, front)
}
