//! Targets, networks and URLs.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use hyper::Uri;
use ipnet::IpNet;
use serde::{
    Deserialize, Deserializer,
    de::{SeqAccess, Visitor, value::SeqAccessDeserializer},
};

use super::{
    Fault,
    error::quoted,
    key::{Key, List, Text},
    values,
};
use crate::model::{Target, settings::check_target, witness::DEFAULT_PORT};

pub(super) fn target(text: &str) -> Result<Target, Fault> {
    const ELSEWHERE: &str = "write the unicast address or the DNS name of another host";
    let refuse = |what: &str, cure: &str| Fault::new(format!("{} {what}", quoted(text)), cure);
    if let Some(address) = address(text) {
        return match check_target(address) {
            Ok(()) => Ok(Target::Address(address)),
            Err(why) => Err(refuse(&format!("is {why}"), ELSEWHERE)),
        };
    }
    if text.contains('/') {
        return Err(refuse(
            "is a URL or a network",
            "write one host's address or name alone",
        ));
    }
    if text.parse::<SocketAddr>().is_ok() || text.matches(':').count() == 1 {
        return Err(refuse(
            "has a port",
            "give the port as `targetPort` under `ports`",
        ));
    }
    let name = text.to_ascii_lowercase();
    let last_label = without_root(&name).rsplit('.').next().unwrap_or_default();
    if last_label == "localhost" {
        Err(refuse("is a name for loopback", ELSEWHERE))
    } else if !name.is_ascii() {
        Err(refuse(
            "is not ASCII",
            "write an international name in its xn-- form",
        ))
    } else if !is_dns_name(&name) || last_label.bytes().all(|byte| byte.is_ascii_digit()) {
        Err(refuse(
            "is neither an IP address nor a DNS name",
            "write it as in 192.0.2.10 (no leading zeros), 2001:db8::10 or db.example.com",
        ))
    } else {
        Ok(Target::Name(name))
    }
}

/// The value of `sourceAddress`: one address, or a list with one of each family.
pub(super) enum Sources {
    One(String),
    List(Vec<Text>),
}

impl Default for Sources {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

/// `#[serde(untagged)]` would lose the lines of the list's items.
impl<'de> Deserialize<'de> for Sources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Sources {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an IP address, or a list with one of each family")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self::One(text.trim().to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(Self::List)
    }
}

pub(super) fn sources(key: &Key<Sources>, target: Option<&Target>) -> Result<Vec<IpAddr>, Fault> {
    let Some(value) = key.restriction("write one of the proxy's addresses")? else {
        return Ok(Vec::new());
    };
    let mut sources = match &**value {
        Sources::One(text) => vec![source(text).map_err(|fault| value.place(fault))?],
        Sources::List(items) => Result::from_iter(items.iter().map(|item| item.parse(source)))?,
    };
    sources.sort();
    match (&sources[..], target) {
        ([only], Some(Target::Address(target))) if only.is_ipv4() != target.is_ipv4() => Err(value
            .fault(
                format!("{only} is not of the family of the target {target}"),
                "write an address of the target's family",
            )),
        ([_] | [IpAddr::V4(_), IpAddr::V6(_)], _) => Ok(sources),
        _ => Err(value.fault(
            "this is neither one address nor one of each family",
            "write it as in 192.0.2.5 or [192.0.2.5, \"2001:db8::5\"]",
        )),
    }
}

fn source(text: &str) -> Result<IpAddr, Fault> {
    unicast(
        text,
        "write a unicast address of the proxy, as in 192.0.2.5",
    )
}

/// A floating address, or a member's.
pub(super) fn host(text: &str) -> Result<IpAddr, Fault> {
    if text.contains('/') {
        let problem = format!("{} has a prefix length", quoted(text));
        return Err(Fault::new(problem, "write one address alone"));
    }
    unicast(text, "write a unicast address, as in 192.0.2.50")
}

fn unicast(text: &str, cure: &str) -> Result<IpAddr, Fault> {
    let refuse = |what: &str| Fault::new(format!("{} is {what}", quoted(text)), cure);
    let address = address(text).ok_or_else(|| refuse("not an IP address"))?;
    check_target(address).map_err(|why| refuse(&why.to_string()))?;
    Ok(address)
}

/// A list that restricts traffic. `None` if the key is left out.
pub(super) fn networks(key: &List, cure: &str) -> Result<Option<Vec<IpNet>>, Fault> {
    let parse = |list: &List| list.parse_each(network);
    key.restriction(cure)?.map(parse).transpose()
}

/// A network in CIDR form, or one address.
pub(super) fn network(text: &str) -> Result<IpNet, Fault> {
    let (host, length) = text
        .split_once('/')
        .map_or((text, None), |(host, length)| (host, Some(length)));
    let network = match length {
        None => address(host).map(IpNet::from),
        Some(length) => (host.parse().ok().zip(length.parse().ok()))
            .and_then(|(host, length)| IpNet::new(host, length).ok()),
    };
    match network {
        None => Err(Fault::new(
            format!("{} is not a network", quoted(text)),
            "write it as in 10.89.0.0/16 or fd00::/64, or give one address",
        )),
        Some(network) if network.addr() != network.addr().to_canonical() => Err(Fault::new(
            format!("{network} is IPv4 written as IPv6, and would match no client"),
            "write it as an IPv4 network",
        )),
        Some(network) if network != network.trunc() => Err(Fault::new(
            format!("{network} has bits set beyond its prefix"),
            format!(
                "write {} for the network or {host} for the one host",
                network.trunc()
            ),
        )),
        Some(network) => Ok(network),
    }
}

pub(super) fn health_check(text: &str) -> Result<Uri, Fault> {
    let cure = "write the Service's own health URL, as in http://orders-db.egress.svc:9002/healthz";
    url(text, cure)
}

/// Where a witness listens. With no port given, it is the witness's default.
pub(super) fn witness(text: &str) -> Result<Uri, Fault> {
    let cure = "write the witness's address alone, as in http://192.0.2.21:9003";
    let given = url(text, cure)?;
    if given.path() != "/" || given.query().is_some() {
        return Err(Fault::new(format!("{} has a path", quoted(text)), cure));
    }
    let (host, port) = (given.host().unwrap_or_default(), given.port_u16());
    url(
        &format!("http://{host}:{}", port.unwrap_or(DEFAULT_PORT)),
        cure,
    )
}

/// Errors do not quote it, since its query may hold a token.
pub(super) fn webhook(text: &str) -> Result<Uri, Fault> {
    let cure = "write it as in http://127.0.0.1:9006/move";
    url_of(&["http", "https"], text, "the URL", cure)
}

fn url(text: &str, cure: &str) -> Result<Uri, Fault> {
    url_of(&["http"], text, &quoted(text), cure)
}

/// A URL of one of these schemes, in one spelling. Errors call it `shown`.
fn url_of(schemes: &[&str], text: &str, shown: &str, cure: &str) -> Result<Uri, Fault> {
    let refuse = |what: &str| Fault::new(format!("{shown} {what}"), cure);
    if text.split('/').take(3).any(|part| part.contains('@')) {
        // Not quoted: errors are logged.
        return Err(Fault::new(
            "the URL holds credentials",
            "remove them; the proxy sends none",
        ));
    }
    let uri: Uri = text.parse().map_err(|_| refuse("is not a URL"))?;
    let scheme = uri.scheme_str().filter(|scheme| schemes.contains(scheme));
    let (Some(scheme), Some(authority)) = (scheme, uri.authority()) else {
        let schemes = schemes.join(":// or ");
        return Err(refuse(&format!("does not begin with {schemes}://")));
    };
    let host = match without_root(authority.host()) {
        bare if address(bare).is_some() => bare.to_ascii_lowercase(),
        _ => authority.host().to_ascii_lowercase(),
    };
    if address(&host).is_none() && !is_dns_name(&host) {
        return Err(refuse("has no valid host"));
    }
    let port = match authority.as_str().strip_prefix(authority.host()) {
        Some("") => String::new(),
        rest => rest
            .and_then(|rest| values::port(rest.strip_prefix(':')?).ok())
            .map(|port| format!(":{port}"))
            .ok_or_else(|| refuse("has no valid port"))?,
    };
    let query = uri
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    let normal = format!("{scheme}://{host}{port}{}{query}", uri.path());
    normal.parse().map_err(|_| refuse("is not a URL"))
}

fn address(text: &str) -> Option<IpAddr> {
    let bare = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let address: IpAddr = bare.unwrap_or(text).parse().ok()?;
    Some(address.to_canonical())
}

/// A name keeps its trailing dot, which says that the search list does not apply.
fn without_root(name: &str) -> &str {
    name.strip_suffix('.').unwrap_or(name)
}

fn is_dns_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
    };
    let name = without_root(name);
    name.len() <= 253 && name.split('.').all(is_label)
}
