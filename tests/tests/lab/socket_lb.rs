//! ClusterIPs as targets, where `connect` translates them.

use std::{io::ErrorKind, time::Duration};

use outfall_tests::{
    Config, LISTEN_PORT, Lab, Launch, Service, TARGET_PORT, eventually, eventually_eq,
    raw::SocketLb, throughout,
};

#[test]
fn a_cluster_ip_that_only_sockets_reach_is_down_with_its_cure() {
    for translates_packets in [false, true] {
        let lab = Lab::new();
        // The node translates nothing for the lab's target.
        let backend = lab.add_client();
        let server = backend.echo(TARGET_PORT);
        let balancer = lab.add_balancer();
        if translates_packets {
            balancer.route(&[&backend]);
        }
        let cluster_ip = balancer.at(TARGET_PORT).ip();
        let plain = Config::default().service(lab.service("plain").tcp(LISTEN_PORT, TARGET_PORT));
        let mut proxy = lab.add_proxy();
        proxy.start(Launch::new(plain.to_string()).env("KUBERNETES_SERVICE_HOST", "api.invalid"));
        let _hook = SocketLb::new(&proxy, cluster_ip, backend.address());
        let inner = Service::new("inner", cluster_ip).tcp(LISTEN_PORT + 1, TARGET_PORT);
        proxy.rewrite_config(plain.service(inner));
        let is_up = |name| proxy.metric("outfall_service_up", &[("service", name)]);

        if translates_packets {
            eventually("the proxy tries it", || !server.peers().is_empty());
            throughout(Duration::from_millis(2500), "it stays up", || {
                is_up("inner") != Some(0.0)
            });
            lab.client.connect(proxy.at(LISTEN_PORT + 1));
        } else {
            eventually_eq("it is down", Some(0.0), || is_up("inner"));
            let status = proxy.status().to_string();
            assert!(status.contains("socketLB.hostNamespaceOnly"), "{status}");
            let refusal = lab.client.try_connect(proxy.at(LISTEN_PORT + 1));
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
        assert_eq!(is_up("plain"), Some(1.0));
    }
}
