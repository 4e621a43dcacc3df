//! Leaves a drain's report as an Event on the Pod, which outlives the Pod and its log.
//!
//! kube's `Recorder` would need a right on `events.k8s.io`, which installed Roles lack.

use std::{collections::BTreeMap, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::{
    k8s::{
        Cluster,
        api::{Error, Outage},
    },
    model::drain::{DEADLINE_EVENT, OPEN_FLOWS_ANNOTATION, Outcome, Reason, Report, Wait},
};

/// What the API allows in the note of an `events.k8s.io` Event.
const MESSAGE_BYTES: usize = 1024;
/// That many of the longest names fit in an object's annotations.
const MOST_ANNOTATED: usize = 1000;
/// One retry after 0.2 s, which an exit still waits for, and one after 5 s.
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_factor(25.0)
    .with_max_times(2);

/// Leaves an Event for each report. Ends once `stop` is cancelled and none is left to send.
pub async fn record(
    cluster: Cluster,
    mut reports: mpsc::Receiver<Report>,
    stop: CancellationToken,
) {
    let (Some(client), Some(pod)) = (&cluster.client, &cluster.options.pod) else {
        return;
    };
    let api = Api::<Event>::default_namespaced(client.clone());
    let loss = "a drain's report is only in the log and the termination message";
    let mut outage = Outage::of("create an Event".into(), loss);
    loop {
        let report = tokio::select! {
            biased;
            Some(report) = reports.recv() => report,
            () = stop.cancelled() => return,
        };
        let (event, params) = (
            event(&cluster, client.default_namespace(), pod, &report),
            PostParams::default(),
        );
        let create = || async { api.create(&params, &event).await.map_err(Error::from) };
        let may_pass = |error: &Error| !matches!(error, Error::Refused { code: ..429, .. });
        match create.retry(RETRIES).when(may_pass).await {
            // A conflict means that an earlier try has arrived after all.
            Ok(_) | Err(Error::Refused { code: 409, .. }) => outage.worked(),
            Err(cause) => outage.failed(&cause),
        }
    }
}

fn event(cluster: &Cluster, namespace: &str, pod: &str, report: &Report) -> Event {
    let (kind, reason) = match report.outcome {
        Outcome::Safe => ("Normal", "DrainSafe"),
        Outcome::Idle => ("Normal", "DrainIdle"),
        Outcome::Cancelled => ("Normal", "DrainCancelled"),
        Outcome::Deadline => ("Warning", DEADLINE_EVENT),
    };
    // A name has 253 characters at most, and a Pod's may use them all.
    let stem = pod[..pod.floor_char_boundary(236)].trim_end_matches(['-', '.']);
    let now = Some(Time(Timestamp::now()));
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{stem}.{:016x}", fastrand::u64(..))),
            annotations: open_flows(report)
                .map(|open| [(OPEN_FLOWS_ANNOTATION.into(), open)].into()),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(namespace.into()),
            name: Some(pod.into()),
            uid: cluster.pod.uid.get().cloned(),
            ..ObjectReference::default()
        },
        type_: Some(kind.into()),
        reason: Some(reason.into()),
        message: Some(message(report)),
        source: Some(EventSource {
            component: Some("outfall".into()),
            host: cluster.options.node.clone(),
        }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        count: Some(1),
        ..Event::default()
    }
}

/// The operator tells each Service's team.
fn open_flows(report: &Report) -> Option<String> {
    let is_cut =
        |wait: &&Wait| report.outcome == Outcome::Deadline && wait.reason == Reason::Connections;
    let waits = report.open.iter().filter(is_cut);
    let open = waits.filter_map(|wait| Some((wait.service.as_ref()?, &wait.detail)));
    let open = BTreeMap::from_iter(open.take(MOST_ANNOTATED));
    serde_json::to_string(&open)
        .ok()
        .filter(|_| !open.is_empty())
}

fn message(report: &Report) -> String {
    let (outcome, seconds) = (report.outcome, report.duration_seconds);
    let mut text = format!("The drain ended {outcome} after {seconds:.1} s");
    let closed = report.closed_idle;
    let closed = (closed > 0).then(|| format!("idle connections closed: {closed}"));
    let moved = (report.moved_flows).map(|moved| format!("flows moved: {moved}"));
    let open = report.open.iter().map(ToString::to_string);
    let unchecked = (report.unchecked.iter()).map(|name| format!("{name}: no healthCheck"));
    let nodes = Some(report.nodes.to_string()).filter(|text| !text.is_empty());
    let mut omitted = report.omitted;
    for entry in closed
        .into_iter()
        .chain(moved)
        .chain(open)
        .chain(nodes)
        .chain(unchecked)
    {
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
    use serde_json::json;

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
                moved_flows: None,
            })
        };
        let short = "The drain ended deadline after 7.0 s; db: connections: 1 is open";
        assert_eq!(with(1), short);
        let long = with(5000);
        let rest = 5000 - long.matches("db:").count();
        assert!(long.len() <= MESSAGE_BYTES && long.ends_with(&format!("; and {rest} more")));
    }
}
