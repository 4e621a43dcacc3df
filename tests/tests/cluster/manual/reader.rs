//! Someone who follows the pages, in a cluster whose nodes and partner are those of the examples.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    thread,
    time::{Duration, Instant},
};

use outfall_tests::{
    cluster::{CNI_BIN_DIR, CNI_CONF_DIR, Cluster, Layout, Partner, TOOLS_IMAGE, until},
    proxy::binary,
};
use serde_json::json;

use super::page::{self, Step};
use crate::chart::link_dist;

/// How long a command that only looks is repeated, until it prints what the page shows.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Reader<'a> {
    pub cluster: &'a Cluster,
    pub partner: Partner,
    /// The addresses that the commands so far have named. Outputs must show them exactly.
    stable: Vec<Ipv4Addr>,
    faults: Vec<String>,
}

pub fn start_cluster() -> Cluster {
    Cluster::laid_out(Layout {
        furnished: true,
        ..Layout::default()
    })
}

/// All that the lab changes in a command: it has its own images and CNI folders, and its partner's
/// authority is not a public one.
fn for_the_lab(script: &str) -> String {
    let mount = json!({"name": "trust", "mountPath": "/etc/ssl/certs"});
    let trust = json!({"spec": {
        "volumes": [{"name": "trust", "configMap": {"name": "trust"}}],
        "containers": [{"name": "billing", "volumeMounts": [mount]}],
    }});
    let curl = format!("--image={TOOLS_IMAGE} --override-type=strategic --overrides='{trust}'");
    let agent = format!(
        "agent.enabled=true,agent.cni.binDir={CNI_BIN_DIR},agent.cni.confDir={CNI_CONF_DIR}"
    );
    script
        .replace("--image=curlimages/curl", &curl)
        .replace("alpine/socat", TOOLS_IMAGE)
        .replace("agent.enabled=true", &agent)
}

impl<'a> Reader<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        // A new user's cluster has neither the lab's namespace nor its client Pods.
        cluster.kubectl("config set-context --current --namespace=default");
        cluster.kubectl("delete pods --all --grace-period=1 --wait=false");
        cluster.kubectl("delete namespace egress");
        link_dist(cluster);
        let reader = Self {
            partner: Partner::start(cluster),
            stable: Vec::new(),
            faults: Vec::new(),
            cluster,
        };
        reader.trust_the_partner("default");
        reader
    }

    pub fn trust_the_partner(&self, namespace: &str) {
        let path = format!("/api/v1/namespaces/{namespace}");
        let data = json!({"ca-certificates.crt": self.partner.ca()});
        let trust = json!({"metadata": {"name": "trust"}, "data": data});
        (self.cluster).write("POST", &format!("{path}/configmaps"), &trust);
        until("the namespace admits Pods", || {
            let account = format!("{path}/serviceaccounts/default");
            self.cluster.api(&account).is_some()
        });
    }

    /// Runs a step, and returns its output. A wrong output is noted for [`Reader::finish`], so that
    /// one run shows every page that needs mending.
    #[track_caller]
    pub fn follow(&mut self, step: &Step) -> String {
        self.stable.extend(page::addresses(&step.script));
        let script = format!(
            "set -e\nexec 2>&1\noutfall() {{ \"$BIN\" \"$@\"; }}\n{}",
            for_the_lab(&step.script)
        );
        let start = Instant::now();
        loop {
            let mut shell = self.cluster.shell(&script);
            shell.env("BIN", binary());
            let end = self.cluster.run(shell);
            let is_right = end.status.success() != step.shows_a_failure()
                && step.matches(&end.stdout, &self.stable);
            if !is_right && step.is_repeatable() && start.elapsed() < PATIENCE {
                thread::sleep(Duration::from_secs(1));
                continue;
            }
            let (took, output) = (start.elapsed(), end.stdout);
            let transcript = format!("$ {}{output}[{}, {took:.0?}]\n", step.script, end.status);
            println!("{transcript}");
            if !is_right {
                let fault = format!("{transcript}but the page shows\n{}", step.shown);
                self.faults.push(fault);
            }
            return output;
        }
    }

    #[track_caller]
    pub fn follow_page(&mut self, name: &str) {
        for step in page::steps(name) {
            self.follow(&step);
        }
    }

    /// Every packet that has come for the partner's API had one of these sources, and each came.
    #[track_caller]
    pub fn assert_sources(&self, sources: &[IpAddr]) {
        let expected = BTreeSet::from_iter(sources.iter().copied());
        assert_eq!(self.partner.sources_at("api.partner"), expected);
    }

    #[track_caller]
    pub fn finish(self) {
        assert!(self.faults.is_empty(), "\n{}", self.faults.join("\n"));
    }
}
