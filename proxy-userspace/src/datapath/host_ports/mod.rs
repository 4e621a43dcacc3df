//! The gateway's part in avoiding port clashes with the node: see `proxy_common::host`. It says
//! which addresses eBPF is to watch, records the connections that were open before, and expires them.

mod conntrack;
mod table;

use std::collections::HashSet;

use conntrack::Connection;
use proxy_common::{
    flow::Tuple,
    host::AddressPair,
    maps::{Backend, FrontendKey},
};
pub use table::HostTable;

use super::{
    Plan,
    error::Error,
    kernel::{CachedMap, Control, Object},
    routing::Backends,
    services::frontend_key,
};
use crate::net::outage::Outage;

pub struct HostPorts {
    watched: CachedMap<AddressPair, u8>,
    pub table: HostTable,
    control: Control,
    /// Those whose earlier connections this process has recorded.
    pairs: HashSet<AddressPair>,
    frontends: HashSet<FrontendKey>,
    outage: Outage,
}

impl HostPorts {
    pub fn open(object: &Object, control: Control) -> Result<Self, Error> {
        Ok(Self {
            watched: CachedMap::new(object.typed("WATCHED")?)?,
            table: HostTable::open(object, control.clone())?,
            control,
            pairs: HashSet::new(),
            frontends: HashSet::new(),
            outage: Outage::of(
                "list conntrack's connections".into(),
                "a masqueraded one that is older than its target's Service is not protected until it next sends",
            ),
        })
    }

    /// Must come before frontends lead to a new backend: a flow's SYN on the tuple of an idle
    /// connection would get that connection reset.
    pub fn watch(&mut self, backends: &Backends, plan: &Plan) -> Result<(), Error> {
        let pair = |&Backend { target, source, .. }: &Backend| AddressPair { target, source };
        // An open backend's source is a floating address, which no connection of the node has.
        let closed = backends.all().values().filter(|backend| !backend.is_open());
        let pairs: HashSet<_> = closed.map(pair).collect();
        let ports = plan
            .services
            .iter()
            .flat_map(|planned| &planned.service.ports);
        let frontends: HashSet<_> = ports.map(frontend_key).collect();
        // First, so that whatever opens during the dump is seen by eBPF.
        let new_ports = frontends.difference(&self.frontends).map(|key| key.port);
        (self.control).add_to_filter(new_ports, pairs.difference(&self.pairs).copied())?;
        (self.watched).sync(&pairs.iter().map(|pair| (*pair, 1)).collect())?;
        if !pairs.is_subset(&self.pairs) || !frontends.is_subset(&self.frontends) {
            self.record_open(&pairs, &frontends)?;
        }
        (self.pairs, self.frontends) = (pairs, frontends);
        Ok(())
    }

    fn record_open(
        &mut self,
        pairs: &HashSet<AddressPair>,
        frontends: &HashSet<FrontendKey>,
    ) -> Result<(), Error> {
        let is_watched = |tuple: &Tuple| pairs.contains(&AddressPair::of(tuple));
        let is_for_frontend = |tuple: &Tuple| frontends.contains(&FrontendKey::of(tuple));
        let mut found = Vec::new();
        let dumped = conntrack::dump(
            |Connection {
                 original,
                 reply,
                 open,
             }| {
                if is_watched(&reply) || is_for_frontend(&reply) {
                    found.push((reply, open));
                }
                // A target may have dialled the node, but on a listen port it is a client.
                if is_watched(&original) && !is_for_frontend(&original) {
                    found.push((original, open));
                }
            },
        );
        match dumped {
            Ok(()) => self.outage.worked(),
            Err(error) => self.outage.failed(&error),
        }
        (found.iter()).try_for_each(|(tuple, open)| self.table.record(tuple, *open))
    }
}
