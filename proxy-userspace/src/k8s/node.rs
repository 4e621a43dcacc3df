//! The proxy's own node: whether it is cordoned, on its way out, or stopping its Pods.

use kube::{Api, Client};
use tokio::sync::watch::Sender;
use tracing::info;

use super::{
    Facts,
    objects::Node,
    watch::{ObjectEvent, Watch},
};
use crate::net::outage::Outage;

pub const LOSS: &str = "a cordon or removal of the node is not seen";

pub async fn follow(client: Client, name: String, facts: Sender<Facts>) {
    let mut watch = Watch::<Node>::named(&client, Api::all, &name, LOSS, None);
    let mut missing = Outage::of(format!("find Node {name}"), LOSS);
    let mut existed = false;
    loop {
        let (ObjectEvent::Read(node) | ObjectEvent::Changed(node)) = watch.next_version().await
        else {
            continue;
        };
        existed |= node.is_some();
        if existed {
            missing.worked();
        } else {
            missing.failed(&"there is no such Node; check NODE_NAME");
        }
        let leaving = node.as_ref().map_or(existed, Node::is_leaving);
        let cordoned = node.as_ref().is_some_and(Node::is_cordoned);
        let stops_pods = node.is_some_and(|node| !node.is_ready() || node.pressure().is_some());
        facts.send_if_modified(|facts| {
            let before = *facts;
            (facts.node_leaving, facts.node_cordoned) = (leaving, cordoned);
            facts.node_stops_pods = stops_pods;
            let changed = *facts != before;
            if changed {
                info!(cordoned, leaving, stops_pods, "the node has changed");
            }
            changed
        });
    }
}
