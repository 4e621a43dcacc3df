//! A source port or a client's port passes to the next connection, and a member has not heard of it.

use std::{
    io::ErrorKind,
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
};

use outfall_tests::traffic::talk;

use super::*;

const PORT: u16 = 7001;
const ONE_PORT_EACH: &str = "20000-20003";

fn config(group: &Group) -> Config {
    let service = Group::service("echo", group.lab.target.address()).tcp(LISTEN_PORT, PORT);
    let config = group.config().service(service);
    config.set("limits.sourcePorts", ONE_PORT_EACH)
}

/// Two members that have settled, and their target. A killed one forwards for two seconds or more.
fn with_listener() -> (Group, Listener) {
    let mut group = Group::new(2);
    group.interval = Duration::from_secs(1);
    group.start_all(config(&group));
    let listener = group.lab.target.listen(PORT);
    (group, listener)
}

/// Both ends of a connection that always has the same tuple.
#[track_caller]
fn connect_again(group: &Group, listener: &Listener) -> (TcpStream, TcpStream) {
    let client = &group.lab.client;
    // A child that another thread has just forked may hold the last socket for a moment.
    let connect = || client.connect_from(client.at(20_000), group.front()).ok();
    (eventually_some("it connects", connect), listener.accept().0)
}

/// The new owner takes the second connection into the first one's flow, which the old one has as closed.
#[test]
fn a_connection_on_the_tuple_of_one_that_closed_unseen_is_copied_to_the_member_that_saw_it_close() {
    let (mut group, listener) = with_listener();
    let (near, far) = connect_again(&group, &listener);
    talk(&near, &far);
    let Roles { owner, standby } = group.replicated();
    group.members[owner].kill();
    drop(far);
    near.finish().unwrap();
    assert_eq!(group.successor_of(owner), standby);

    let (near, far) = connect_again(&group, &listener);
    let config = config(&group);
    group.members[owner].launch(config);
    group.settled();
    group.members[standby].kill();
    assert_eq!(group.successor_of(standby), owner);

    talk(&near, &far);
    talk(&far, &near);
}

#[test]
fn a_connection_on_a_vanished_ones_tuple_does_not_inherit_its_fin_on_the_standby() {
    let (group, listener) = with_listener();
    let (near, far) = connect_again(&group, &listener);
    near.shutdown(Shutdown::Write).unwrap();
    far.expect_end().unwrap();
    talk(&far, &near);
    near.vanish();
    far.vanish();
    // Initial sequence numbers follow a clock, which takes them out of the old window meanwhile.
    thread::sleep(Duration::from_secs(1));
    let (near, far) = connect_again(&group, &listener);
    let Roles { owner, standby } = group.replicated();
    move_to(&group, owner, standby);

    far.shutdown(Shutdown::Write).unwrap();
    near.expect_end().unwrap();
    talk(&near, &far);
    assert_eq!(group.active(standby), 1);
}

/// The killed owner's kernel sees a connection end, and would have only its port for the next.
#[test]
fn a_port_that_the_standby_takes_for_busy_goes_to_no_other_client() {
    let mut group = Group::new(2);
    group.interval = Duration::from_secs(2);
    let config = group.config().set("limits.sourcePorts", ONE_PORT_EACH);
    group.start_all(config);
    let (client, front) = (&group.lab.client, group.front());
    let first = client.connect(front);
    first.echo(1, 10).unwrap();
    let Roles { owner, standby } = group.replicated();

    group.members[owner].kill();
    first.finish().unwrap();
    let second = client.try_connect(front);
    assert_eq!(group.successor_of(owner), standby);
    eventually_eq("the first is known to be over", 0, || group.active(standby));
    assert_eq!(second.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

/// The standby has the first connection's closed flow, and has never heard of the second.
#[test]
fn a_flow_that_closed_before_a_crash_carries_nothing_of_its_ports_next_connection() {
    let (group, listener) = with_listener();
    let client = &group.lab.client;
    let (near, (far, _)) = (client.connect(group.front()), listener.accept());
    let Roles { owner, standby } = group.replicated();
    let to_first = format!("tcp dport {}", near.local_addr().unwrap().port());
    drop(far);
    near.finish().unwrap();
    eventually_eq("it has closed", 0, || group.active(owner));
    let to_first = client.count_packets(&[to_first]);
    throughout(
        5 * group.interval,
        "the port's hold ends in silence",
        || to_first.packets() == 0,
    );

    group.members[owner].kill();
    let (_near, (far, _)) = (client.connect(group.front()), listener.accept());
    assert_eq!(group.successor_of(owner), standby);
    far.send_seeded(1, 10).unwrap();
    let end = far.expect_end().unwrap_err().kind();
    assert_eq!((end, to_first.packets()), (ErrorKind::ConnectionReset, 0));
}

/// The standby has a stalled handshake, and has never heard that it was dropped for its port.
/// Gives that client's address, and both ends of the connection that took the port.
fn crash_after_early_drop(group: &Group, listener: &Listener) -> (SocketAddr, [TcpStream; 2]) {
    let (client, target) = (&group.lab.client, &group.lab.target);
    let Roles { owner, standby } = group.settled();
    target.silence(PORT);
    let first = client.begin_connect(group.front());
    group.await_status(standby, "flows", 1);
    let address = first.local_addr().unwrap();
    drop(first);
    throughout(Duration::from_secs(4), "it stalls", || {
        group.status(standby)["flows"] == 1
    });
    target.nft("delete table inet silence");

    group.members[owner].kill();
    let (near, (far, _)) = (client.connect(group.front()), listener.accept());
    assert_eq!(group.successor_of(owner), standby);
    (address, [near, far])
}

#[test]
fn a_flow_that_could_be_dropped_early_before_a_crash_gets_no_reply_of_its_ports_next_connection() {
    let (group, listener) = with_listener();
    let (first, [_near, far]) = crash_after_early_drop(&group, &listener);
    let to_first = format!("tcp dport {}", first.port());
    let to_first = group.lab.client.count_packets(&[to_first]);

    far.send_seeded(1, 10).unwrap();

    let end = far.expect_end().unwrap_err().kind();
    assert_eq!((end, to_first.packets()), (ErrorKind::ConnectionReset, 0));
}

/// On its old port, the target would answer the SYN from the socket of the other connection.
#[test]
fn the_client_of_such_a_flow_gets_another_port_when_it_sends_again() {
    let (group, listener) = with_listener();
    let (first, [_near, _far]) = crash_after_early_drop(&group, &listener);
    let client = &group.lab.client;
    let strays = format!("tcp dport {} tcp flags & syn == 0", first.port());
    let strays = client.count_packets(&[strays]);

    let near = client.connect_from(first, group.front()).unwrap();

    assert_eq!(strays.packets(), 0);
    talk(&near, &listener.accept().0);
}

/// By its age at the last pass, the flow would have expired when the standby takes over.
#[test]
fn a_flow_that_wakes_just_before_a_crash_keeps_its_port() {
    let mut group = Group::new(2);
    group.interval = Duration::from_secs(2);
    let Roles { owner, standby } = group.start_all(group.config().set("timeouts.udp", "12s"));
    let (client, front) = (&group.lab.client, group.front());
    let (woken, later) = (client.udp(front), client.udp(front));
    echo_datagram(&woken, 1, 10).unwrap();
    thread::sleep(Duration::from_millis(8500));
    echo_datagram(&woken, 2, 10).unwrap();
    // Changes are replicated in order.
    echo_datagram(&later, 3, 10).unwrap();
    group.await_status(standby, "flows", 2);

    group.members[owner].kill();
    assert_eq!(group.successor_of(owner), standby);

    echo_datagram(&woken, 4, 10).unwrap();
    assert_eq!(group.server.udp_peers().len(), 2);
}

/// The standby may have the handshake, and would pass the next connection's replies to its client.
#[test]
fn the_port_of_a_refused_connection_is_held_too() {
    let mut group = Group::new(2);
    group.interval = Duration::from_secs(2);
    group.start_all(config(&group));
    let connect = || group.lab.client.try_connect(group.front()).unwrap_err();
    assert_eq!(connect().kind(), ErrorKind::ConnectionRefused);

    let _listener = group.lab.target.listen(PORT);

    assert_eq!(connect().kind(), ErrorKind::ConnectionRefused);
}

/// The target still has the port's last connection, until the client answers its challenge with a RST.
#[test]
fn a_syn_that_the_target_has_challenged_gets_its_own_held_port_again() {
    let (group, listener) = with_listener();
    let (client, target) = (&group.lab.client, &group.lab.target);
    let (near, _far) = (client.connect(group.front()), listener.accept());
    target.silence(PORT);
    near.reset();
    eventually_eq("it has closed", 0, || group.active(group.owner()));
    thread::sleep(5 * group.interval);
    target.nft("delete table inet silence");

    let near = client.connect(group.front());

    talk(&near, &listener.accept().0);
    assert_eq!(target.counter("TcpExtTCPSYNChallenge"), 1);
}

#[test]
fn a_port_is_given_out_again_once_the_standby_must_know_that_it_is_free() {
    let mut group = Group::new(2);
    let config = group.config().set("limits.sourcePorts", ONE_PORT_EACH);
    group.start_all(config);
    for seed in 0..2 {
        let connect = || group.lab.client.try_connect(group.front()).ok();
        let stream = eventually_some("the only port is free", connect);
        stream.echo(seed, 10).unwrap();
        stream.finish().unwrap();
    }
}
