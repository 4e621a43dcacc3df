//! The gateway's HTTP messages, shared with the commands that call it.
//! `docs/reference/http.md` lists the routes.
//!
//! To show a wait as it goes, hold `POST /drain?wait` or `GET /preshutdown` open and poll
//! `GET /drain` beside it. The held request is answered even if the gateway exits straight after.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    Port, Protocol, ServiceName,
    drain::{Progress, Report},
    floating::FloatingStatus,
    symptoms::{Attempts, Denial, DownCause},
    traffic::{
        ByDirection, ByProtocol, ClientPod, DownAddress, Flow, FlowProtocol, FlowState, Refusal,
    },
};

/// The header in which every answer gives the address that the request came from.
pub const CALLER_HEADER: &str = "outfall-caller";

/// Adds the status key to a request's path. A plain `/status` from a caller that lacks it would get
/// only the part that `outfall wait config` needs, so that is sent an empty one, and refused.
pub fn with_key(path: &str, key: Option<&str>) -> String {
    let Some(key) = key.or((path == "/status").then_some("")) else {
        return path.into();
    };
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let mut query = form_urlencoded::Serializer::new(query.to_owned());
    format!("{path}?{}", query.append_pair("key", key).finish())
}

/// Why a request was refused or failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub uptime_seconds: f64,
    pub pod_ips: Vec<IpAddr>,
    /// Whether `/readyz` passes.
    pub ready: bool,
    pub config: ConfigStatus,
    pub dataplane: DataplaneStatus,
    /// Only an API proxy has it. Its `dataplane` counts connections.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_mode: Option<String>,
    /// Where a gateway serves only its checks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checks_port: Option<Port>,
    /// In the order of their names. Empty if the counters cannot be read.
    pub services: Vec<ServiceStatus>,
    pub drain: DrainStatus,
    /// Only with floating addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floating: Option<FloatingStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfigStatus {
    /// SHA-256 of the config in force, as understood.
    pub hash: String,
    /// Why the latest edit is not in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Settings that differ from those in force until a restart, each as a sentence.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub needs_restart: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DataplaneStatus {
    /// Why it is not attached where it should be, or cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub interfaces: Vec<String>,
    /// Live flows, and copies of another member's. `None` if they cannot be counted.
    pub flows: Option<u64>,
    pub capacity: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceState {
    Up,
    /// The first lookup of its target's name has not ended.
    Resolving,
    AwaitingInterface,
    Down,
    /// No longer in the config, but some of its flows remain.
    Removed,
}

impl ServiceState {
    /// The word used in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Resolving => "resolving",
            Self::AwaitingInterface => "awaiting-interface",
            Self::Down => "down",
            Self::Removed => "removed",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceStatus {
    pub name: ServiceName,
    /// Its number, if it is a policy. It then has no target and no ports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<NonZeroU16>,
    pub state: ServiceState,
    /// Why it is not up. Loopback only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The kind of that cause, if it is down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<DownCause>,
    /// As the config has it. Loopback only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Where new flows go. Loopback only.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    /// The addresses that new flows avoid while there is another. Loopback only.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub down_addresses: Vec<DownAddress>,
    pub ports: Vec<PortStatus>,
    pub active: ByProtocol,
    pub opened: ByProtocol,
    pub packets: ByDirection,
    pub bytes: ByDirection,
    /// Of all reasons together.
    pub drops: u64,
    /// Of all reasons together.
    pub connect_failures: u64,
    #[serde(default, skip_serializing_if = "Attempts::is_zero")]
    pub attempts: Attempts,
    /// Where new flows leave from. This and the next are for loopback, and callers with the key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denials: Vec<Denial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortStatus {
    pub protocol: Protocol,
    pub listen_port: Port,
    /// Loopback only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_port: Option<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainStatus {
    /// True from a drain's first instant until it is cancelled, so also after it has ended.
    pub draining: bool,
    /// The drain, while it waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// The run that only observes, while it waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dry_run: Option<Progress>,
    /// The last drain that ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flows {
    /// At most [`FlowQuery::limit`] of the picked flows.
    pub flows: Vec<FlowStatus>,
    /// How many flows the query picked, or for `DELETE` how many were closed.
    pub total: u64,
}

/// The answer of `GET /flows/refused`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusals {
    /// The latest first, at most [`FlowQuery::limit`].
    pub refused: Vec<RefusalStatus>,
    /// How many the query picked.
    pub total: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RefusalStatus {
    #[serde(flatten)]
    pub refusal: Refusal,
    /// The time since the client last tried.
    pub age_seconds: f64,
}

/// A [`Flow`] as a caller may see it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FlowStatus {
    pub service: ServiceName,
    pub protocol: FlowProtocol,
    pub state: FlowState,
    /// Loopback only.
    #[serde(flatten)]
    pub path: Option<FlowPath>,
    /// Loopback only.
    #[serde(flatten)]
    pub pod: Option<ClientPod>,
    pub age_seconds: f64,
    pub silent_seconds: f64,
    pub idle_seconds: f64,
    pub bytes: ByDirection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowPath {
    pub client: SocketAddr,
    pub listen: SocketAddr,
    pub source: SocketAddr,
    pub target: SocketAddr,
}

impl FlowStatus {
    pub fn new(flow: Flow, with_addresses: bool) -> Self {
        Self {
            path: with_addresses.then_some(FlowPath {
                client: flow.client,
                listen: flow.listen,
                source: flow.source,
                target: flow.target,
            }),
            pod: flow.pod.filter(|_| with_addresses),
            service: flow.service,
            protocol: flow.protocol,
            state: flow.state,
            age_seconds: flow.age_seconds,
            silent_seconds: flow.silent_seconds,
            idle_seconds: flow.idle_seconds,
            bytes: flow.bytes,
        }
    }
}

/// The query of `/flows`: `service=NAME`, `client=ADDRESS_OR_CIDR` and `limit=N`.
///
/// `DELETE` needs at least one filter, and closes every picked flow whatever the limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowQuery {
    pub service: Option<ServiceName>,
    pub client: Option<IpNet>,
    /// How many flows to list, at most [`FlowQuery::MAX_LIMIT`].
    pub limit: usize,
}

impl Default for FlowQuery {
    fn default() -> Self {
        Self {
            service: None,
            client: None,
            limit: Self::DEFAULT_LIMIT,
        }
    }
}

/// Why a query was not understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadQuery {
    #[error("unknown parameter {0:?}; use service, client or limit")]
    Unknown(String),
    #[error("{0} is given twice")]
    Repeated(String),
    #[error("service: {0}")]
    Service(#[from] super::names::BadName),
    #[error("client: {0:?} is neither an address nor a CIDR")]
    Client(String),
    #[error("limit: {0:?} is not a number from 0 to {max}", max = FlowQuery::MAX_LIMIT)]
    Limit(String),
    #[error("unknown parameter {0:?}; the only one is `to`")]
    UnknownForMove(String),
    #[error("{0:?} is not an IP address; name a member as floating.members does")]
    Member(String),
}

impl FlowQuery {
    pub const DEFAULT_LIMIT: usize = 1_000;
    pub const MAX_LIMIT: usize = 10_000;

    /// Reads the text after the `?`. A mistyped filter is an error, or it would pick too much.
    pub fn parse(text: &str) -> Result<Self, BadQuery> {
        let (mut query, mut limit) = (Self::default(), None);
        for (key, value) in form_urlencoded::parse(text.as_bytes()) {
            let repeated = match &*key {
                "service" => query.service.replace(ServiceName::new(&value)?).is_some(),
                "client" => query.client.replace(Self::parse_client(&value)?).is_some(),
                "limit" => limit.replace(Self::parse_limit(&value)?).is_some(),
                _ => return Err(BadQuery::Unknown(key.into())),
            };
            if repeated {
                return Err(BadQuery::Repeated(key.into()));
            }
        }
        query.limit = limit.unwrap_or(query.limit);
        Ok(query)
    }

    /// Reads a CIDR, or one address.
    pub fn parse_client(text: &str) -> Result<IpNet, BadQuery> {
        text.parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| BadQuery::Client(text.into()))
    }

    pub fn parse_limit(text: &str) -> Result<usize, BadQuery> {
        let limit = text.parse().ok().filter(|limit| *limit <= Self::MAX_LIMIT);
        limit.ok_or_else(|| BadQuery::Limit(text.into()))
    }

    /// The path and query to request.
    pub fn path(&self) -> String {
        self.path_under("/flows")
    }

    /// The same, for the refused flows.
    pub fn refused_path(&self) -> String {
        self.path_under("/flows/refused")
    }

    fn path_under(&self, route: &str) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.service.iter().map(|name| ("service", name.as_str())));
        query.extend_pairs(self.client.iter().map(|net| ("client", net.to_string())));
        query.append_pair("limit", &self.limit.to_string());
        format!("{route}?{}", query.finish())
    }

    pub fn has_filter(&self) -> bool {
        self.service.is_some() || self.client.is_some()
    }

    pub fn picks(&self, flow: &Flow) -> bool {
        self.matches(Some(&flow.service), flow.client)
    }

    pub fn picks_refusal(&self, refusal: &Refusal) -> bool {
        self.matches(refusal.service.as_ref(), refusal.client)
    }

    fn matches(&self, service: Option<&ServiceName>, client: SocketAddr) -> bool {
        (self.service.is_none() || self.service.as_ref() == service)
            && self.client.is_none_or(|net| net.contains(&client.ip()))
    }
}

/// The query of `POST /move`: `to=MEMBER`, or nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoveQuery {
    pub to: Option<IpAddr>,
}

impl MoveQuery {
    /// Reads the text after the `?`. A mistyped parameter is an error, or any member would do.
    pub fn parse(text: &str) -> Result<Self, BadQuery> {
        let mut to = None;
        for (key, value) in form_urlencoded::parse(text.as_bytes()) {
            if key != "to" {
                return Err(BadQuery::UnknownForMove(key.into()));
            }
            if to.replace(Self::parse_member(&value)?).is_some() {
                return Err(BadQuery::Repeated(key.into()));
            }
        }
        Ok(Self { to })
    }

    pub fn parse_member(text: &str) -> Result<IpAddr, BadQuery> {
        let address = text.trim().trim_matches(['[', ']']).parse::<IpAddr>();
        let address = address.map_err(|_| BadQuery::Member(text.into()))?;
        Ok(address.to_canonical())
    }

    /// The path and query to request.
    pub fn path(self) -> String {
        self.to
            .map_or("/move".into(), |to| format!("/move?to={to}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_full_of_url_syntax_survives_the_query() {
        let query = FlowQuery {
            service: Some(ServiceName::new("a&client=0.0.0.0/0 #+%é").unwrap()),
            client: Some("fd00::/8".parse().unwrap()),
            limit: 7,
        };
        let uri: hyper::Uri = query.path().parse().unwrap();
        assert_eq!(FlowQuery::parse(uri.query().unwrap()), Ok(query));
    }

    #[test]
    fn a_flows_pod_is_shown_only_with_its_addresses_and_is_read_back() {
        for pod in [
            r#""namespace": "shop", "pod": "a","#,
            r#""podId": "0000002a","#,
            "",
        ] {
            let text = format!(
                r#"{{{pod} "service": "p", "protocol": "ICMP", "state": "opening",
                "client": "10.0.0.1:7", "listen": "192.0.2.1:0", "source": "192.0.2.50:8",
                "target": "192.0.2.1:0", "ageSeconds": 1.0, "silentSeconds": 1.0,
                "idleSeconds": 1.0, "bytes": {{"toTarget": 1, "toClient": 0}}}}"#
            );
            let flow: Flow = serde_json::from_str(&text).unwrap();
            assert_eq!(flow.pod.is_none(), pod.is_empty());
            assert_eq!(FlowStatus::new(flow.clone(), false).pod, None);
            let shown = FlowStatus::new(flow, true);
            let json = serde_json::to_value(&shown).unwrap();
            assert_eq!(json, text.parse::<serde_json::Value>().unwrap());
            assert_eq!(serde_json::from_value::<FlowStatus>(json).unwrap(), shown);
        }
    }

    #[test]
    fn a_mistyped_query_is_refused() {
        let mistakes = [
            "servce=a",
            "service=",
            "service=a&service=b",
            "client=10.0.0",
            "limit=10001",
        ];
        for text in mistakes {
            assert!(FlowQuery::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_move_names_one_member_by_its_address_or_none() {
        let to = |text| MoveQuery::parse(text).map(|query| query.to);
        assert_eq!(to(""), Ok(None));
        assert_eq!(to("to=2001%3Adb8::1"), Ok("2001:db8::1".parse().ok()));
        for text in ["to=", "to=node-2", "too=192.0.2.1", "to=::2&to=::3"] {
            assert!(to(text).is_err(), "{text}");
        }
    }
}
