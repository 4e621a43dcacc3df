//! `/etc/hosts` and `/etc/resolv.conf`, read as the C library reads them.

use std::{
    collections::HashMap,
    env,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use hickory_resolver::proto::rr::Name;

// The limits of resolv.conf(5).
const MOST_SERVERS: usize = 3;
const MOST_DOTS: u32 = 15;
const LONGEST_TIMEOUT: u32 = 30;

/// By name in lower case. A trailing dot is part of the name.
pub(super) type Hosts = HashMap<String, Vec<IpAddr>>;

pub(super) fn hosts(file: &[u8]) -> Hosts {
    let mut hosts = Hosts::new();
    for line in String::from_utf8_lossy(file)
        .trim_start_matches('\u{feff}')
        .lines()
    {
        let mut words = line.split('#').next().unwrap_or(line).split_whitespace();
        if let Some(Ok(address)) = words.next().map(str::parse) {
            for name in words {
                hosts
                    .entry(name.to_ascii_lowercase())
                    .or_default()
                    .push(address);
            }
        }
    }
    hosts
}

pub(super) struct Conf {
    pub servers: Vec<IpAddr>,
    pub search: Vec<Name>,
    pub ndots: usize,
    pub timeout: Duration,
    pub edns0: bool,
    pub use_vc: bool,
    pub no_aaaa: bool,
    pub no_tld_query: bool,
}

impl Conf {
    /// The file, with `LOCALDOMAIN` and `RES_OPTIONS` on top. What cannot be read is passed over.
    pub fn new(file: &[u8]) -> Self {
        let mut text = file.to_vec();
        for (keyword, variable) in [("search", "LOCALDOMAIN"), ("options", "RES_OPTIONS")] {
            if let Ok(value) = env::var(variable) {
                text.extend(format!("\n{keyword} {value}").bytes());
            }
        }
        let (conf, errors) = resolv_conf::Config::parse_with_errors(&text);
        for error in errors {
            tracing::debug!("passing over a part of resolv.conf: {error}");
        }
        let listed = conf.nameservers.iter().take(MOST_SERVERS);
        let mut servers = Vec::from_iter(listed.map(IpAddr::from));
        if servers.is_empty() {
            servers.push(Ipv4Addr::LOCALHOST.into());
        }
        let mut search = Vec::from_iter(conf.get_last_search_or_domain().cloned());
        if search.is_empty() && env::var_os("LOCALDOMAIN").is_none() {
            // What follows the first dot of the host's name.
            search.extend(conf.get_system_domain());
        }
        Self {
            servers,
            search: Vec::from_iter(search.iter().flat_map(Name::from_str_relaxed)),
            ndots: conf.ndots.min(MOST_DOTS) as usize,
            timeout: Duration::from_secs(conf.timeout.clamp(1, LONGEST_TIMEOUT).into()),
            edns0: conf.edns0,
            use_vc: conf.use_vc,
            no_aaaa: conf.no_aaaa,
            no_tld_query: conf.no_tld_query,
        }
    }
}
