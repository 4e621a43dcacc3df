//! `Route`: each member's BIRD exports the floating addresses to a BIRD on the router.

use std::fs;

use tempfile::TempDir;

use super::*;

const TABLE: u32 = 100;

/// Dropping it stops it.
struct Bird {
    process: Process,
    _directory: TempDir,
}

impl Bird {
    fn start(host: &Netns, id: IpAddr, protocols: &str) -> Self {
        let directory = TempDir::with_prefix("outfall-bird-").unwrap();
        let config = directory.path().join("bird.conf");
        let common = format!("log stderr all; router id {id}; protocol device {{}}");
        fs::write(&config, format!("{common}\n{protocols}")).unwrap();
        let mut command = host.command("bird");
        command.args(["-f", "-c"]).arg(config);
        command.arg("-s").arg(directory.path().join("bird.ctl"));
        Self {
            process: Process::spawn(command),
            _directory: directory,
        }
    }
}

impl Drop for Bird {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of BIRD\n{}", self.process.stderr());
        }
    }
}

/// One session for each member and family, which ends after `hold_seconds` of silence.
fn start_birds(group: &Group, hold_seconds: u32) -> Vec<Bird> {
    let timers = format!(
        "hold time {hold_seconds}; connect delay time 1; connect retry time 1; error wait time 1, 2;"
    );
    let (mut on_router, mut on_members) = (String::new(), vec![String::new(); group.members.len()]);
    for (n, family) in ["ipv4", "ipv6"].into_iter().enumerate() {
        on_router += &format!("protocol kernel {{ {family} {{ export all; }}; }}\n");
        for (member, config) in group.members.iter().zip(&mut on_members) {
            let (own, gateway) = (member.addresses()[n], GATEWAYS[n]);
            on_router += &format!(
                "protocol bgp {{
                    local {gateway} as 65000; neighbor {own} as 65001; passive; {timers}
                    {family} {{ import all; export none; }};
                }}\n"
            );
            *config += &format!(
                "protocol kernel {{ kernel table {TABLE}; learn; {family} {{ import all; }}; }}
                protocol bgp {{
                    local {own} as 65001; neighbor {gateway} as 65000; {timers}
                    {family} {{ import none; export all; }};
                }}\n"
            );
        }
    }
    let mut birds = vec![Bird::start(group.lab.node(), GATEWAYS[0], &on_router)];
    for (member, config) in group.members.iter().zip(&on_members) {
        birds.push(Bird::start(member, member.address(), config));
    }
    birds
}

#[track_caller]
fn await_routes_to_the_owner(group: &Group) {
    let owner = &group.members[group.owner()];
    for (address, next_hop) in group.addresses.iter().zip(owner.addresses()) {
        let family = if address.is_ipv4() { 4 } else { 6 };
        eventually(&format!("BGP has brought {address} via {next_hop}"), || {
            let show = format!("ip -{family} route show {address} proto bird");
            let routes = group.lab.node().exec(&show);
            routes.contains(&format!("via {next_hop} "))
        });
    }
}

fn go_through(faults: &[Fault], hold_seconds: u32) {
    let mut group = Group::new(2);
    group.addresses = OFF_SEGMENT;
    let _birds = start_birds(&group, hold_seconds);
    // With no route at all after a crash, the router would refuse new connections.
    let blackholes = "route add blackhole 10.86.0.0/24\nroute add blackhole fd00:56::/64";
    group.lab.node().ip(blackholes);
    let announce = json!({"mode": "Route", "table": TABLE});
    let config = group.config().set("floating.announce", announce);
    group.start_all(&config);
    await_routes_to_the_owner(&group);
    let crowd = Crowd {
        per_second: 20,
        ..Crowd::to(group.fronts())
    };
    let mut trial = Trial::load(group, config, crowd);

    for &fault in faults {
        trial.inflict(fault);
        await_routes_to_the_owner(&trial.group);
    }
    trial.finish().assert_passed();
}

#[test]
fn bird_carries_the_routes_through_a_move_and_a_killed_owner() {
    go_through(&[Fault::Move, Fault::KillOwner], 90);
}

#[test]
#[ignore = "a long run"]
fn full_serial_bird_carries_the_routes_through_every_fault() {
    go_through(&[Fault::ALL; 2].concat(), 3);
}
