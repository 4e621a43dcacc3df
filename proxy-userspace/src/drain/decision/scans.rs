//! The third test: scans of the flow table, and how often they are made.

use std::time::Duration;

use crate::model::{
    ServiceName,
    traffic::{Census, Work},
};

/// The pause between scans is four times what the last one took, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// When a scan takes longer than this, the one before it no longer counts.
const OVERDUE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Scans {
    /// When the scan under way was asked for.
    asked_at: Option<Duration>,
    last: Option<Scan>,
    live_tcp: u64,
}

struct Scan {
    began: Duration,
    ended: Duration,
    census: Result<Census, String>,
}

/// One Service in the last scan. Both times err on the side of waiting.
pub(super) struct ServiceScan {
    /// When the scan began.
    pub at: Duration,
    /// When the last flow came, at the latest; zero if before the drain.
    pub arrival: Option<Duration>,
    pub work: Work,
}

impl Scans {
    /// Whether to scan now, because it is time or because one begun from `wanted` on is needed.
    pub fn ask(&mut self, now: Duration, wanted: Option<Duration>) -> bool {
        let due = self.last.as_ref().is_none_or(|last| {
            let cost = last.ended.saturating_sub(last.began);
            let pause = (cost * 4).clamp(MIN_PAUSE, MAX_PAUSE).max(cost);
            now >= last.ended + pause || wanted.is_some_and(|wanted| last.began < wanted)
        });
        let ask = due && self.asked_at.is_none();
        if ask {
            self.asked_at = Some(now);
        }
        ask
    }

    pub fn record(&mut self, now: Duration, census: Result<Census, String>) {
        if let Some(began) = self.asked_at.take() {
            if let Ok(census) = &census {
                self.live_tcp = census.values().map(|work| work.live_tcp).sum();
            }
            self.last = Some(Scan {
                began,
                ended: now,
                census,
            });
        }
    }

    /// The open connections of all Services, when they were last counted.
    pub fn live_tcp(&self) -> u64 {
        self.live_tcp
    }

    /// When the last scan that has ended began.
    pub fn began(&self) -> Option<Duration> {
        self.last.as_ref().map(|scan| scan.began)
    }

    /// The last scan, or why the counts are unknown.
    pub fn census(&self, now: Duration) -> Result<&Census, String> {
        match self.last.as_ref().map(|scan| &scan.census) {
            None => Err("the flows have not been counted yet".into()),
            Some(_) if self.asked_at.is_some_and(|at| now > at + OVERDUE) => {
                Err("the count of the flows is overdue".into())
            }
            Some(Err(cause)) => Err(format!("the flows cannot be counted: {cause}")),
            Some(Ok(census)) => Ok(census),
        }
    }

    pub fn of_service(&self, service: &ServiceName) -> Option<ServiceScan> {
        let scan = self.last.as_ref()?;
        let work = *scan.census.as_ref().ok()?.get(service)?;
        Some(ServiceScan {
            at: scan.began,
            arrival: work.since_arrival.map(|ago| scan.ended.saturating_sub(ago)),
            work,
        })
    }
}
