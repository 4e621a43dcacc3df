//! `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, with the rules that Kubernetes' programs follow.
//!
//! hyper-util's matcher has other rules for ports, leading dots and loopback.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::{Uri, header::HeaderValue};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::dialer::endpoint;

/// It leaves the value out, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not of the form [http://][USER:PASSWORD@]HOST[:PORT]")]
pub struct BadVariable(String);

/// Which proxy serves which URL. By default there is none.
#[derive(Clone, Default)]
pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    exempt: Vec<(Hosts, Option<u16>)>,
}

#[derive(Clone)]
pub struct Proxy {
    /// With a port, and without the credentials.
    pub(super) url: Uri,
    /// The value of `Proxy-Authorization`.
    pub(super) authorization: Option<HeaderValue>,
}

#[derive(Clone)]
enum Hosts {
    All,
    Network(IpNet),
    /// The name, and all below it.
    Domain(String),
    /// With a leading dot: only those below it.
    Below(String),
}

impl Proxies {
    pub fn from_env() -> Result<Self, BadVariable> {
        Self::read(|name| std::env::var(name).ok())
    }

    /// One proxy for all `https` URLs. An error names `origin`.
    pub fn only(origin: &str, url: &str) -> Result<Self, BadVariable> {
        Ok(Self {
            https: Some(Proxy::parse(url).ok_or_else(|| BadVariable(origin.into()))?),
            ..Self::default()
        })
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, BadVariable> {
        let set = |name: &str| {
            let mut names = [name.to_owned(), name.to_lowercase()].into_iter();
            names.find_map(|name| Some((variable(&name).filter(|value| !value.is_empty())?, name)))
        };
        let proxy = |name| {
            let parse = |(text, name): (String, _)| Proxy::parse(&text).ok_or(BadVariable(name));
            set(name).map(parse).transpose()
        };
        let exempt = set("NO_PROXY").unwrap_or_default().0.to_lowercase();
        let exempt = exempt.split([',', ' ']).filter(|entry| !entry.is_empty());
        Ok(Self {
            http: proxy("HTTP_PROXY")?,
            https: proxy("HTTPS_PROXY")?,
            exempt: exempt.map(exemption).collect(),
        })
    }

    /// The proxy for a URL. Loopback never has one, and names are not resolved to match a network.
    pub fn to(&self, url: &Uri) -> Option<&Proxy> {
        let (host, port) = endpoint(url)?;
        let host = host.trim_end_matches('.').to_lowercase();
        let ip = host.parse().ok().map(|ip: IpAddr| ip.to_canonical());
        let covers = |hosts: &Hosts| match hosts {
            Hosts::All => true,
            Hosts::Network(network) => ip.is_some_and(|ip| network.contains(&ip)),
            _ if ip.is_some() => false,
            Hosts::Domain(name) => host == *name || host.ends_with(&format!(".{name}")),
            Hosts::Below(suffix) => host.ends_with(suffix),
        };
        let mut exempt = self.exempt.iter();
        if is_loopback(url)
            || exempt.any(|(hosts, only)| only.is_none_or(|only| only == port) && covers(hosts))
        {
            return None;
        }
        match url.scheme_str() {
            Some("https") => self.https.as_ref(),
            _ => self.http.as_ref(),
        }
    }
}

pub fn is_loopback(url: &Uri) -> bool {
    let host = endpoint(url).map_or("", |(host, _)| host.trim_end_matches('.'));
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
}

fn exemption(entry: &str) -> (Hosts, Option<u16>) {
    let address = |ip: IpAddr| Hosts::Network(ip.into());
    if let Ok(network) = entry.parse() {
        return (Hosts::Network(network), None);
    }
    if let Ok(ip) = entry.trim_matches(['[', ']']).parse() {
        return (address(ip), None);
    }
    if let Ok(socket) = entry.parse::<SocketAddr>() {
        return (address(socket.ip()), Some(socket.port()));
    }
    let split = entry.rsplit_once(':');
    let split = split.and_then(|(name, port)| Some((name, Some(port.parse().ok()?))));
    let (name, port) = split.unwrap_or((entry, None));
    let hosts = match name.trim_end_matches('.') {
        "*" => Hosts::All,
        name if name.starts_with("*.") => Hosts::Below(name[1..].into()),
        name if name.starts_with('.') => Hosts::Below(name.into()),
        name => Hosts::Domain(name.into()),
    };
    (hosts, port)
}

impl Proxy {
    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text
            .trim()
            .split_once("://")
            .unwrap_or(("http", text.trim()));
        let (user, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let url: Uri = format!("{scheme}://{address}").parse().ok()?;
        let (_, port) = endpoint(&url).filter(|_| url.scheme_str() == Some("http"))?;
        let colon = if user.contains(':') { "" } else { ":" };
        let credentials = Vec::from_iter(percent_decode_str(user).chain(colon.bytes()));
        let basic = format!("Basic {}", BASE64_STANDARD.encode(credentials));
        Some(Self {
            url: format!("http://{}:{port}", url.host()?).parse().ok()?,
            authorization: basic.parse().ok().filter(|_| !user.is_empty()),
        })
    }
}

/// Its address, without the credentials.
impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.authority().map_or("", |address| address.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Proxies, BadVariable> {
        Proxies::read(|name| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned()))
    }

    fn proxy(proxies: &Proxies, url: &str) -> Option<String> {
        proxies.to(&url.parse().unwrap()).map(Proxy::to_string)
    }

    #[test]
    fn no_proxy_takes_networks_addresses_domains_and_ports() {
        for (list, exempt, proxied) in [
            ("", "127.0.0.9", "10.0.0.1"),
            ("", "LOCALHOST:7", "localhost.test"),
            ("", "[::1]", "[::2]"),
            ("a.test, 10.0.0.0/8", "10.255.0.1:7", "11.0.0.1"),
            ("10.1.2.3/16", "[::ffff:10.1.9.9]", "10.2.2.3"),
            ("fd00::/8", "[fd12::1]:7", "[fe00::1]"),
            ("fd00::1", "[fd00:0::1]", "[fd00::2]"),
            ("[fd00::1]:80", "[fd00::1]", "[fd00::1]:81"),
            ("0.1,10.0.0.2", "10.0.0.2", "10.0.0.1"),
            ("A.test", "b.a.TEST.", "ba.test"),
            ("a.test:7", "a.test:7", "a.test"),
            (".a.test", "b.a.test", "a.test"),
            ("*.a.test", "b.a.test", "a.test"),
        ] {
            let proxies = read(&[("HTTP_PROXY", "p:1"), ("no_proxy", list)]).unwrap();
            let of = |host| proxy(&proxies, &format!("http://{host}/"));
            assert_eq!(
                [of(exempt), of(proxied)],
                [None, Some("p:1".into())],
                "{list}"
            );
        }
        let none = read(&[("HTTP_PROXY", "p:1"), ("NO_PROXY", "*")]).unwrap();
        assert_eq!(proxy(&none, "http://10.0.0.1"), None);
    }

    #[test]
    fn each_scheme_has_its_variable_and_an_empty_one_is_unset() {
        let proxies = read(&[("HTTPS_PROXY", ""), ("https_proxy", "http://[fd00::1]:3/")]).unwrap();
        assert_eq!(proxy(&proxies, "https://a.test").unwrap(), "[fd00::1]:3");
        assert_eq!(proxy(&proxies, "http://a.test"), None);
    }

    #[test]
    fn credentials_are_unescaped_and_never_shown() {
        for (user, basic) in [
            ("a:b", "Basic YTpi"),
            ("a", "Basic YTo="),
            ("me:p%40s+s=&?", "Basic bWU6cEBzK3M9Jj8="),
            ("ab:c", "Basic YWI6Yw=="),
        ] {
            let proxy = Proxy::parse(&format!("http://{user}@p:1")).unwrap();
            assert_eq!(proxy.authorization.as_ref().unwrap(), basic);
            assert_eq!(proxy.to_string(), "p:1");
        }
        for bad in ["socks5://me:secret@p:1", "me:secret@p:99999"] {
            let error = read(&[("http_proxy", bad)]).err().unwrap().to_string();
            assert!(error.starts_with("http_proxy") && !error.contains("secret"));
        }
    }
}
