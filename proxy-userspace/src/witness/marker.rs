//! Dials the marker Service, and remembers the tokens that answer.
//!
//! Concurrent drains share the Service, so a dial may meet any of them. Whoever asked for it, what
//! it meets is kept for all. So a caller who finds the rate limit spent loses nothing: the dials that
//! spent it looked for its token too.

use std::{
    collections::{HashSet, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hyper::Uri;
use tokio::{sync::Semaphore, time};

use super::{lock, metrics::Metrics, rate_limit::RateLimit};
use crate::{
    model::{
        Family,
        witness::{DIAL_TIME, MARKER_HEADER, MarkerQuery, Token},
    },
    net::{
        dns::{Names, Purpose, Resolver},
        http::{Request, host_and_port},
    },
};

/// Enough to fill [`DIAL_TIME`], so that a change of the rules is met within one pause.
const DIALS_PER_REQUEST: usize = 10;
/// The time between a request's dials while they fail or hang. Rules with no endpoint reject by
/// ICMP, which the kernel rations, so one dial may hang on although the rules have changed.
const PAUSE: Duration = Duration::from_millis(100);
// The other limits are for each family.
const DIALS_PER_PAUSE: u32 = 20;
const DIALLING_REQUESTS: usize = 32;
/// More than can drain at once in the largest cluster.
const TOKENS: usize = 8192;

pub struct Marker {
    url: Uri,
    names: Names,
    v4: PerFamily,
    v6: PerFamily,
    metrics: Arc<Metrics>,
}

/// One family's share. kube-proxy writes each family's rules apart.
struct PerFamily {
    slots: Semaphore,
    rate_limit: Mutex<RateLimit>,
    seen: Mutex<Tokens>,
}

#[derive(Default)]
struct Tokens {
    tokens: HashSet<Token>,
    oldest_first: VecDeque<Token>,
    /// Why the last dial that ended brought no token.
    error: Option<String>,
}

pub enum Finding {
    Seen,
    NotSeen { error: Option<String> },
}

impl Marker {
    pub fn new(url: Uri, metrics: Arc<Metrics>) -> Self {
        let names = Names::new(Resolver::system(), Purpose::Probes);
        if let Ok((host, _)) = host_and_port(&url) {
            names.follow(host);
        }
        Self {
            url,
            names,
            v4: PerFamily::new(),
            v6: PerFamily::new(),
            metrics,
        }
    }

    /// The last known, so that a drain does not depend on cluster DNS.
    pub fn addresses(&self) -> Result<Vec<SocketAddr>, String> {
        let (host, port) = host_and_port(&self.url).map_err(|error| error.to_string())?;
        let found = self.names.get(host);
        let found = found.map_err(|cause| format!("the marker Service {host}: {cause}"))?;
        Ok(found.into_iter().map(|ip| (ip, port).into()).collect())
    }

    /// Fails when there is nothing to dial, which says nothing about the node's rules.
    pub async fn look_for(&self, query: MarkerQuery, caller: IpAddr) -> Result<Finding, String> {
        let MarkerQuery { token, family } = query;
        let state = match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        };
        let mut addresses = self.addresses()?.into_iter();
        let address = addresses.find(|address| Family::of(address.ip()) == family);
        let address = address.ok_or(format!("the marker Service has no {family} address"))?;
        if let Ok(_slot) = state.slots.try_acquire() {
            let search = self.search(state, address, token, caller);
            if time::timeout(DIAL_TIME, search).await.is_err() {
                let silence = || format!("no answer from {address}");
                lock(&state.seen).error.get_or_insert_with(silence);
            }
        }
        let seen = lock(&state.seen);
        if seen.tokens.contains(&token) {
            return Ok(Finding::Seen);
        }
        let error = seen.error.clone();
        Ok(Finding::NotSeen { error })
    }

    async fn search(&self, state: &PerFamily, address: SocketAddr, token: Token, caller: IpAddr) {
        let mut dials = FuturesUnordered::new();
        let mut left = DIALS_PER_REQUEST;
        let mut next = time::Instant::now();
        while !lock(&state.seen).tokens.contains(&token) {
            tokio::select! {
                biased;
                Some(met) = dials.next() => {
                    // Another drain's marker: the rules work, and only chance was against it.
                    if Result::is_ok(&met) {
                        next = time::Instant::now();
                    }
                    lock(&state.seen).learn(met);
                }
                () = time::sleep_until(next), if left > 0 => {
                    if lock(&state.rate_limit).grants(caller, Instant::now()) {
                        dials.push(self.dial(address));
                    }
                    (left, next) = (left - 1, time::Instant::now() + PAUSE);
                }
                else => return,
            }
        }
    }

    async fn dial(&self, address: SocketAddr) -> Result<Token, String> {
        self.metrics.count_dial("marker");
        let request = Request::get(self.url.clone()).headers_only();
        let response = request.send_to(address).await;
        let response = response.map_err(|error| format!("{address}: {error}"))?;
        let header = response.headers().get(MARKER_HEADER);
        let token = header.and_then(|value| value.to_str().ok()?.parse().ok());
        token.ok_or_else(|| format!("{address}: the answer has no valid Outfall-Marker header"))
    }
}

impl PerFamily {
    fn new() -> Self {
        Self {
            slots: Semaphore::new(DIALLING_REQUESTS),
            rate_limit: Mutex::new(RateLimit::new(PAUSE, DIALS_PER_PAUSE, DIALS_PER_PAUSE)),
            seen: Mutex::default(),
        }
    }
}

impl Tokens {
    fn learn(&mut self, met: Result<Token, String>) {
        if let Ok(token) = met
            && self.tokens.insert(token)
        {
            self.oldest_first.push_back(token);
        }
        if self.oldest_first.len() > TOKENS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.tokens.remove(&oldest);
        }
        self.error = met.err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_tokens_are_kept() {
        let mut seen = Tokens::default();
        let count = TOKENS as u128 + 10;
        for bits in (0..count).flat_map(|bits| [bits, bits]) {
            seen.learn(Ok(Token(bits)));
        }
        assert_eq!(seen.tokens, (10..count).map(Token).collect());
        assert_eq!(seen.oldest_first.len(), TOKENS);
    }
}
