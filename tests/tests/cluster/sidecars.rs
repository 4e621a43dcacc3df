//! The examples in `deploy/sidecar`, each deleted in the middle of a transfer.

use std::{io::Read, net::Ipv4Addr, time::Duration};

use outfall_tests::{cluster::*, *};

const APPLICATION: &str = include_str!("../../../deploy/sidecar/application.yaml");
const TUNNEL: &str = include_str!("../../../deploy/sidecar/tunnel.yaml");
const PORT: u16 = 5432;
const BEHIND_THE_TUNNEL: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 10);

/// An example with the placeholders that a user would fill in replaced.
#[track_caller]
fn filled_in(example: &str, edits: &[(&str, &str)]) -> String {
    edits.iter().fold(example.to_owned(), |text, (old, new)| {
        assert!(text.contains(old), "the example has no `{old}`");
        text.replace(old, new)
    })
}

#[test]
fn beside_an_application_a_transfer_outlives_the_deletion_of_the_pod() {
    let cluster = Cluster::shared();
    let listener = cluster.target.listen(PORT);
    let upload =
        "for i in 1 2 3 4; do head -c 1000000 /dev/zero; sleep 1; done | nc 127.0.0.1 5432";
    let image = format!("image: {BOX_IMAGE}\n      command: [sh, -c, '{upload}']");
    let target = cluster.target.address().to_string();
    cluster.apply(&filled_in(
        APPLICATION,
        &[
            ("image: example.com/application", &image),
            ("192.0.2.10", &target),
        ],
    ));
    let (mut uploaded, _) = listener.accept();
    let pod = until_some("the Pod runs", || cluster.pods("").into_iter().next());
    // Stands for a socket that still has data to send when the application has gone.
    let last = pod.connect((Ipv4Addr::LOCALHOST, PORT).into());
    let (far_end, _) = listener.accept();
    assert!(
        !cluster.client(0).reaches(pod.at(PORT)),
        "other Pods are kept out"
    );

    cluster.kubectl("delete pod application --wait=false");
    uploaded.read_exact(&mut vec![0; 4_000_000]).unwrap();
    drop(uploaded);
    until("the application has ended", || {
        cluster.log(&pod, "outfall").contains("got SIGTERM")
    });
    throughout(
        Duration::from_secs(3),
        "the sidecar carries the last connection",
        || {
            last.send_seeded(1, 10_000)
                .and_then(|()| far_end.expect_seeded(1, 10_000))
                .is_ok()
        },
    );
    drop((last, far_end));

    assert_eq!(cluster.await_exit(&pod, "outfall").outcome(), "safe");
    assert_eq!(cluster.await_exit(&pod, "application").code, 0);
}

/// Deletes the tunnel's Pod under a transfer, and tells whether that completed.
fn a_transfer_through_the_tunnel_completes(example: &str) -> bool {
    let cluster = Cluster::shared();
    let mut far_end = cluster.target.command("socat");
    far_end.args([
        "UDP-LISTEN:4000".to_owned(),
        format!("TUN:{BEHIND_THE_TUNNEL}/24,up,iff-no-pi"),
    ]);
    let _far_end = Process::spawn(far_end);
    let _server = cluster.target.echo(PORT);
    // The node's own socat, so that the lab needs no image of a tunnel.
    let socat = format!(
        "socat, 'UDP:{}:4000', 'TUN:10.77.0.2/24,tun-name=tun0,up,iff-no-pi'",
        cluster.target.address()
    );
    let image = format!(
        "image: {BOX_IMAGE}\n          command: [chroot, /node, /usr/bin/env, PATH=/usr/bin, {socat}]\n          volumeMounts: [{{name: node, mountPath: /node}}]"
    );
    cluster.apply(&filled_in(
        example,
        &[
            ("image: example.com/tunnel", &image),
            (
                "capabilities:\n              add: [NET_ADMIN]",
                "privileged: true",
            ),
            (
                "      volumes:\n",
                "      volumes:\n        - {name: node, hostPath: {path: /}}\n",
            ),
            (
                "192.0.2.10\n        via",
                &format!("{BEHIND_THE_TUNNEL}\n        via"),
            ),
            ("replicas: 2", "replicas: 1"),
        ],
    ));
    cluster.kubectl("rollout status deployment/tunnel --timeout=120s");
    cluster.await_routed("orders-db");
    let pod = cluster.pods("app.kubernetes.io/name=tunnel").remove(0);
    let stream = cluster
        .client(0)
        .connect(cluster.service("orders-db", PORT));
    stream.echo(0, 100_000).unwrap();

    // The far end takes one peer, so this is the last replica and has no successor.
    cluster.kubectl("scale deployment/tunnel --replicas=0");
    let completed = (1..=100).all(|seed| {
        std::thread::sleep(Duration::from_millis(200));
        stream.echo(seed, 20_000).is_ok()
    });
    if completed {
        stream.finish().unwrap();
        assert_eq!(cluster.await_exit(&pod, "outfall").outcome(), "idle");
        cluster.await_gone(&pod);
    }
    completed
}

#[test]
#[ignore = "a long run"]
fn full_beside_a_tunnel_a_transfer_outlives_the_deletion_of_the_pod() {
    assert!(a_transfer_through_the_tunnel_completes(TUNNEL));
}

#[test]
#[ignore = "a control"]
fn full_a_tunnel_without_its_hook_takes_the_transfer_with_it() {
    let no_hook = [(
        "httpGet: {path: /preshutdown, port: 9002}",
        "exec: {command: ['true']}",
    )];
    assert!(!a_transfer_through_the_tunnel_completes(&filled_in(
        TUNNEL, &no_hook
    )));
}
