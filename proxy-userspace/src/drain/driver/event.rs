//! Leaves a drain's report as an Event on the Pod, which outlives the Pod and its log.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::{
    k8s::{
        Cluster,
        api::{Api, Error, Outage},
        objects::Event,
        pod::Own,
    },
    model::drain::{Outcome, Report},
};

/// What the API allows in the note of an `events.k8s.io` Event.
const MESSAGE_BYTES: usize = 1024;
const RETRY_AFTER: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(5)];

pub async fn record(cluster: Cluster, reports: mpsc::Receiver<Report>, stop: CancellationToken) {
    if let (Some(api), Some(name)) = (cluster.api, cluster.options.pod) {
        Recorder::new(api, name, cluster.options.node, cluster.pod)
            .run(reports, stop)
            .await;
    }
}

struct Recorder {
    api: Api,
    pod: String,
    node: Option<String>,
    own: Arc<Own>,
    outage: Outage,
}

impl Recorder {
    pub fn new(api: Api, pod: String, node: Option<String>, own: Arc<Own>) -> Self {
        let loss = "a drain's report is only in the log and the termination message";
        Self {
            api,
            pod,
            node,
            own,
            outage: Outage::of("create an Event".into(), loss),
        }
    }

    pub async fn run(mut self, mut reports: mpsc::Receiver<Report>, stop: CancellationToken) {
        loop {
            let report = tokio::select! {
                biased;
                Some(report) = reports.recv() => report,
                () = stop.cancelled() => return,
            };
            match self.send(&self.event(&report, SystemTime::now())).await {
                Ok(()) => self.outage.worked(),
                Err(cause) => self.outage.failed(&cause),
            }
        }
    }

    async fn send(&self, event: &Value) -> Result<(), Error> {
        let mut pauses = RETRY_AFTER.into_iter();
        loop {
            match (self.api.create::<Event>(event).await, pauses.next()) {
                // An earlier try has arrived after all.
                (Ok(()) | Err(Error::Refused { code: 409, .. }), _) => return Ok(()),
                (Err(cause @ Error::Refused { code: ..429, .. }), _) | (Err(cause), None) => {
                    return Err(cause);
                }
                (Err(_), Some(pause)) => tokio::time::sleep(pause).await,
            }
        }
    }

    fn event(&self, report: &Report, now: SystemTime) -> Value {
        let (kind, reason) = match report.outcome {
            Outcome::Safe => ("Normal", "DrainSafe"),
            Outcome::Idle => ("Normal", "DrainIdle"),
            Outcome::Cancelled => ("Normal", "DrainCancelled"),
            Outcome::Deadline => ("Warning", "DrainDeadline"),
        };
        let time = humantime::format_rfc3339_seconds(now).to_string();
        // A name has 253 characters at most, and a Pod's may use them all.
        let stem = self.pod[..self.pod.floor_char_boundary(236)].trim_end_matches(['-', '.']);
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": format!("{stem}.{:016x}", fastrand::u64(..))},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": self.api.namespace,
                "name": self.pod,
                "uid": self.own.uid.get(),
            },
            "type": kind,
            "reason": reason,
            "message": message(report),
            "source": {"component": "outfall", "host": self.node},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        })
    }
}

fn message(report: &Report) -> String {
    let (outcome, seconds) = (report.outcome, report.duration_seconds);
    let mut text = format!("The drain ended {outcome} after {seconds:.1} s");
    let closed = report.closed_idle;
    let closed = (closed > 0).then(|| format!("idle connections closed: {closed}"));
    let open = report.open.iter().map(ToString::to_string);
    let unchecked = (report.unchecked.iter()).map(|name| format!("{name}: no healthCheck"));
    let nodes = Some(report.nodes.to_string()).filter(|text| !text.is_empty());
    let mut omitted = report.omitted;
    for entry in closed.into_iter().chain(open).chain(nodes).chain(unchecked) {
        // Room is kept for the count of the rest.
        if text.len() + entry.len() + 32 <= MESSAGE_BYTES {
            text.extend(["; ", &entry]);
        } else {
            omitted += 1;
        }
    }
    if omitted > 0 {
        text += &format!("; and {omitted} more");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_names_what_was_open_and_counts_what_does_not_fit() {
        let with = |waits| {
            let wait = json!({"service": "db", "reason": "connections", "detail": "1 is open"});
            let open = vec![wait; waits];
            message(&Report {
                outcome: Outcome::Deadline,
                dry_run: false,
                duration_seconds: 7.04,
                open: serde_json::from_value(open.into()).unwrap(),
                unchecked: Vec::new(),
                omitted: 0,
                nodes: Default::default(),
                witness_calls: 0,
                probes: 0,
                closed_idle: 0,
            })
        };
        let short = "The drain ended deadline after 7.0 s; db: connections: 1 is open";
        assert_eq!(with(1), short);
        let long = with(5000);
        let rest = 5000 - long.matches("db:").count();
        assert!(long.len() <= MESSAGE_BYTES && long.ends_with(&format!("; and {rest} more")));
    }
}
