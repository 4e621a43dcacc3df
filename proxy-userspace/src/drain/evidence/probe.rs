//! Asks a Service's health URL who is behind it, on a new connection each time.

use std::{collections::HashSet, net::SocketAddr, time::Duration};

use hyper::Uri;

use super::{
    headers,
    witness::{self, NoEvidence},
};
use crate::{
    drain::decision::{Answer, Event, Probe},
    model::{
        Family,
        witness::{ProbeQuery, ProbeReply, ProbeResult},
    },
    net::{
        dns::{Names, Purpose, Resolver},
        http::{Request, host_and_port},
        own::OwnAddresses,
    },
};

#[derive(Clone)]
pub struct Prober {
    own: OwnAddresses,
    names: Names,
}

impl Prober {
    /// `own` are the addresses that this Pod's answers carry.
    pub fn new(own: impl Into<OwnAddresses>, resolver: Resolver) -> Self {
        let names = Names::new(resolver, Purpose::Probes);
        let own = own.into();
        Self { own, names }
    }

    /// Starts to look up the hosts of these URLs, and forgets others.
    pub fn prepare<'a>(&self, urls: impl Iterator<Item = &'a Uri>) {
        let hosts: HashSet<&str> = urls
            .filter_map(|url| Some(host_and_port(url).ok()?.0))
            .collect();
        self.names.keep_only(&hosts);
        hosts.iter().for_each(|host| self.names.follow(host));
    }

    /// The families in which `url` has to be probed; none while it has never resolved.
    pub fn families(&self, url: &Uri) -> Vec<Family> {
        let addresses = self.addresses(url).unwrap_or_default();
        let offered = |&family: &Family| {
            addresses
                .iter()
                .any(|address| Family::of(address.ip()) == family)
        };
        let ours = |&family: &Family| self.own.get().iter().any(|&own| Family::of(own) == family);
        let mut families: Vec<_> = [Family::V4, Family::V6]
            .into_iter()
            .filter(offered)
            .collect();
        // A Pod is no endpoint in a family that it lacks. With none in common, all are tried.
        if families.iter().any(ours) {
            families.retain(ours);
        }
        families
    }

    /// Sends one probe. The status does not matter: a 503 also tells who answered.
    pub async fn ask(&self, url: &Uri, family: Option<Family>, time_limit: Duration) -> Answer {
        let mut addresses = match self.addresses(url) {
            Ok(addresses) => addresses,
            Err(cause) => return Answer::Lost(cause),
        };
        addresses.retain(|address| family.is_none_or(|family| Family::of(address.ip()) == family));
        let Some(address) = fastrand::choice(addresses) else {
            return Answer::Lost("the name has no address of this family any more".into());
        };
        let request = Request::get(url.clone()).time_limit(time_limit);
        match request.headers_only().send_to(address).await {
            Ok(response) => headers::read(response.headers(), &self.own.get()),
            Err(error) => Answer::Lost(error.to_string()),
        }
    }

    /// Sends a drain's probe, or has its witness send it.
    pub(in crate::drain) async fn send(&self, probe: Probe) -> Event {
        let Probe {
            id,
            family,
            time_limit,
            service,
            ..
        } = probe;
        let Some(via) = probe.via else {
            return Event::Probed(id, self.ask(&probe.url, family, time_limit).await);
        };
        let path = ProbeQuery { service, family }.path();
        // One try only: a second could hide a probe that was on its way here.
        let reply = match self.witness_address(&via) {
            Ok(address) => witness::get::<ProbeReply>(address, &path, time_limit).await,
            Err(cause) => Err(NoEvidence::Unreachable(cause)),
        };
        match reply {
            Ok(reply) => {
                let info = witness::info(&reply.node, &reply.kube_proxy);
                Event::Relayed(id, self.judge(reply.answer), info)
            }
            Err(NoEvidence::Busy) => Event::Declined(id),
            Err(cause) => Event::Probed(id, Answer::Lost(cause.to_string())),
        }
    }

    /// The first address of a listed witness, in a family that this Pod has if there is one.
    fn witness_address(&self, url: &Uri) -> Result<SocketAddr, String> {
        let foreign = |address: &SocketAddr| {
            self.own
                .get()
                .iter()
                .all(|own| own.is_ipv4() != address.is_ipv4())
        };
        let first = self.addresses(url)?.into_iter().min_by_key(foreign);
        first.ok_or_else(|| "the name has no address".into())
    }

    fn judge(&self, result: ProbeResult) -> Answer {
        match result {
            ProbeResult::Pod { pod, .. } if self.own.get().contains(&pod.to_canonical()) => {
                Answer::Here
            }
            ProbeResult::Pod { pod, draining } => Answer::Elsewhere { pod, draining },
            ProbeResult::Lost { error } => Answer::Lost(witness::plain(&error)),
        }
    }

    fn addresses(&self, url: &Uri) -> Result<Vec<SocketAddr>, String> {
        let (host, port) = host_and_port(url).map_err(|error| error.to_string())?;
        let found = self.names.get(host);
        let found = found.map_err(|error| error.to_string())?;
        Ok(found.into_iter().map(|ip| (ip, port).into()).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[tokio::test]
    async fn a_name_is_probed_in_the_families_that_it_shares_with_the_pod() {
        let (v4, v6): (IpAddr, IpAddr) = ("127.0.0.1".parse().unwrap(), "::1".parse().unwrap());
        let etc = tempfile::tempdir().unwrap();
        std::fs::write(
            etc.path().join("hosts"),
            "::1 both.test\n127.0.0.1 both.test",
        )
        .unwrap();
        let families = async |own: Vec<IpAddr>, url: &str| {
            let prober = Prober::new(own, Resolver::with_files_in(etc.path()));
            prober.names.follow("both.test");
            while prober.names.changes() == 0 {
                tokio::task::yield_now().await;
            }
            prober.families(&url.parse().unwrap())
        };
        let both = families(vec![v4, v6], "http://both.test/").await;
        assert_eq!(both, [Family::V4, Family::V6]);
        assert_eq!(families(vec![v4], "http://both.test/").await, [Family::V4]);
        assert_eq!(families(vec![v4], "http://[::1]:9002/").await, [Family::V6]);
    }
}
