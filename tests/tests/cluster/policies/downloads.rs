//! An agent in its container can have the node merge a download's segments.

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, Partner, until},
};

use super::scene::*;

#[test]
#[ignore = "a long run"]
fn full_an_agent_opens_a_tunnels_socket_for_a_download() {
    let cluster = Cluster::laid_out(layout());
    let scene = Scene::new(&cluster);
    scene.set_policy(partner_networks());
    let node = scene.operator.await_in_sync().standby;
    let [pod] = scene.start([sleeper("billing", "billing", node)]);
    scene.await_captured(&pod);
    // A tunnel's socket belongs to no process.
    let tunnel_sockets = || {
        let sockets = cluster.node(node).netns().exec("ss -4Hulnp");
        let lines = sockets.lines();
        lines.filter(|line| !line.contains("users:")).count()
    };
    let stream = pod.connect((Partner::host("spare.partner")[0], TARGET_PORT).into());
    let before = tunnel_sockets();

    until("the node has another", || {
        stream.echo(1, 32 << 20).unwrap();
        tunnel_sockets() == before + 1
    });
    stream.echo(2, 32 << 20).unwrap();
}
