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
    model::{Protocol, ServiceName, traffic::ByDirection},
};

#[derive(Serialize)]
pub struct Line {
    #[serde(serialize_with = "rfc3339")]
    time: SystemTime,
    event: &'static str,
    service: ServiceName,
    protocol: Protocol,
    client: SocketAddr,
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
        let state = event.flow.state;
        let flow = directory.describe(&event.flow, Tick::from_nanos(event.nanos))?;
        let end = (!state.is_live()).then(|| End {
            ending: label(state.ending()),
            duration_seconds: flow.age_seconds,
            bytes: flow.bytes,
        });
        Some(Self {
            time: boot + Duration::from_nanos(event.nanos),
            event: if end.is_some() { "close" } else { "open" },
            service: flow.service,
            protocol: flow.protocol,
            client: flow.client,
            listen: flow.listen,
            source: flow.source,
            target: flow.target,
            end,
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
