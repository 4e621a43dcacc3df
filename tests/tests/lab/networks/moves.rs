//! A UDP flow follows its Service's target, since a steady sender never lets it expire.

use std::net::UdpSocket;

use outfall_tests::traffic::echo_datagram;

use super::{flows::TRANSIT, named::Named, *};

in_both_families!(
    a_steady_sender_follows_a_target_that_the_config_changes,
    a_steady_sender_follows_a_target_port_that_the_config_changes,
    a_steady_sender_follows_a_target_into_the_other_family,
    a_steady_sender_follows_a_target_that_dns_changes,
    a_sender_that_is_never_answered_follows_its_target,
    senders_stay_with_an_address_that_the_name_still_has,
);

fn sender(site: &Site) -> UdpSocket {
    let socket = site.lab.client.udp(site.frontend(LISTEN_PORT));
    echo_datagram(&socket, 0, 100).unwrap();
    socket.set_read_timeout(Some(stretched(TRANSIT))).unwrap();
    socket
}

/// The socket's datagrams come to reach `new`, which from then on gets and answers them all.
#[track_caller]
fn expect_move(socket: &UdpSocket, old: &Server, new: &Server) {
    let before = new.peers().len();
    soon("the new target answers", || {
        echo_datagram(socket, 0, 100).is_ok() && new.peers().len() > before
    });
    let before = [old, new].map(|server| server.peers().len());
    for _ in 0..20 {
        echo_datagram(socket, 0, 100).unwrap();
    }
    let after = [old, new].map(|server| server.peers().len());
    assert_eq!(after, [before[0], before[1] + 20]);
}

/// `edit` gives a config that leads to the server that it returns. A connection stays behind.
fn follows_the_config(family: Family, edit: impl FnOnce(&Site) -> (Config, Server)) {
    let mut site = Site::new(Outfall, [family; 2]);
    let old = site.lab.target.echo(TARGET_PORT);
    site.start();
    let socket = sender(&site);
    let stream = site.lab.client.connect(site.frontend(LISTEN_PORT));
    stream.echo(1, 100).unwrap();

    let (config, new) = edit(&site);
    site.proxy.rewrite_config(config);
    expect_move(&socket, &old, &new);
    stream.echo(2, 100).unwrap();

    site.proxy.rewrite_config(&site.config);
    expect_move(&socket, &new, &old);
}

fn with_target(site: &Site, family: Family) -> Config {
    let address = family.pick(site.second.addresses()).to_string();
    site.config.clone().set("services.0.target", address)
}

fn a_steady_sender_follows_a_target_that_the_config_changes(family: Family) {
    follows_the_config(family, |site| {
        (with_target(site, family), site.second.echo(TARGET_PORT))
    });
}

fn a_steady_sender_follows_a_target_port_that_the_config_changes(family: Family) {
    follows_the_config(family, |site| {
        let (config, port) = (site.config.clone(), TARGET_PORT + 1);
        let config = config.set("services.0.ports.1.targetPort", port);
        (config, site.lab.target.echo(port))
    });
}

fn a_steady_sender_follows_a_target_into_the_other_family(family: Family) {
    let other = family.choose(Family::V6, Family::V4);
    follows_the_config(family, |site| {
        (with_target(site, other), site.second.echo(TARGET_PORT))
    });
}

fn a_steady_sender_follows_a_target_that_dns_changes(family: Family) {
    let named = Named::start(family, 1);
    let socket = sender(&named.site);

    named.resolve_to(&named.targets()[1..]);

    expect_move(&socket, &named.servers[0], &named.servers[1]);
}

/// As syslog and statsd clients are.
fn a_sender_that_is_never_answered_follows_its_target(family: Family) {
    let mut site = Site::new(Outfall, [family; 2]);
    let old = site.udp_server();
    let new = site
        .second
        .bind_udp((site.second_address(), TARGET_PORT).into());
    site.start();
    let socket = site.lab.client.udp(site.frontend(LISTEN_PORT));
    let reaches = |server| {
        socket.send(b"sample").unwrap();
        flows::receive(server, TRANSIT).is_some()
    };
    soon("the old target gets a datagram", || reaches(&old));

    site.proxy.rewrite_config(with_target(&site, family));

    soon("the new target gets a datagram", || reaches(&new));
    assert!((0..20).all(|_| reaches(&new)));
}

fn senders_stay_with_an_address_that_the_name_still_has(family: Family) {
    let named = Named::start(family, 1);
    let sockets = [(); 16].map(|()| sender(&named.site));
    let sources = named.servers[0].peers();

    for count in [2, 1] {
        named.resolve_to(&named.targets()[..count]);
        let before = named.served()[0];
        for socket in &sockets {
            echo_datagram(socket, 1, 100).unwrap();
        }
        assert_eq!(named.servers[0].peers()[before..], sources);
    }
}
