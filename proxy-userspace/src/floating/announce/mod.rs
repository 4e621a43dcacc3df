//! Tells the network that the floating addresses are now at this member.
//!
//! How depends on the network: `l2` serves a shared segment, `route` a routing daemon, and
//! `webhook` a cloud's API. Each tries until it succeeds, or until the announcement is replaced.

mod l2;
mod route;
mod webhook;

use std::{future::pending, net::IpAddr};

use tokio::sync::watch;

use crate::model::floating::{AddressLink, Announce};

#[derive(Clone, Debug, PartialEq)]
pub struct Announcement {
    pub how: Announce,
    pub addresses: Vec<AddressLink>,
    pub member: IpAddr,
    pub node: Option<String>,
    pub epoch: u64,
}

/// Success, or a sentence on why an announcement fails.
type Outcome = Result<(), String>;

/// Announces each value that `wanted` takes, and withdraws at `None`. Calls `report(epoch, Ok(()))`
/// once that announcement has succeeded, and with an error while it fails and is retried. It ends
/// only by being dropped, which withdraws too.
pub async fn follow(
    mut wanted: watch::Receiver<Option<Announcement>>,
    has_lease: impl Fn() -> bool,
    report: impl Fn(u64, Outcome),
) {
    let mut announcer = Announcer::default();
    loop {
        let current = wanted.borrow_and_update().clone();
        let announce = async {
            announcer.withdraw_other_modes(current.as_ref().map(|current| &current.how));
            if let Some(current) = &current {
                let report = |outcome| report(current.epoch, outcome);
                announcer.announce(current, &has_lease, &report).await;
            }
            pending().await
        };
        let replaced = async {
            if wanted.wait_for(|next| *next != current).await.is_err() {
                pending().await
            }
        };
        tokio::select! {
            // First, so that nothing more is sent for addresses that have moved on.
            biased;
            () = replaced => {}
            () = announce => {}
        }
    }
}

/// What outlasts one announcement, so that the next one leaves no gap.
#[derive(Default)]
struct Announcer {
    segment: l2::Segment,
    routes: route::Routes,
}

impl Announcer {
    fn withdraw_other_modes(&mut self, how: Option<&Announce>) {
        if !matches!(how, Some(Announce::L2)) {
            self.segment.withdraw();
        }
        if !matches!(how, Some(Announce::Route { .. })) {
            self.routes.withdraw();
        }
    }

    async fn announce(
        &mut self,
        announcement: &Announcement,
        has_lease: &impl Fn() -> bool,
        report: &impl Fn(Outcome),
    ) {
        let addresses = &announcement.addresses;
        match &announcement.how {
            Announce::L2 => self.segment.announce(addresses, has_lease, report).await,
            Announce::Route { table } => self.routes.announce(*table, addresses, report).await,
            Announce::Webhook { url } => webhook::announce(url, announcement, report).await,
        }
    }
}
