//! The keys of the API proxy's config.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use hyper::Uri;
use serde_json::{Value, json};

use super::{
    Error, Fault, Format, addresses,
    cursor::{Cursor, Fields},
    drain,
    error::quoted,
    parse_by, schema,
    understood::{Json, digest, time},
    values,
};
use crate::{
    model::api_proxy::{ApiConfig, ApiLimits, Auth, BadName, Grant},
    net::dialer::endpoint,
};

/// With no `healthCheck`, nothing else gives a balancer the time to let go.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(5);

impl Format for ApiConfig {
    fn parse(origin: &str, bytes: &[u8]) -> Result<Self, Error> {
        parse_by(config, origin, bytes)
    }

    fn hash(&self) -> String {
        digest(&api_to_json(self).to_string())
    }
}

fn config(root: Cursor<'_>) -> Result<ApiConfig, Fault> {
    let fields = schema::versioned(
        root,
        &[
            "version",
            "mode",
            "tls",
            "clientCAFile",
            "grants",
            "allowSystem",
            "upstream",
            "healthCheck",
            "shutdownDelay",
            "drain",
            "limits",
        ],
    )?;
    let tls = fields.required("tls", "{certFile: tls.crt, keyFile: tls.key}")?;
    let tls = tls.fields(&["certFile", "keyFile"])?;
    let upstream = fields.optional("upstream")?;
    let upstream = upstream.map(|it| it.fields(&["url", "caFile", "tokenFile"]));
    let upstream = upstream.transpose()?;
    let health_check = fields.read("healthCheck", addresses::health_check)?;
    let drain = fields.optional("drain")?.map(|it| drain::settings(&it));
    let drain = drain.transpose()?.unwrap_or_default();
    let delay = fields.read("shutdownDelay", |text| match values::duration(text)? {
        delay if delay < drain.deadline => Ok(delay),
        _ => Err(Fault::new(
            "it leaves no time before drain.deadline",
            "shorten it, or lengthen the deadline",
        )),
    })?;
    let limits = fields.optional("limits")?.map(|it| limits(&it));
    Ok(ApiConfig {
        auth: auth(&fields, upstream.as_ref())?,
        cert_file: tls.required("certFile", "tls.crt")?.read(path)?,
        key_file: tls.required("keyFile", "tls.key")?.read(path)?,
        upstream: within(upstream.as_ref(), "url", server)?,
        ca_file: within(upstream.as_ref(), "caFile", path)?,
        shutdown_delay: delay.unwrap_or(match health_check {
            Some(_) => Duration::ZERO,
            None => SHUTDOWN_DELAY.min(drain.deadline / 2),
        }),
        health_check,
        drain,
        limits: limits.transpose()?.unwrap_or_default(),
    })
}

fn within<T>(
    section: Option<&Fields<'_>>,
    key: &str,
    read: fn(&str) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    section.map_or(Ok(None), |it| it.read(key, read))
}

fn auth(fields: &Fields<'_>, upstream: Option<&Fields<'_>>) -> Result<Option<Auth>, Fault> {
    let is_auth = fields.read("mode", |text| match &*text.to_ascii_lowercase() {
        "auth" => Ok(true),
        "noauth" => Ok(false),
        _ => Err(Fault::new(
            format!("{} is not a mode", quoted(text)),
            "write auth or noauth",
        )),
    })?;
    if is_auth == Some(false) {
        // Left in place, they would suggest a check that nobody makes.
        let keys = ["clientCAFile", "grants", "allowSystem"].map(|key| (fields, key));
        for (section, key) in keys.into_iter().chain(upstream.map(|it| (it, "tokenFile"))) {
            if let Some(value) = section.optional(key)? {
                let problem = "mode noauth checks no certificate, and sends no token of its own";
                return Err(value.fault(problem, "remove this key, or write `mode: auth`"));
            }
        }
        return Ok(None);
    }
    if let Some(upstream) = upstream
        && upstream.optional("url")?.is_some()
    {
        upstream.required("tokenFile", "token")?;
    }
    let mut auth = Auth {
        client_ca_file: fields.required("clientCAFile", "clients.crt")?.read(path)?,
        token_file: within(upstream, "tokenFile", path)?,
        allow_system: names(fields.optional("allowSystem")?, Auth::check_spelling)?,
        grants: Vec::new(),
    };
    if let Some(list) = fields.optional("grants")? {
        auth.grants = Result::from_iter(list.items()?.map(|it| grant(&it, &auth)))?;
    }
    Ok(Some(auth))
}

fn grant(item: &Cursor<'_>, auth: &Auth) -> Result<Grant, Fault> {
    let fields = item.fields(&["users", "groups", "addGroups"])?;
    let added = fields.required("addGroups", "[viewers]")?;
    let grant = Grant {
        users: names(fields.optional("users")?, Auth::check_spelling)?,
        groups: names(fields.optional("groups")?, Auth::check_spelling)?,
        add_groups: names(Some(added), |name| auth.check(name))?,
    };
    if grant.users.is_empty() && grant.groups.is_empty() {
        return Err(item.fault("the grant applies to nobody", "list its users or groups"));
    }
    Ok(grant)
}

fn names(
    list: Option<Cursor<'_>>,
    check: impl Fn(&str) -> Result<(), BadName>,
) -> Result<Vec<String>, Fault> {
    let name = |item: Cursor<'_>| {
        let text = item.text()?;
        check(text).map(|()| text.to_owned()).map_err(|why| {
            let cure = match why {
                BadName::System => "list it there if you mean it",
                _ => "write the name as a certificate or a role binding has it",
            };
            item.fault(format!("{} {why}", quoted(text)), cure)
        })
    };
    list.map_or(Ok(Vec::new()), |list| list.items()?.map(name).collect())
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
    let Some((url, (host, _))) = url.as_ref().and_then(|it| Some((it, endpoint(it)?))) else {
        return Err(Fault::new(
            "this is not the address of a server",
            "write https://HOST[:PORT], with no path and no user",
        ));
    };
    let is_local = host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    if url.scheme_str() == Some("http") && !is_local {
        return Err(Fault::new(
            "tokens would cross the network in the clear",
            "write https, or a loopback address",
        ));
    }
    Ok(url.clone())
}

fn limits(value: &Cursor<'_>) -> Result<ApiLimits, Fault> {
    let fields = value.fields(&[
        "headerBytes",
        "connections",
        "requests",
        "clientTimeout",
        "idleTimeout",
    ])?;
    let default = ApiLimits::default();
    let number = |key, least| fields.read(key, |text| values::number(text, least..=1 << 20));
    let time = |key| fields.read(key, values::positive_duration);
    Ok(ApiLimits {
        header_bytes: number("headerBytes", 8192)?.unwrap_or(default.header_bytes),
        connections: number("connections", 1)?.unwrap_or(default.connections),
        requests: number("requests", 1)?.unwrap_or(default.requests),
        client_timeout: time("clientTimeout")?.unwrap_or(default.client_timeout),
        idle_timeout: time("idleTimeout")?.unwrap_or(default.idle_timeout),
    })
}

/// The config as understood, which loads again as the same.
pub fn api_to_json(config: &ApiConfig) -> Value {
    let (auth, limits) = (config.auth.as_ref(), &config.limits);
    json!({
        "version": schema::VERSION,
        "mode": config.mode(),
        "tls": {"certFile": config.cert_file, "keyFile": config.key_file},
        "clientCAFile": auth.map(|it| &it.client_ca_file),
        "grants": auth.map(|it| &it.grants),
        "allowSystem": auth.map(|it| &it.allow_system),
        "upstream": {
            "url": config.upstream.as_ref().map(Uri::to_string),
            "caFile": config.ca_file,
            "tokenFile": auth.map(|it| &it.token_file),
        },
        "healthCheck": config.health_check.as_ref().map(Uri::to_string),
        "shutdownDelay": time(config.shutdown_delay),
        "drain": Json(&config.drain),
        "limits": {
            "headerBytes": limits.header_bytes,
            "connections": limits.connections,
            "requests": limits.requests,
            "clientTimeout": time(limits.client_timeout),
            "idleTimeout": time(limits.idle_timeout),
        },
    })
}
