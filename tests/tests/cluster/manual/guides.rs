//! The guides by task, one after the other in the tutorial's cluster.

use outfall_tests::{
    Process,
    cluster::{Partner, lan_addresses},
};

use super::{
    reader::{Reader, start_cluster},
    tutorial,
};
use crate::policies::scene::{sleeper, with_tools};

/// A Pod that the guides take as given, with `app` set to its name.
fn start_application(reader: &Reader, namespace: &str, name: &str) {
    let cluster = reader.cluster;
    cluster.kubectl(&format!("create namespace {namespace}"));
    reader.trust_the_partner(namespace);
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    cluster.write("POST", &pods, &with_tools(sleeper(name, name, 0)));
    cluster.pod(&format!("{namespace}/{name}"));
}

fn start_far_end_of_the_tunnel(partner: &Partner) -> Process {
    let mut socat = partner.command("socat");
    socat.arg(format!(
        "UDP-LISTEN:4000,bind={}",
        Partner::host("spare.partner")[0]
    ));
    socat.arg("TUN:10.77.0.10/24,up,iff-no-pi");
    Process::spawn(socat)
}

#[test]
#[ignore = "a long run"]
fn full_the_guides_commands_print_what_they_show() {
    let cluster = start_cluster();
    let mut reader = Reader::new(&cluster);
    let _database = reader.partner.serve_postgres();
    let _far_end = start_far_end_of_the_tunnel(&reader.partner);
    tutorial::follow(&mut reader);
    start_application(&reader, "shop", "billing");
    start_application(&reader, "reports", "exporter");

    for guide in [
        "partner",
        "database",
        "shared-cluster",
        "tunnel",
        "troubleshooting",
    ] {
        reader.follow_page(&format!("guides/{guide}.md"));
    }

    reader.assert_sources(&[50, 51].map(|host| lan_addresses(host)[0]));
    reader.finish();
}
