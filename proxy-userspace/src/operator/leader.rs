//! The lease that lets one operator write.
//!
//! Every change of it names the version that was read, so two claims cannot both succeed. Clocks
//! are never compared: a lease has expired when it has been seen unchanged for its duration.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::net::outage::Outage;

const NAME: &str = "outfall-operator";
const DURATION: Duration = Duration::from_secs(15);
/// A leader that cannot renew stops this long after its last renewal, well before another begins.
const RENEW_WITHIN: Duration = Duration::from_secs(10);
const RENEW_PAUSE: Duration = Duration::from_secs(2);
const LOOK_PAUSE: Duration = Duration::from_secs(1);
const TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Lost {
    #[error("another holds it now, or it was deleted")]
    Taken,
    #[error("it could not be renewed for {RENEW_WITHIN:?}")]
    Unrenewed,
}

pub struct Candidate {
    leases: Api<Lease>,
    identity: String,
    /// Whether the latest look at the lease worked.
    lease_readable: Arc<AtomicBool>,
    seen: Seen,
}

impl Candidate {
    pub fn new(
        client: Client,
        namespace: &str,
        name: &str,
        lease_readable: Arc<AtomicBool>,
    ) -> Self {
        Self {
            leases: Api::namespaced(client, namespace),
            // A restarted container must not pass for its predecessor.
            identity: format!("{name}_{:08x}", fastrand::u32(..)),
            lease_readable,
            seen: Seen::default(),
        }
    }

    /// Returns once it holds the lease, with the time from which that counts.
    pub async fn win(&mut self) -> Instant {
        let mut outage = Outage::of(format!("read or take the lease {NAME}"), "it cannot lead");
        loop {
            let start = Instant::now();
            let outcome = match timeout(TIME_LIMIT, self.claim()).await {
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => Ok(false),
                Ok(outcome) => outcome.map_err(|cause| cause.to_string()),
                Err(_) => Err("the API server does not answer".into()),
            };
            self.lease_readable
                .store(outcome.is_ok(), Ordering::Relaxed);
            match &outcome {
                Ok(true) => {
                    info!("leading as {}", self.identity);
                    return start;
                }
                Ok(false) => outage.worked(),
                Err(cause) => outage.failed(cause),
            }
            sleep(LOOK_PAUSE).await;
        }
    }

    /// Renews the lease, and returns only when it can no longer be counted on.
    pub async fn hold(&self, mut renewed: Instant) -> Lost {
        loop {
            let attempt = async {
                sleep(RENEW_PAUSE).await;
                let start = Instant::now();
                let renew = |spec: &mut LeaseSpec| spec.renew_time = now();
                (start, timeout(TIME_LIMIT, self.amend(renew)).await)
            };
            match timeout_at(renewed + RENEW_WITHIN, attempt).await {
                Err(_) => return Lost::Unrenewed,
                Ok((start, Ok(Ok(true)))) => renewed = start,
                Ok((_, Ok(Ok(false)))) => return Lost::Taken,
                Ok((_, Ok(Err(cause)))) => warn!("cannot renew the lease: {cause}"),
                Ok((_, Err(_))) => warn!("cannot renew the lease: the API server does not answer"),
            }
        }
    }

    /// Lets the next leader begin at once. If this fails, the lease expires.
    pub async fn resign(&self) {
        let _ = timeout(TIME_LIMIT, self.amend(|spec| spec.holder_identity = None)).await;
    }

    async fn claim(&mut self) -> kube::Result<bool> {
        let found = self.leases.get_opt(NAME).await?;
        let spec = found.as_ref().and_then(|lease| lease.spec.clone());
        if !self.seen.is_free(&spec, &self.identity, Instant::now()) {
            return Ok(false);
        }
        let mut lease = found.unwrap_or_default();
        let transitions = spec.and_then(|spec| spec.lease_transitions);
        lease.metadata.name = Some(NAME.into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: now(),
            renew_time: now(),
            lease_transitions: Some(transitions.map_or(0, |count| count.saturating_add(1))),
            ..Default::default()
        });
        let params = PostParams::default();
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(NAME, &params, &lease).await?,
            None => self.leases.create(&params, &lease).await?,
        };
        Ok(true)
    }

    /// Says whether the lease is this candidate's. Only then is it changed.
    async fn amend(&self, change: impl FnOnce(&mut LeaseSpec)) -> kube::Result<bool> {
        let mut lease = self.leases.get_opt(NAME).await?.unwrap_or_default();
        let is_own = |spec: &&mut LeaseSpec| spec.holder_identity.as_ref() == Some(&self.identity);
        let Some(spec) = lease.spec.as_mut().filter(is_own) else {
            return Ok(false);
        };
        change(spec);
        let params = PostParams::default();
        self.leases.replace(NAME, &params, &lease).await?;
        Ok(true)
    }
}

/// The lease as it was last seen, and since when it has been so.
#[derive(Default)]
struct Seen(Option<(Option<LeaseSpec>, Instant)>);

impl Seen {
    fn is_free(&mut self, spec: &Option<LeaseSpec>, identity: &str, now: Instant) -> bool {
        let before = self.0.take();
        let is_first_look = before.is_none();
        let unchanged = before.filter(|(old, _)| old == spec);
        let since = unchanged.map_or(now, |(_, since)| since);
        self.0 = Some((spec.clone(), since));
        let has_expired = now - since >= DURATION;
        match spec.as_ref().map(|spec| spec.holder_identity.as_deref()) {
            // The holder of a deleted lease may not know yet.
            None => is_first_look || has_expired,
            Some(None | Some("")) => true,
            Some(Some(holder)) => holder == identity || has_expired,
        }
    }
}

fn now() -> Option<MicroTime> {
    Some(MicroTime(Timestamp::now()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes the second of each look, and what it finds. Gives the first at which it is free.
    fn free_at(looks: &[(u64, Option<LeaseSpec>)]) -> Option<u64> {
        let (mut seen, start) = (Seen::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        let mut looks = looks.iter();
        let free = looks.find(|(second, spec)| seen.is_free(spec, "me", at(*second)));
        free.map(|(second, _)| *second)
    }

    /// By a holder whose clock is decades behind.
    fn renewed(second: i64) -> Option<LeaseSpec> {
        Some(LeaseSpec {
            holder_identity: Some("another".into()),
            renew_time: Some(MicroTime(Timestamp::new(second, 0).unwrap())),
            ..Default::default()
        })
    }

    #[test]
    fn a_lease_expires_15_s_after_it_was_last_seen_to_change() {
        let looks = [(0, 1), (14, 1), (15, 2), (29, 2), (30, 2)];
        assert_eq!(
            free_at(&looks.map(|(at, second)| (at, renewed(second)))),
            Some(30)
        );
    }

    #[test]
    fn a_lease_that_was_given_up_is_free_at_once_and_a_deleted_one_is_not() {
        let held = (0, renewed(1));
        assert_eq!(free_at(&[(0, None)]), Some(0));
        assert_eq!(
            free_at(&[held.clone(), (1, Some(LeaseSpec::default()))]),
            Some(1)
        );
        assert_eq!(
            free_at(&[held, (1, None), (15, None), (16, None)]),
            Some(16)
        );
    }
}
