//! The keys of the API proxy's config.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use hyper::Uri;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Error, Fault, Format, addresses,
    canonical::digest,
    drain::{self, DrainKeys},
    error::quoted,
    key::{Key, List, Text},
    parse_by, values, version, yaml,
};
use crate::{
    model::{
        api_proxy::{ApiConfig, ApiLimits, Auth, BadName, Grant},
        spelling::format_duration,
    },
    net::dialer::endpoint,
};

/// With no `healthCheck`, nothing else gives a balancer the time to let go.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(5);

impl Format for ApiConfig {
    fn parse(origin: &str, bytes: &[u8]) -> Result<Self, Error> {
        parse_by(origin, bytes, |text| {
            config(&version::v1_keys(&yaml::read(text)?, text)?)
        })
    }

    fn hash(&self) -> String {
        digest(api_to_json(self))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ConfigKeys {
    version: Text,
    mode: Text,
    tls: Key<TlsKeys>,
    #[serde(rename = "clientCAFile")]
    client_ca_file: Text,
    grants: List<GrantKeys>,
    allow_system: List,
    upstream: Key<UpstreamKeys>,
    health_check: Text,
    shutdown_delay: Text,
    drain: Key<DrainKeys>,
    limits: Key<LimitKeys>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct TlsKeys {
    cert_file: Text,
    key_file: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct UpstreamKeys {
    url: Text,
    ca_file: Text,
    token_file: Text,
}

fn config(keys: &Key<ConfigKeys>) -> Result<ApiConfig, Fault> {
    version::check(&keys.version)?;
    let tls = keys.require("tls", &keys.tls, "{certFile: tls.crt, keyFile: tls.key}")?;
    let health_check = keys.health_check.read(addresses::health_check)?;
    let drain = drain::settings(&keys.drain)?;
    let delay = |text: &str| match values::duration(text)? {
        delay if delay < drain.deadline => Ok(delay),
        _ => Err(Fault::new(
            "it leaves no time before drain.deadline",
            "shorten it, or lengthen the deadline",
        )),
    };
    let default_delay = match health_check {
        Some(_) => Duration::ZERO,
        None => SHUTDOWN_DELAY.min(drain.deadline / 2),
    };
    Ok(ApiConfig {
        auth: auth(keys)?,
        cert_file: (tls.require("certFile", &tls.cert_file, "tls.crt")?).parse(path)?,
        key_file: (tls.require("keyFile", &tls.key_file, "tls.key")?).parse(path)?,
        upstream: keys.upstream.url.read(server)?,
        ca_file: keys.upstream.ca_file.read(path)?,
        shutdown_delay: keys.shutdown_delay.read_or(delay, default_delay)?,
        health_check,
        drain,
        limits: limits(&keys.limits)?,
    })
}

fn auth(keys: &Key<ConfigKeys>) -> Result<Option<Auth>, Fault> {
    let upstream = &keys.upstream;
    let is_auth = |text: &str| match &*text.to_ascii_lowercase() {
        "auth" => Ok(true),
        "noauth" => Ok(false),
        _ => Err(Fault::new(
            format!("{} is not a mode", quoted(text)),
            "write auth or noauth",
        )),
    };
    if !keys.mode.read_or(is_auth, true)? {
        refuse_in_noauth(&keys.client_ca_file)?;
        refuse_in_noauth(&keys.grants)?;
        refuse_in_noauth(&keys.allow_system)?;
        refuse_in_noauth(&upstream.token_file)?;
        return Ok(None);
    }
    if upstream.url.given().is_some() {
        upstream.require("tokenFile", &upstream.token_file, "token")?;
    }
    let client_ca_file = keys.require("clientCAFile", &keys.client_ca_file, "clients.crt")?;
    let mut auth = Auth {
        client_ca_file: client_ca_file.parse(path)?,
        token_file: upstream.token_file.read(path)?,
        allow_system: names(&keys.allow_system, Auth::check_spelling)?,
        grants: Vec::new(),
    };
    auth.grants = Result::from_iter(keys.grants.iter().map(|keys| grant(keys, &auth)))?;
    Ok(Some(auth))
}

/// Left in place, such a key would suggest a check that nobody makes.
fn refuse_in_noauth<T>(key: &Key<T>) -> Result<(), Fault> {
    key.given().map_or(Ok(()), |key| {
        let problem = "mode noauth checks no certificate, and sends no token of its own";
        Err(key.fault(problem, "remove this key, or write `mode: auth`"))
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct GrantKeys {
    users: List,
    groups: List,
    add_groups: List,
}

fn grant(keys: &Key<GrantKeys>, auth: &Auth) -> Result<Grant, Fault> {
    let added = keys.require("addGroups", &keys.add_groups, "[viewers]")?;
    let grant = Grant {
        users: names(&keys.users, Auth::check_spelling)?,
        groups: names(&keys.groups, Auth::check_spelling)?,
        add_groups: names(added, |name| auth.check(name))?,
    };
    if grant.users.is_empty() && grant.groups.is_empty() {
        return Err(keys.fault("the grant applies to nobody", "list its users or groups"));
    }
    Ok(grant)
}

fn names(list: &List, check: impl Fn(&str) -> Result<(), BadName>) -> Result<Vec<String>, Fault> {
    let name = |item: &Text| {
        check(item).map(|()| item.to_string()).map_err(|why| {
            let cure = match why {
                BadName::System => "list it there if you mean it",
                _ => "write the name as a certificate or a role binding has it",
            };
            item.fault(format!("{} {why}", quoted(item)), cure)
        })
    };
    list.iter().map(name).collect()
}

fn path(text: &str) -> Result<PathBuf, Fault> {
    if text.is_empty() || text.contains(char::is_control) {
        // It is not quoted, since it may be a key that was pasted in.
        return Err(Fault::new(
            "this is not a path",
            "write where the file is, and not what is in it",
        ));
    }
    Ok(text.into())
}

fn server(text: &str) -> Result<Uri, Fault> {
    let is_bare = |url: &Uri| url.path() == "/" && url.query().is_none() && !text.contains('@');
    let url = text.parse().ok().filter(is_bare);
    let Some((url, (host, _))) = url.as_ref().and_then(|url| Some((url, endpoint(url)?))) else {
        return Err(Fault::new(
            "this is not the address of a server",
            "write https://HOST[:PORT], with no path and no user",
        ));
    };
    let is_local = host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if url.scheme_str() == Some("http") && !is_local {
        return Err(Fault::new(
            "tokens would cross the network in the clear",
            "write https, or a loopback address",
        ));
    }
    Ok(url.clone())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct LimitKeys {
    header_bytes: Text,
    connections: Text,
    requests: Text,
    client_timeout: Text,
    idle_timeout: Text,
}

fn limits(keys: &LimitKeys) -> Result<ApiLimits, Fault> {
    let default = ApiLimits::default();
    let at_least = |least| move |text: &str| values::number(text, least..=1 << 20);
    let time = values::positive_duration;
    Ok(ApiLimits {
        header_bytes: (keys.header_bytes).read_or(at_least(8192), default.header_bytes)?,
        connections: keys.connections.read_or(at_least(1), default.connections)?,
        requests: keys.requests.read_or(at_least(1), default.requests)?,
        client_timeout: keys.client_timeout.read_or(time, default.client_timeout)?,
        idle_timeout: keys.idle_timeout.read_or(time, default.idle_timeout)?,
    })
}

/// The config's canonical form, which loads again as the same.
pub fn api_to_json(config: &ApiConfig) -> Value {
    let auth = config.auth.as_ref();
    json!({
        "version": version::V1,
        "mode": config.mode(),
        "tls": {"certFile": config.cert_file, "keyFile": config.key_file},
        "clientCAFile": auth.map(|auth| &auth.client_ca_file),
        "grants": auth.map(|auth| &auth.grants),
        "allowSystem": auth.map(|auth| &auth.allow_system),
        "upstream": {
            "url": config.upstream.as_ref().map(Uri::to_string),
            "caFile": config.ca_file,
            "tokenFile": auth.map(|auth| &auth.token_file),
        },
        "healthCheck": config.health_check.as_ref().map(Uri::to_string),
        "shutdownDelay": format_duration(config.shutdown_delay),
        "drain": config.drain,
        "limits": config.limits,
    })
}
