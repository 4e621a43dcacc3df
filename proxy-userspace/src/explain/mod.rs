//! Tells what would become of a connection that a Pod opened now.
//!
//! `read` gathers the [`Facts`] that the caller's rights allow, and the rest is a function of those.
//! A `question` about an EgressService is answered by `service`, and any other by `policy`, which
//! asks the agent's own planner. `carrier` adds what the group's proxies make of it.

mod carrier;
mod facts;
mod policy;
mod question;
mod read;
mod service;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use kube::ResourceExt;
use serde::Serialize;

use self::facts::{Facts, Subject};
pub use self::{
    question::{Destination, Question},
    read::explain,
};
use crate::{
    model::{Port, Protocol},
    operator::api::{Condition, Truth},
};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub namespace: String,
    pub pod: String,
    pub node: Option<String>,
    pub destination: String,
    pub port: Port,
    pub protocol: Protocol,
    /// More than one if the addresses of a name fare differently.
    pub routes: Vec<Route>,
    /// What could not be read, and might change the answer.
    pub not_seen: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// Those of the destination that it holds for.
    pub addresses: Vec<IpAddr>,
    pub verdict: Verdict,
    pub reason: Reason,
    pub message: String,
    /// The policy or EgressService that applies, as `KIND NAMESPACE/NAME`.
    pub resource: Option<String>,
    pub group: Option<String>,
    /// One of these carries it.
    pub proxies: Vec<Proxy>,
    pub standby: Option<Proxy>,
    /// The target sees one of these.
    pub sources: Vec<IpAddr>,
    /// Where an EgressService leads.
    pub target: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Proxy {
    pub pod: Option<String>,
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Proxied,
    /// Outfall has no part in it.
    Direct,
    Refused,
    /// It gets no answer until something is ready, and never goes directly.
    Waiting,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Reason {
    Policy,
    Service,
    HostNetwork,
    OwnPod,
    NoAgent,
    NotSelected,
    Exempt,
    OtherPort,
    OtherDestination,
    PolicyRefused,
    TargetNotAllowed,
    NoSourceAddress,
    ClientNotAllowed,
    NoSuchPort,
    NoSuchService,
    ServiceDown,
    NotReady,
    NoProxies,
    NoAddress,
    NotSeen,
    Masquerade,
    GroupAddress,
}

impl Reason {
    pub fn verdict(self) -> Verdict {
        use Reason::*;
        match self {
            Policy | Service => Verdict::Proxied,
            HostNetwork | OwnPod | NoAgent | NotSelected | Exempt | OtherPort
            | OtherDestination => Verdict::Direct,
            PolicyRefused | TargetNotAllowed | NoSourceAddress | ClientNotAllowed | NoSuchPort
            | NoSuchService | ServiceDown => Verdict::Refused,
            NotReady | NoProxies => Verdict::Waiting,
            NoAddress | NotSeen | Masquerade | GroupAddress => Verdict::Unknown,
        }
    }
}

impl Route {
    fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            addresses: Vec::new(),
            verdict: reason.verdict(),
            reason,
            message: message.into(),
            resource: None,
            group: None,
            proxies: Vec::new(),
            standby: None,
            sources: Vec::new(),
            target: None,
            notes: Vec::new(),
        }
    }

    /// Notes each fault that the resource's status has, unless the message already tells of it.
    fn note_conditions(&mut self, conditions: &[Condition]) {
        for condition in conditions {
            let is_fault = condition.r#type != "Overlapped" && condition.status == Truth::False;
            let tells = |text: &String| text.contains(&condition.message);
            if is_fault && !tells(&self.message) && !self.notes.iter().any(tells) {
                let (kind, reason) = (&condition.r#type, &condition.reason);
                let note = format!("{kind} is False ({reason}): {}", condition.message);
                self.notes.push(note);
            }
        }
    }
}

/// The reason and message of a `Ready` condition that does not hold.
fn why_not_ready(conditions: &[Condition]) -> Option<(&str, &str)> {
    let ready = Condition::find(conditions, Condition::READY).filter(|ready| !ready.holds())?;
    Some((&ready.reason, &ready.message))
}

fn answer(question: &Question, facts: &Facts) -> Explanation {
    let routes = match &facts.subject {
        Subject::Egress(resource) => vec![service::route(question, facts, resource)],
        Subject::Inside(service) => {
            let why = format!("{service} is an ordinary Service, and no policy captures those");
            vec![Route::new(Reason::Exempt, why)]
        }
        Subject::Missing(service) => {
            let why = format!("there is no Service {service}, so the name does not resolve");
            vec![Route::new(Reason::NoSuchService, why)]
        }
        Subject::Hidden(service) => {
            let why = format!("you may not read {service}; ask the team that owns it");
            vec![Route::new(Reason::NotSeen, why)]
        }
        Subject::Host { name, addresses } => policy::routes(question, facts, name, addresses),
    };
    Explanation {
        namespace: facts.namespace(),
        pod: facts.pod.name_any(),
        node: facts.node().map(str::to_owned),
        destination: question.destination.host.to_string(),
        port: question.destination.port,
        protocol: question.protocol,
        routes,
        not_seen: facts.not_seen.clone(),
    }
}
