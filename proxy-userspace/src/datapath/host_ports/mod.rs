//! The gateway's part in sharing ports with the node: it says which addresses eBPF is to watch,
//! enters the connections that were open before, and sweeps. See `proxy_common::guest`.

mod conntrack;
mod table;

use std::collections::HashSet;

use proxy_common::{
    address::{Address, Family, Port},
    flow::Key,
    guest::Ends,
    tables::ListenKey,
};
pub use table::GuestTable;

use super::{
    Plan,
    error::Error,
    kernel::{Control, Mirror, Object},
    routing::Paths,
};
use conntrack::{Connection, Tuple};

pub struct Guests {
    watched: Mirror<Ends, u8>,
    table: GuestTable,
    /// Those whose earlier connections this process has entered.
    ends: HashSet<Ends>,
    listen_ports: HashSet<ListenKey>,
    has_warned: bool,
}

impl Guests {
    pub fn open(object: &Object, control: Control) -> Result<Self, Error> {
        Ok(Self {
            watched: Mirror::new(object.typed("WATCHED")?)?,
            table: GuestTable::open(object, control)?,
            ends: HashSet::new(),
            listen_ports: HashSet::new(),
            has_warned: false,
        })
    }

    pub fn table(&self) -> GuestTable {
        self.table.clone()
    }

    /// Must come before listeners lead to a new path: a flow's SYN on the tuple of an idle
    /// connection would get that connection reset.
    pub fn watch(&mut self, paths: &Paths, plan: &Plan) -> Result<(), Error> {
        let paths = paths.all().values();
        let ends: HashSet<Ends> = paths.map(|it| Ends::new(it.target, it.source)).collect();
        // First, so that whatever opens during the dump is seen by eBPF.
        self.watched
            .sync(&ends.iter().map(|ends| (*ends, 1)).collect())?;
        let listen_ports = listen_ports(plan);
        if !ends.is_subset(&self.ends) || !listen_ports.is_subset(&self.listen_ports) {
            self.seed(&ends, &listen_ports)?;
        }
        (self.ends, self.listen_ports) = (ends, listen_ports);
        Ok(())
    }

    fn seed(&mut self, ends: &HashSet<Ends>, ports: &HashSet<ListenKey>) -> Result<(), Error> {
        let is_watched = |tuple: &Tuple| ends.contains(&tuple.ends());
        let is_listened = |tuple: &Tuple| ports.contains(&tuple.listen_key());
        let mut found = Vec::new();
        let dumped = conntrack::dump(|Connection { first, reply, open }| {
            if is_watched(&reply) || is_listened(&reply) {
                found.push((reply, open));
            }
            // A target may have dialled the node, but on a listen port it is a client.
            if is_watched(&first) && !is_listened(&first) {
                found.push((first, open));
            }
        });
        if let Err(error) = dumped
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "cannot list conntrack's connections ({error}); a masqueraded one that is older \
                 than its target's Service is not protected until it next sends"
            );
        }
        found
            .iter()
            .try_for_each(|(tuple, open)| self.table.enter(&tuple.key(), *open))
    }
}

fn listen_ports(plan: &Plan) -> HashSet<ListenKey> {
    let ports = plan.services.iter().flat_map(|it| &it.service.ports);
    ports.map(super::services::listen_key).collect()
}

impl Tuple {
    fn ends(&self) -> Ends {
        Ends::new(self.from.ip().into(), self.to.ip().into())
    }

    fn listen_key(&self) -> ListenKey {
        ListenKey {
            port: Port::new(self.to.port()),
            protocol: self.protocol,
            zero: 0,
        }
    }

    /// As a packet that arrives.
    fn key(&self) -> Key {
        let remote = self.from.ip();
        Key {
            remote: remote.into(),
            local: Address::from(self.to.ip()).digest(),
            remote_port: Port::new(self.from.port()),
            local_port: Port::new(self.to.port()),
            protocol: self.protocol,
            family: Family::of(remote),
            zero: 0,
        }
    }
}
