//! An unchanged Pod reaches an HTTPS target from one address, and its connection outlives a drain.

use outfall_tests::cluster::{Operator, lan_addresses, until};

use super::{
    page::{Step, steps},
    reader::{Reader, start_cluster},
};

/// The lab has done the same with the same files before a scenario begins.
const PREPARED: &str = "1. Build the image and the chart";
const CLEANING: &str = "Clean up";

fn count_of(reader: &Reader, wanted: &str) -> usize {
    let log = reader.cluster.kubectl("logs billing");
    log.lines().filter(|line| *line == wanted).count()
}

pub fn follow(reader: &mut Reader) {
    let steps = steps("tutorial.md");
    let (cleaning, steps): (Vec<_>, Vec<_>) =
        steps.iter().partition(|step| step.heading == CLEANING);
    let mut drained = None;
    for step in steps.into_iter().filter(|step| step.heading != PREPARED) {
        if step.script.contains("kubectl drain") {
            assert_eq!(count_of(reader, "new connections: 1"), 1);
            drained = Some(Operator::of(reader.cluster).await_in_sync().owner);
        }
        reader.follow(step);
    }

    let drained = reader
        .cluster
        .node(drained.expect("the page drains a node"));
    let group = Operator::of(reader.cluster).get("ProxyGroup", "shared");
    let owner = group.expect("the group")["status"]["addresses"][0]["node"].take();
    assert!(owner.is_string() && owner != drained.name(), "{owner}");
    let so_far = count_of(reader, "new connections: 0");
    until("the connection carries more requests", || {
        count_of(reader, "new connections: 0") > so_far + 2
    });
    assert_eq!(count_of(reader, "new connections: 1"), 1);
    reader.assert_sources(&lan_addresses(50)[..1]);

    for step in cleaning {
        reader.follow(step);
    }
}

#[test]
fn the_tutorial_takes_at_most_ten_commands() {
    let steps = steps("tutorial.md");
    let counted = steps.iter().filter(|step| step.heading != CLEANING);
    assert!(counted.map(Step::commands).sum::<usize>() <= 10);
}

#[test]
fn the_tutorial_gives_one_address_and_a_connection_that_outlives_a_drain() {
    let cluster = start_cluster();
    let mut reader = Reader::new(&cluster);
    follow(&mut reader);
    reader.finish();
}
