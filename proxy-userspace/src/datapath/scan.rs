//! What a scan of the flow table tells.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use proxy_common::{
    address,
    flow::{self, Phase, Slot, State, Tuple},
    maps::{Backend, BackendId, MAX_SERVICES, ServiceId},
    quota::PortPool,
    reason::Reason,
    time::{Span, Tick},
    tunnel::{PodId, Tunnel},
};

use super::{
    error::Error,
    kernel::{self, FlowTable},
    resets::Resets,
};
use crate::model::{
    Protocol, ServiceName,
    pods::PodDirectory,
    traffic::{ByDirection, Flow, FlowProtocol, FlowState, Refusal, Work},
};

/// The live TCP flows and busy UDP flows, by Service id.
pub fn count(table: &FlowTable, udp_window: Duration) -> Result<Vec<Work>, Error> {
    let (now, window) = (kernel::now(), Span::of(udp_window));
    let mut counts = vec![Work::default(); MAX_SERVICES as usize];
    table.scan_own(|_, Slot { flow, .. }| {
        let work = counts.get_mut(usize::from(flow.service.0));
        match (work.filter(|_| flow.state.is_live()), protocol(flow)) {
            (Some(work), Protocol::Tcp) => work.live_tcp += 1,
            (Some(work), Protocol::Udp) if now.since(flow.last_seen) <= window => {
                work.busy_udp += 1
            }
            _ => {}
        }
    })?;
    Ok(counts)
}

/// What the table refers to.
#[derive(Default)]
pub struct Usage {
    pub services: HashSet<ServiceId>,
    pub backends: HashSet<BackendId>,
    pub listen_ports: BTreeSet<(Protocol, u16)>,
    /// For each Service, the most ports in use towards one of its targets, by whichever Service.
    pub snat_ports: HashMap<ServiceId, u32>,
}

impl Usage {
    /// `visit` gets each slot too.
    pub fn scan(table: &FlowTable, mut visit: impl FnMut(&Slot)) -> Result<Self, Error> {
        let (mut usage, mut live) = (Self::default(), HashMap::new());
        table.scan(|_, slot @ Slot { flow, local, .. }| {
            visit(slot);
            // A wrapped flow came to the tunnel's port, whatever its own is.
            if !flow.is_wrapped() {
                let listen_port = (protocol(flow), flow.original().destination_port.get());
                usage.listen_ports.insert(listen_port);
            }
            let key = (flow.service, local.backend, PortPool::of(flow.reply()));
            *live.entry(key).or_insert(0) += u32::from(flow.state.is_live());
        })?;
        let mut pools: HashMap<PortPool, u32> = HashMap::new();
        for ((.., pool), count) in &live {
            *pools.entry(*pool).or_default() += count;
        }
        for (service, backend, pool) in live.into_keys() {
            usage.services.insert(service);
            usage.backends.insert(backend);
            let most = usage.snat_ports.entry(service).or_default();
            *most = pools[&pool].max(*most);
        }
        Ok(usage)
    }
}

/// What the ids in a slot stand for.
pub struct Directory {
    pub names: HashMap<ServiceId, ServiceName>,
    pub backends: HashMap<BackendId, Backend>,
    pub pods: PodDirectory,
    pub tunnel: Tunnel,
}

impl Directory {
    pub fn resets(&self) -> Resets {
        Resets::new(self.tunnel)
    }

    pub fn backend(&self, slot: &Slot) -> Option<&Backend> {
        self.backends.get(&slot.local.backend)
    }

    /// `None` if its Service is no longer known.
    pub fn describe(&self, flow: &flow::Flow, now: Tick) -> Option<Flow> {
        let seconds = |since: Tick| seconds(now.since(since));
        let client = flow.original().sender();
        Some(Flow {
            service: self.names.get(&flow.service)?.clone(),
            protocol: shown_protocol(flow.original()),
            state: match flow.state.phase() {
                Phase::OPENING => FlowState::Opening,
                _ if flow.state.has_any(State::ANY_FIN) => FlowState::HalfClosed,
                _ => FlowState::Established,
            },
            client,
            pod: (flow.is_wrapped()).then(|| self.pods.identify(flow.peer.pod, client.ip())),
            listen: flow.original().receiver(),
            source: flow.reply().receiver(),
            target: flow.reply().sender(),
            age_seconds: seconds(flow.created),
            silent_seconds: seconds(flow.last_seen),
            idle_seconds: seconds(flow.last_payload),
            bytes: by_direction(flow.bytes),
        })
    }

    pub fn describe_live(&self, slot: &Slot, now: Tick) -> Option<Flow> {
        (slot.flow.state.is_live()).then(|| self.describe(&slot.flow, now))?
    }

    /// `reason` is the number of a [`Reason`].
    pub fn describe_refusal(
        &self,
        tuple: &Tuple,
        pod: PodId,
        service: ServiceId,
        reason: u64,
    ) -> Refusal {
        let label = (Reason::LABELS.iter()).find(|(known, _)| *known as u64 == reason);
        Refusal {
            service: self.names.get(&service).cloned(),
            protocol: shown_protocol(tuple),
            client: tuple.sender(),
            pod: self.pods.identify(pod, tuple.source.into()),
            destination: tuple.receiver(),
            reason: label.map_or("unknown", |(_, label)| label).to_owned(),
        }
    }
}

pub fn seconds(span: Span) -> f64 {
    span.duration().as_millis() as f64 / 1000.0
}

fn shown_protocol(tuple: &Tuple) -> FlowProtocol {
    match tuple.protocol {
        address::Protocol::TCP => FlowProtocol::Tcp,
        address::Protocol::UDP => FlowProtocol::Udp,
        _ => FlowProtocol::Icmp,
    }
}

/// A ping counts with UDP.
fn protocol(flow: &flow::Flow) -> Protocol {
    if flow.protocol() == address::Protocol::TCP {
        Protocol::Tcp
    } else {
        Protocol::Udp
    }
}

pub fn by_direction([to_target, to_client]: [u64; 2]) -> ByDirection {
    ByDirection {
        to_target,
        to_client,
    }
}
