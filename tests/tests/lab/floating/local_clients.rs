//! Clients on a member itself, whose way to the address changes at a move.

use super::*;

#[test]
fn a_members_processes_and_masqueraded_pods_go_through_moves_to_and_from_it() {
    let mut group = Group::new(2);
    let pods: Vec<_> = group.members.iter().map(add_masqueraded_pod).collect();
    group.start_all(Launch::new(group.config()).flags(&["--host-network"]));
    let nodes = group.members.iter().map(|member| &***member);
    let clients: Vec<&Netns> = nodes.chain(pods.iter().map(|pod| &**pod)).collect();
    let start = |client: &&Netns| Crowd::to(group.fronts()).start(client);
    let crowds: Vec<_> = clients.iter().map(start).collect();

    for _ in 0..2 {
        let Roles { owner, standby } = group.settled();
        move_to(&group, owner, standby);
        for client in &clients {
            assert_serves(&group, client);
        }
    }

    for crowd in crowds {
        crowd.stop().assert_none_lost();
    }
    group.assert_target_saw_only_the_floating_addresses();
}

/// Sets the node up as a network plugin and kube-proxy would.
fn add_masqueraded_pod(node: &Proxy) -> Host {
    let pod = node.add_host_behind();
    node.set_sysctl("ipv4/conf/all/rp_filter", "1");
    node.nft(&format!(
        r#"table inet plugin {{
            chain out {{ type nat hook postrouting priority srcnat; iifname "{}" masquerade; }}
            chain firewall {{ type filter hook forward priority 0; ct state invalid drop; }}
        }}"#,
        pod.name()
    ));
    pod
}
