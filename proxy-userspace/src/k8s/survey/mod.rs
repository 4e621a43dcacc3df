//! What a drain needs from the API to use witnesses. Nothing here runs outside a drain.
//!
//! The witnesses' DaemonSet is read first, and without one nothing else is. Then a `surveyor`
//! follows Services and slices into `routing`, which applies `matching` and `withdrawal` and says
//! when a `marker` is due, and follows nodes and witnesses into the `roster`.

mod marker;
mod matching;
mod objects;
mod roster;
mod routing;
mod surveyor;
#[cfg(test)]
mod tests;
mod withdrawal;

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::FusedFuture};
use marker::Publisher;
use roster::Placement;
use surveyor::Surveyor;
use tokio::{sync::watch, time::sleep};

use super::{
    api::Api,
    mirror::{Mirror, Scope, Table},
    pod,
};
use crate::model::survey::{Brief, OpenBeacon, Survey};

pub const LOSS: &str = "witnesses cannot clear the drain";
/// How long a drain waits to learn whether there are witnesses.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// Where a survey takes place.
#[derive(Clone)]
pub struct Site {
    pub api: Api,
    pub daemon_set: String,
    pub marker_service: String,
    pub node: String,
    pub pod: String,
    pub own: Arc<pod::Own>,
}

/// Keeps `out` up to date until the sender of `briefs` is dropped.
pub async fn run(
    site: Site,
    mut briefs: watch::Receiver<Brief>,
    open: OpenBeacon,
    out: watch::Sender<Survey>,
) {
    let mut publisher = Publisher::new(site.clone(), open);
    let scope = Scope::Named(site.daemon_set.clone());
    let mut daemon_sets = Mirror::new(&site.api, scope, Placement::of);
    let mut placements = Table::new();
    let mut brief = briefs.borrow_and_update().clone();
    let mut surveyor: Option<Surveyor> = None;
    let mut impatience = pin!(sleep(FIRST_ANSWER).fuse());
    loop {
        let work = async {
            match &mut surveyor {
                Some(surveyor) => surveyor.run(&brief, &mut publisher, &out).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            never = work => match never {},
            update = daemon_sets.next() => drop(update.apply_to(&mut placements)),
            () = &mut impatience, if !daemon_sets.is_listed() => {}
            changed = briefs.changed() => match changed {
                Ok(()) => brief = briefs.borrow_and_update().clone(),
                Err(_) => break,
            },
        }
        let Some(placement) = placements.get(&site.daemon_set) else {
            publisher.void();
            surveyor = None;
            let cause = match daemon_sets.trouble() {
                _ if daemon_sets.is_listed() => {
                    format!("there is no DaemonSet {}", site.daemon_set)
                }
                Some(trouble) => trouble.into(),
                None if impatience.is_terminated() => "the API server does not answer".into(),
                None => continue,
            };
            tell(&out, Survey::Unavailable(cause));
            continue;
        };
        if !(surveyor.as_ref()).is_some_and(|it| it.fits(placement, &brief)) {
            publisher.void();
            surveyor = Some(Surveyor::new(&site, placement, &brief));
        }
    }
    drop((surveyor, daemon_sets));
    publisher.close().await;
}

/// Wakes the drain only for news.
fn tell(out: &watch::Sender<Survey>, survey: Survey) {
    out.send_if_modified(|told| {
        let is_news = *told != survey;
        *told = survey;
        is_news
    });
}
