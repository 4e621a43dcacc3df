//! One planned move or crash after another, under a crowd.

use std::convert::identity;

use super::*;

/// Two members at the default interval, with 2,000 connections and 500 new ones a second.
fn heavy_trial(edit: impl FnOnce(Config) -> Config) -> Trial {
    let mut group = Group::new(2);
    group.interval = Group::DEFAULT_INTERVAL;
    let (config, crowd) = (edit(group.config()), heavy_crowd(&group));
    Trial::start(group, config, crowd)
}

fn heavy_crowd(group: &Group) -> Crowd {
    Crowd {
        busy: 1000,
        idle: 1000,
        udp: 100,
        per_second: 500,
        pause: Duration::from_millis(250),
        ..Crowd::to(group.fronts())
    }
}

#[test]
fn a_drain_and_a_crash_under_a_crowd_cost_at_most_young_connections() {
    let group = Group::new(2);
    let crowd = Crowd {
        busy: 50,
        idle: 200,
        per_second: 50,
        ..Crowd::to(group.fronts())
    };
    let config = group.config();
    let mut trial = Trial::start(group, config, crowd);

    trial.inflict(Fault::PowerLoss);
    trial.inflict(Fault::Drain);

    trial.finish().assert_passed();
}

#[test]
#[ignore = "a long run"]
fn full_serial_fifty_planned_moves_lose_nothing_and_each_old_owner_exits_within_three_seconds() {
    let mut trial = heavy_trial(identity);
    for _ in 0..50 {
        trial.inflict(Fault::Drain);
    }
    let verdict = trial.finish();
    verdict.assert_passed();
    assert!(verdict.slowest_exit_ms <= 3000);
}

#[test]
#[ignore = "a long run"]
fn full_serial_fifty_crashes_spare_every_connection_that_is_fifty_milliseconds_old() {
    let mut trial = heavy_trial(identity);
    for &crash in Fault::CRASHES.iter().cycle().take(50) {
        trial.inflict(crash);
    }
    let verdict = trial.finish();
    verdict.assert_passed();
    assert!(verdict.oldest_casualty_ms < 50, "{verdict:?}");
}

/// With so few ports, the next connection would often get one that has only just come free.
#[test]
#[ignore = "a long run"]
fn full_serial_crashes_with_few_ports_leave_no_closed_connection_counted() {
    let mut trial = heavy_trial(|config| config.set("limits.sourcePorts", "20000-26399"));
    for _ in 0..14 {
        trial.inflict(Fault::KillOwner);
    }
    trial.finish().assert_passed();
}

#[test]
#[ignore = "a control"]
fn full_without_replication_a_drain_or_a_crash_resets_every_connection() {
    for is_crash in [false, true] {
        let mut group = Group::new(2);
        let config = group.config().set("drain.deadline", "3s");
        for member in &mut group.members {
            member.nft(&format!(
                "table inet control {{ chain input {{
                    type filter hook input priority filter; tcp dport {HEARTBEAT_PORT} drop
                }}; }}"
            ));
            member.launch(&config);
        }
        let owner = group.owner();
        let lasting = Crowd {
            per_second: 0,
            udp: 0,
            ..heavy_crowd(&group)
        };
        let crowd = lasting.start(&group.lab.client);
        assert_eq!(group.active(owner), 2000);
        assert_eq!(group.status(owner)["inSync"], false);

        if is_crash {
            group.lab.cut(&group.members[owner]);
        } else {
            group.members[owner].signal(Signal::SIGTERM);
            group.members[owner].wait_for_exit();
        }
        group.successor_of(owner);

        let census = crowd.stop();
        println!("{census}");
        assert!(census.0.iter().all(|fate| fate.end == End::Reset));
        assert_serves(&group, &group.lab.client);
    }
}
