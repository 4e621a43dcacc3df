//! Brings one Pod of the plan into force: its entries first, and then its filters.

use std::{collections::HashMap, sync::Arc};

use proxy_common::{
    address::Protocol,
    capture::{Endpoint, Owner},
    flow::Tuple,
    tunnel::PodId,
};
use tracing::{debug, warn};

use super::{
    Capture, close, compile,
    flows::{self, Flows},
    gateways::by_family,
    names::is_name,
    programs,
    routes::Routes,
    sandbox::{Interface, Sandbox, Site},
    sockets,
};
use crate::{
    datapath::{Error, hooks::clsact::Classified, kernel::RawMap},
    model::capture::{self, Entry},
};

/// The selections found so far for one plan, by where its entries lie in memory.
pub type Memo = HashMap<*const [Entry], Owner>;

pub struct Pod {
    pub id: PodId,
    pub index: u16,
    pub site: Site,
    /// `None` until they are in force, and after the gateways' ids have changed.
    pub entries: Option<Arc<[Entry]>>,
    pub routes: Routes,
    pub is_attached: bool,
    /// Its keys in `ESTABLISHED`, if they wait to be compared with its sockets.
    pub unchecked: Vec<Tuple>,
    selection: Owner,
    holds_answers: bool,
}

impl Pod {
    fn endpoint(&self) -> Endpoint {
        Endpoint {
            id: self.id,
            selection: self.selection,
            mtu: self.site.mtu.try_into().unwrap_or(u16::MAX),
            holds_answers: self.holds_answers.into(),
            addresses: by_family(&self.site.addresses),
        }
    }
}

impl Capture {
    /// A Pod whose entries cannot be written still gets its filters, and is refused.
    pub(super) fn add(
        &mut self,
        uid: &str,
        wanted: &capture::Pod,
        memo: &mut Memo,
    ) -> Result<(), Error> {
        let (id, sandbox) = (
            PodId::of(uid),
            Sandbox::find(&wanted.netns, &wanted.interface)?,
        );
        let mut interface = sandbox.interface()?;
        let filter = programs::attached(&mut interface)?;
        let reclaimed = self.reclaim(id, &sandbox, filter.map(|filter| filter.class));
        let index = match reclaimed {
            Some(index) => index,
            None => {
                let index = self.endpoints.allocate()?;
                if filter.is_none() {
                    let older = sockets::connected(&sandbox, Protocol::UDP);
                    (older.and_then(|older| self.flows.seed(index, id, older)))
                        .unwrap_or_else(|error| warn!(uid, "older sockets are captured: {error}"));
                }
                index
            }
        };
        let mut pod = Pod {
            id,
            index,
            site: Site::new(sandbox, &interface),
            entries: None,
            routes: Routes::default(),
            is_attached: false,
            unchecked: Vec::new(),
            selection: self.refusal,
            holds_answers: false,
        };
        let selected = self.select(&mut pod, &wanted.entries, memo);
        let attached = match filter.filter(|_| reclaimed.is_none()) {
            Some(other) => self.cut_over(&mut pod, &mut interface, other),
            None => self.attach(&mut pod, &mut interface).map(drop),
        };
        debug!(uid, index, "capturing");
        self.pods.insert(uid.to_owned(), pod);
        selected.and(attached)
    }

    /// Replaces a filter whose flows cannot be adopted. The new programs would take its wrapped
    /// connections for older ones, and send them directly, so those are reset. Of the old
    /// `ESTABLISHED` only the keys are read, which are the same in every layout.
    fn cut_over(
        &mut self,
        pod: &mut Pod,
        interface: &mut Interface,
        old: Classified,
    ) -> Result<(), Error> {
        let established = RawMap::open(&programs::maps_of(old.program)?, "ESTABLISHED")?;
        let bar = |flows: &Flows, pod: &Pod| {
            let mut barred = Vec::new();
            for ends in sockets::connected(&pod.site.sandbox, Protocol::TCP)? {
                let key = flows::key(old.class, Protocol::TCP, ends);
                if established.get(bytemuck::bytes_of(&key))?.is_some() {
                    flows.bar(pod.index, pod.id, ends)?;
                    barred.push(ends);
                }
            }
            Ok(barred)
        };
        bar(&self.flows, pod)?;
        self.attach(pod, interface)?;
        // Some may have opened meanwhile.
        close::in_pod(&pod.site.sandbox, &bar(&self.flows, pod)?)
    }

    pub(super) fn update(
        &mut self,
        pod: &mut Pod,
        wanted: &capture::Pod,
        memo: &mut Memo,
    ) -> Result<(), Error> {
        let selected = match &mut pod.entries {
            Some(entries) if Arc::ptr_eq(entries, &wanted.entries) => Ok(()),
            _ => self.select(pod, &wanted.entries, memo),
        };
        if !pod.is_attached {
            self.attach(pod, &mut pod.site.sandbox.interface()?)?;
        }
        selected
    }

    /// Whatever fails, the Pod is left with no less captured than its entries ask for.
    fn select(
        &mut self,
        pod: &mut Pod,
        entries: &Arc<[Entry]>,
        memo: &mut Memo,
    ) -> Result<(), Error> {
        let ids = &self.node.ids;
        let selection = match memo.get(&Arc::as_ptr(entries)) {
            Some(owner) => Ok(*owner),
            None => self.selections.select(&compile::selection(entries, ids)),
        };
        memo.extend((selection.iter()).map(|owner| (Arc::as_ptr(entries), *owner)));
        let routes = Routes::of(entries, ids);
        self.must_review |= pod.is_attached && routes.outdates(&pod.routes);
        (pod.routes, pod.entries) = (routes, None);
        pod.selection = *selection.as_ref().unwrap_or(&self.refusal);
        pod.holds_answers = entries.iter().any(is_name);

        let names = if pod.holds_answers {
            let attended = (self.names).attend((pod.index, pod.id), &pod.site, Some(entries), ids);
            self.endpoints.set(pod.index, pod.endpoint())?;
            attended
        } else {
            self.endpoints.set(pod.index, pod.endpoint())?;
            self.names.forget(pod.index)
        };
        selection.and(names)?;
        pod.entries = Some(entries.clone());
        Ok(())
    }

    /// Follows the interface's addresses and MTU, and puts the filters on it. False if they were there.
    pub(super) fn attach(
        &mut self,
        pod: &mut Pod,
        interface: &mut Interface,
    ) -> Result<bool, Error> {
        let site = Site::new(pod.site.sandbox.clone(), interface);
        let mut names = Ok(());
        if pod.holds_answers && site != pod.site {
            let entries = pod.entries.as_ref();
            names = (self.names).attend((pod.index, pod.id), &site, entries, &self.node.ids);
        }
        if names.is_ok() {
            pod.site = site;
        }
        pod.is_attached = false;
        self.endpoints.set(pod.index, pod.endpoint())?;
        let has_changed = self.programs.attach(interface, pod.index)?;
        pod.is_attached = true;
        names.map(|()| has_changed)
    }
}
