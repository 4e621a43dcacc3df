//! A witness's HTTP messages, shared with the drains that ask it.
//!
//! | request | answer |
//! |---|---|
//! | `GET /marker?`[`MarkerQuery`] | [`MarkerReply`] |
//! | `GET /probe?`[`ProbeQuery`] | [`ProbeReply`] |
//!
//! Only status 200 is evidence. Any other comes with a [`Problem`](super::status::Problem): 400
//! for a bad query, 404 for what the witness was not set up to dial, 429 past its cap on probes,
//! and 503 while the marker Service has no known address in that family.

use std::{fmt, net::IpAddr, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Family, ServiceName, names::BadName};

pub const DEFAULT_PORT: u16 = 9003;

/// The header in which a marker's endpoint gives its [`Token`], in answer to any `GET`.
pub const MARKER_HEADER: &str = "outfall-marker";

/// The longest that a witness dials for one request. A caller allows this and its round trip.
pub const DIAL_TIME: Duration = Duration::from_secs(1);

/// No reply is longer.
pub const MAX_REPLY_BYTES: usize = 4096;

/// What tells one marker from all others: 128 random bits, written as 32 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a token is 32 hex digits")]
pub struct BadToken;

impl FromStr for Token {
    type Err = BadToken;

    fn from_str(text: &str) -> Result<Self, BadToken> {
        // `from_str_radix` alone would take a sign.
        let is_hex = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let bits = u128::from_str_radix(text, 16).ok().filter(|_| is_hex);
        bits.map(Self).ok_or(BadToken)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Has a new connection from your node to the marker Service been answered with this token?
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MarkerQuery {
    pub token: Token,
    pub family: Family,
}

/// Who answers one new connection from your node to this Service's `healthCheck`?
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeQuery {
    pub service: ServiceName,
    /// `None` leaves the choice to the witness.
    pub family: Option<Family>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MarkerReply {
    pub node: String,
    pub seen: bool,
    /// While not seen, why the last dial failed, if it did. Rules with no endpoint refuse.
    pub error: Option<String>,
    /// The node's kernel has IPVS loaded, whose rules are written one Service at a time.
    /// An older witness leaves it out.
    #[serde(default)]
    pub ipvs: bool,
    pub kube_proxy: KubeProxy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeReply {
    pub node: String,
    pub answer: ProbeResult,
    pub kube_proxy: KubeProxy,
}

/// What one probe met.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ProbeResult {
    /// `pod` is the answer's `Pod-IPv4` header, or without one its `Pod-IPv6`.
    Pod { pod: IpAddr, draining: bool },
    /// No evidence.
    Lost { error: String },
}

/// The health of a node's kube-proxy. It explains a lag, and never clears a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubeProxy {
    pub state: KubeProxyState,
    /// For people, such as "/livez answers 503". It decides nothing, so a reply counts without it.
    #[serde(default)]
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KubeProxyState {
    Healthy,
    Unhealthy,
    /// None is known to run on the node, which is no fault.
    #[default]
    Absent,
}

impl KubeProxyState {
    pub const ALL: [Self; 3] = [Self::Healthy, Self::Unhealthy, Self::Absent];

    /// The word used in JSON and as a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
            Self::Absent => "absent",
        }
    }
}

impl fmt::Display for KubeProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kube-proxy is {}", self.state.as_str())?;
        match &*self.detail {
            "" => Ok(()),
            detail => write!(f, " ({detail})"),
        }
    }
}

/// Why a query was not understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadQuery {
    #[error("the only parameters are {0} and family, once each")]
    Stray(&'static str),
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("family is IPv4 or IPv6")]
    Family,
    #[error(transparent)]
    Token(#[from] BadToken),
    #[error("service: {0}")]
    Service(#[from] BadName),
}

impl MarkerQuery {
    /// Reads the text after the `?`.
    pub fn parse(text: &str) -> Result<Self, BadQuery> {
        let (token, family) = subject_and_family(text, "token")?;
        Ok(Self {
            token: token.parse()?,
            family: family.ok_or(BadQuery::Missing("family"))?,
        })
    }

    /// The path and query to request.
    pub fn path(&self) -> String {
        format!("/marker?token={}&family={}", self.token, self.family)
    }
}

impl ProbeQuery {
    /// Reads the text after the `?`.
    pub fn parse(text: &str) -> Result<Self, BadQuery> {
        let (name, family) = subject_and_family(text, "service")?;
        let service = ServiceName::new(&name)?;
        Ok(Self { service, family })
    }

    /// The path and query to request.
    pub fn path(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair("service", self.service.as_str());
        query.extend_pairs(self.family.map(|family| ("family", family.to_string())));
        format!("/probe?{}", query.finish())
    }
}

fn subject_and_family(
    text: &str,
    name: &'static str,
) -> Result<(String, Option<Family>), BadQuery> {
    let (mut subject, mut family) = (None, None);
    for (key, value) in form_urlencoded::parse(text.as_bytes()) {
        let stray = match (&*key, &*value) {
            ("family", "IPv4") => family.replace(Family::V4).is_some(),
            ("family", "IPv6") => family.replace(Family::V6).is_some(),
            ("family", _) => return Err(BadQuery::Family),
            (key, value) => key != name || subject.replace(value.to_owned()).is_some(),
        };
        if stray {
            return Err(BadQuery::Stray(name));
        }
    }
    Ok((subject.ok_or(BadQuery::Missing(name))?, family))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query_of(path: &str) -> &str {
        path.split_once('?').unwrap().1
    }

    #[test]
    fn any_token_and_any_name_survive_the_query() {
        let mut random = fastrand::Rng::with_seed(6);
        for shift in 0..128 {
            let query = MarkerQuery {
                token: Token(random.u128(..) >> shift),
                family: [Family::V4, Family::V6][shift % 2],
            };
            assert_eq!(MarkerQuery::parse(query_of(&query.path())), Ok(query));
        }
        let query = ProbeQuery {
            service: ServiceName::new("a&family=IPv6 #+%é").unwrap(),
            family: None,
        };
        assert_eq!(ProbeQuery::parse(query_of(&query.path())), Ok(query));
    }

    #[test]
    fn a_mistyped_query_is_refused() {
        let token = Token(7);
        for text in [
            format!("token={token}"),
            format!("token={token}&family=v4"),
            format!("token={token}0&family=IPv4"),
            format!("token=%2B{}&family=IPv4", "1".repeat(31)),
            format!("token={token}&token={token}&family=IPv4"),
            format!("token={token}&family=IPv4&host=a"),
            "family=IPv4".into(),
        ] {
            assert!(MarkerQuery::parse(&text).is_err(), "{text}");
        }
    }
}
