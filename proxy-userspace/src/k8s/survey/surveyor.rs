//! Follows the four collections of a survey, and tells the drain what they add up to.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    Site,
    marker::{Failure, Publisher},
    matching::Front,
    objects::SERVICE_LABEL,
    roster::{self, Member, Placement, Witness},
    routing::Routing,
    tell,
    withdrawal::Slice,
};
use crate::{
    k8s::mirror::{Mirror, Scope, Table},
    model::survey::{Brief, Findings, Survey},
};

/// A review takes time by the Service and by the node, so changes are gathered for this long. A
/// marker's coming and going are told at once.
const GATHER: Duration = Duration::from_millis(50);
/// The longest time between reviews, for what time alone changes.
const TICK: Duration = Duration::from_secs(1);

pub struct Surveyor {
    site: Site,
    /// The digests depend on these two.
    placement: Placement,
    pod_ips: Vec<IpAddr>,
    services: Mirror<Front>,
    slices: Mirror<Slice>,
    nodes: Mirror<Member>,
    pods: Mirror<Witness>,
    routing: Routing,
    members: Table<Member>,
    witnesses: Table<Witness>,
    /// Which parts of `findings` are out of date.
    routing_changed: bool,
    roster_changed: bool,
    findings: Findings,
}

impl Surveyor {
    pub fn new(site: &Site, placement: &Placement, brief: &Brief) -> Self {
        let (api, pod_ips) = (&site.api, brief.pod_ips.clone());
        let witnesses = Scope::Labelled(placement.pod_selector.clone());
        let selecting = placement.clone();
        Self {
            site: site.clone(),
            placement: placement.clone(),
            pod_ips: pod_ips.clone(),
            services: Mirror::new(api, Scope::All, Front::of),
            slices: mirror_slices(site, &pod_ips),
            nodes: Mirror::new(api, Scope::All, move |it| selecting.member(it)),
            pods: Mirror::new(api, witnesses, move |it| Witness::of(it, &pod_ips)),
            routing: Routing::new(&api.namespace, &site.marker_service),
            members: Table::new(),
            witnesses: Table::new(),
            routing_changed: true,
            roster_changed: true,
            findings: Findings::default(),
        }
    }

    pub fn fits(&self, placement: &Placement, brief: &Brief) -> bool {
        self.placement == *placement && self.pod_ips == brief.pod_ips
    }

    /// Dropping the future loses nothing.
    pub async fn run(
        &mut self,
        brief: &Brief,
        publisher: &mut Publisher,
        out: &watch::Sender<Survey>,
    ) -> Infallible {
        self.routing_changed = true;
        loop {
            let retry = self.review(brief, publisher);
            let survey = self.conclude(publisher, &out.borrow());
            tell(out, survey);
            let (reviewed, before) = (Instant::now(), self.urgencies(publisher));
            let mut due = retry.unwrap_or(reviewed + TICK).min(reviewed + TICK);
            while before == self.urgencies(publisher) {
                tokio::select! {
                    biased;
                    () = sleep_until(due) => break,
                    () = self.hear(publisher) => due = due.min(reviewed + GATHER),
                }
            }
        }
    }

    /// What the drain must learn without delay.
    fn urgencies(&self, publisher: &Publisher) -> (bool, bool) {
        (publisher.in_force().is_some(), self.trouble().is_some())
    }

    async fn hear(&mut self, publisher: &mut Publisher) {
        let stands = tokio::select! {
            update = self.services.next() => self.routing.hear_of_service(update, publisher.claim()),
            update = self.slices.next() => self.routing.hear_of_slice(update, publisher.claim()),
            () = publisher.failed() => false,
            update = self.nodes.next() => {
                return self.roster_changed |= update.apply_to(&mut self.members);
            }
            update = self.pods.next() => {
                return self.roster_changed |= update.apply_to(&mut self.witnesses);
            }
        };
        self.routing_changed = true;
        match stands {
            true => publisher.look_for_echo(&self.routing),
            false => publisher.void(),
        }
    }

    fn trouble(&self) -> Option<&str> {
        (self.slices.trouble().or(self.services.trouble()))
            .or(self.nodes.trouble().or(self.pods.trouble()))
    }

    /// Brings the findings and the marker up to date. Returns the time of a marker that must wait.
    fn review(&mut self, brief: &Brief, publisher: &mut Publisher) -> Option<Instant> {
        if publisher.is_overdue() {
            publisher.void();
            self.slices = mirror_slices(&self.site, &self.pod_ips);
        }
        if std::mem::take(&mut self.roster_changed) {
            let roster = roster::draw_up(&self.members, &self.witnesses, &self.site.node);
            renew(&mut self.findings.roster, roster);
        }
        if !(self.routing_changed && self.services.is_listed() && self.slices.is_listed()) {
            return None;
        }
        publisher.sweep(&self.routing);
        let (standings, mut claim) = self.routing.assess(brief);
        renew(&mut self.findings.services, standings);
        // While anything is amiss, a marker may stay but no new one is published.
        let is_held = self.trouble().is_some() && claim.as_ref() != publisher.claim();
        claim.take_if(|_| is_held);
        let retry = publisher.pursue(claim, brief, self.routing.common_port());
        self.routing_changed = is_held || retry.is_some();
        retry
    }

    fn conclude(&self, publisher: &Publisher, told: &Survey) -> Survey {
        let is_complete = (self.services.is_listed() && self.slices.is_listed())
            && (self.nodes.is_listed() && self.pods.is_listed());
        let (trouble, marker_service) = (self.trouble(), &self.site.marker_service);
        if !is_complete {
            return match (told, trouble) {
                // An outage must not turn a drain that has witnesses into one that does without.
                (Survey::Found(findings), _) => Survey::Found(Findings {
                    marker: None,
                    trouble: Some(trouble.unwrap_or("the API is being read anew").into()),
                    ..findings.clone()
                }),
                (_, Some(trouble)) => Survey::Unavailable(trouble.into()),
                (_, None) => told.clone(),
            };
        }
        if !self.routing.has_marker_service() {
            return Survey::Unavailable(format!("there is no Service {marker_service}"));
        }
        let failure = match publisher.failure() {
            Some(Failure::Forbidden(cause)) => return Survey::Unavailable(cause.clone()),
            Some(Failure::Passing(cause)) => Some(&**cause),
            None => None,
        };
        Survey::Found(Findings {
            marker: publisher.in_force().cloned(),
            trouble: trouble.or(failure).map(Into::into),
            ..self.findings.clone()
        })
    }
}

/// One watch carries withdrawals and markers alike, in the order in which kube-proxy gets them.
fn mirror_slices(site: &Site, pod_ips: &[IpAddr]) -> Mirror<Slice> {
    let (pod_ips, node) = (pod_ips.to_vec(), site.node.clone());
    let scope = Scope::Labelled(SERVICE_LABEL.into());
    Mirror::new(&site.api, scope, move |it| Slice::of(it, &pod_ips, &node))
}

/// The drain tells by the pointer what has changed.
fn renew<T: PartialEq>(shared: &mut Arc<T>, latest: T) {
    if **shared != latest {
        *shared = Arc::new(latest);
    }
}
