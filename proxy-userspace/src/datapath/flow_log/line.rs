//! What a line of the flow log says.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use proxy_common::{
    flow::{Ending, Event},
    time::Tick,
};
use serde::{Serialize, Serializer};

use crate::{
    datapath::scan::Directory,
    model::{
        ServiceName,
        traffic::{ByDirection, ClientPod, FlowProtocol, Refusal},
    },
};

#[derive(Serialize)]
pub struct Line {
    #[serde(serialize_with = "rfc3339")]
    time: SystemTime,
    event: &'static str,
    #[serde(flatten)]
    subject: Subject,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Subject {
    Flow(Flow),
    Refusal(Refusal),
}

#[derive(Serialize)]
struct Flow {
    service: ServiceName,
    protocol: FlowProtocol,
    client: SocketAddr,
    #[serde(flatten)]
    pod: Option<ClientPod>,
    listen: SocketAddr,
    /// The address and port that the target saw.
    source: SocketAddr,
    target: SocketAddr,
    #[serde(flatten)]
    end: Option<End>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct End {
    ending: &'static str,
    duration_seconds: f64,
    bytes: ByDirection,
}

impl Line {
    /// `None` if the flow's Service is no longer known.
    pub fn of(event: &Event, directory: &Directory, boot: SystemTime) -> Option<Self> {
        let (time, state) = (boot + Duration::from_nanos(event.nanos), event.flow.state);
        if event.refusal != 0 {
            let (tuple, pod) = (event.flow.original(), event.flow.peer.pod);
            let refusal = directory.describe_refusal(tuple, pod, event.flow.service, event.refusal);
            return Some(Self {
                time,
                event: "refuse",
                subject: Subject::Refusal(refusal),
            });
        }
        let flow = directory.describe(&event.flow, Tick::from_nanos(event.nanos))?;
        let end = (!state.is_live()).then(|| End {
            ending: label(state.ending()),
            duration_seconds: flow.age_seconds,
            bytes: flow.bytes,
        });
        Some(Self {
            time,
            event: if end.is_some() { "close" } else { "open" },
            subject: Subject::Flow(Flow {
                service: flow.service,
                protocol: flow.protocol,
                client: flow.client,
                pod: flow.pod,
                listen: flow.listen,
                source: flow.source,
                target: flow.target,
                end,
            }),
        })
    }
}

fn label(ending: Ending) -> &'static str {
    match ending {
        Ending::FINISHED => "finished",
        Ending::CLIENT_RESET => "client_reset",
        Ending::TARGET_RESET => "target_reset",
        Ending::REFUSED => "refused",
        Ending::UNREACHABLE => "unreachable",
        Ending::EXPIRED => "expired",
        Ending::DISPLACED => "displaced",
        Ending::CUT => "cut",
        _ => "unknown",
    }
}

/// A clock that is set before 1970 shows as 1970.
fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    let time = SystemTime::UNIX_EPOCH.max(*time);
    serializer.collect_str(&humantime::format_rfc3339_micros(time))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proxy_common::{
        address::Protocol,
        flow::{self, Tuple},
        maps::ServiceId,
        reason::Reason,
        tunnel::PodId,
    };
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_is_logged_with_its_pod_even_if_its_policy_is_gone() {
        let directory = Directory {
            names: HashMap::new(),
            backends: HashMap::new(),
            pods: Default::default(),
            tunnel: Default::default(),
        };
        let [client, destination] = ["10.0.0.7:40000", "203.0.113.9:443"];
        let mut flow = flow::Flow::default();
        flow.tuples[0] = Tuple::new(
            Protocol::TCP,
            client.parse().unwrap(),
            destination.parse().unwrap(),
        );
        (flow.service, flow.peer.pod) = (ServiceId(7), PodId(42));
        let refusal = Reason::Forbidden as u64;
        let line = Line::of(
            &Event {
                nanos: 0,
                refusal,
                flow,
            },
            &directory,
            SystemTime::UNIX_EPOCH,
        );
        let expected = json!({
            "time": "1970-01-01T00:00:00.000000Z", "event": "refuse", "protocol": "TCP",
            "client": client, "podId": "0000002a", "destination": destination, "reason": "forbidden",
        });
        assert_eq!(serde_json::to_value(line).unwrap(), expected);
    }
}
