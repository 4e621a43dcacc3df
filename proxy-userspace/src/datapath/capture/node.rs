//! What holds for all Pods of the node: gateways, DNS servers, exempt addresses and the clock.

use std::{net::IpAddr, time::Duration};

use proxy_common::{
    address::Address,
    capture::{self, Decision, LAYOUT_VERSION, MAX_DNS_SERVERS, Owner},
};

use super::{
    compile::{self, Table},
    destinations::Destinations,
    gateways::{GatewayIds, Gateways},
    routes::Routes,
};
use crate::{
    datapath::{
        Error,
        kernel::{self, Array, CachedMap, Object},
    },
    model::capture::Plan,
};

/// How far the programs' idea of the wall clock may be off before it is corrected.
const DRIFT: Duration = Duration::from_millis(10);

pub struct Node {
    pub gateways: Gateways,
    /// Of the plan's gateways, or before the first plan of all that the map holds.
    pub ids: GatewayIds,
    /// Of the plan's shared entries.
    pub routes: Routes,
    map: Array<capture::Node>,
    dns_servers: CachedMap<Address, u8>,
    destinations: Destinations,
    written: Table,
    /// The table, and the plan that it was compiled from, without its Pods.
    wanted: Option<(Table, Plan)>,
    is_synced: bool,
}

impl Node {
    /// `written` is the node's table in the trie.
    pub fn open(
        object: &Object,
        destinations: Destinations,
        written: Table,
    ) -> Result<Self, Error> {
        let gateways = Gateways::open(object)?;
        let mut node = Self {
            ids: gateways.ids(),
            gateways,
            routes: Routes::default(),
            map: object.array("NODE")?,
            dns_servers: CachedMap::new(object.typed("DNS_SERVERS")?)?,
            destinations,
            written,
            wanted: None,
            is_synced: false,
        };
        node.set_clock()?;
        Ok(node)
    }

    pub fn dns_servers(&self) -> Vec<IpAddr> {
        (self.dns_servers.keys().copied().map(IpAddr::from)).collect()
    }

    pub fn set_dns_servers(&mut self, servers: &[IpAddr]) -> Result<(), Error> {
        if servers.len() > MAX_DNS_SERVERS as usize {
            return Err(Error::Limit("there are more than 1,024 DNS servers"));
        }
        let keys: Vec<Address> = servers.iter().copied().map(Address::from).collect();
        // Removing comes first, or a full map could never change.
        self.dns_servers.retain(|key| keys.contains(key))?;
        (keys.iter()).try_for_each(|key| self.dns_servers.set(key, &1).map(drop))
    }

    /// Writes the gateways, and compiles the node's table if that has changed.
    pub fn prepare(&mut self, plan: &Plan) -> Result<(), Error> {
        let ids = self.gateways.write(&plan.gateways)?;
        let is_same = |(_, last): &(Table, Plan)| {
            (
                &last.gateways,
                &last.exempt,
                &last.dns_servers,
                &last.shared,
            ) == (
                &plan.gateways,
                &plan.exempt,
                &plan.dns_servers,
                &plan.shared,
            )
        };
        if ids != self.ids || !self.wanted.as_ref().is_some_and(is_same) {
            let mut common = plan.clone();
            common.pods.clear();
            self.wanted = Some((compile::node(plan, &ids), common));
            self.routes = Routes::of(&plan.shared, &ids);
            (self.ids, self.is_synced) = (ids, false);
        }
        Ok(())
    }

    /// Comes before the Pods' new entries, which must not capture what has just become exempt.
    pub fn write_exemptions(&mut self) -> Result<(), Error> {
        let tables = self.wanted.iter().filter(|_| !self.is_synced);
        let exempt = (tables.flat_map(|(table, _)| table))
            .filter(|(_, decision)| decision.rank != 0 && decision.action == Decision::DIRECT);
        (self.destinations).extend(Owner::NODE, &mut self.written, exempt)
    }

    /// Comes after them, so that a Pod's own entry for a Service is there before the shared one.
    pub fn write_table(&mut self) -> Result<(), Error> {
        if let Some((table, _)) = self.wanted.as_ref().filter(|_| !self.is_synced) {
            (self.destinations).sync(Owner::NODE, &mut self.written, table)?;
            self.is_synced = true;
        }
        Ok(())
    }

    pub fn set_clock(&mut self) -> Result<(), Error> {
        let wanted = capture::Node {
            version: LAYOUT_VERSION.into(),
            clock_offset: kernel::clock_offset(),
        };
        let drift = (self.map.get(0_u32)?.clock_offset).abs_diff(wanted.clock_offset);
        if Duration::from_nanos(drift) > DRIFT {
            self.map.set(0_u32, &wanted)?;
        }
        Ok(())
    }
}
