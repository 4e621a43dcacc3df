//! Makes the maps and hooks match the plan and the network.
//!
//! [`Reconciler`] only says in which order. Each job has a file:
//! - `network`: what the kernel says of links and addresses
//! - `attachments`: the programs at the interfaces' hooks
//! - `settings`: limits, timeouts, SNAT ports and the lease
//! - `place`: the backends of a Service or a policy
//! - `host_network`: what a node's own network needs besides
//! - `floating`: the links of floating addresses, and the ids for another member's flows
//! - `readings`: the counters, by Service

mod attachments;
mod floating;
mod host_network;
mod network;
mod place;
mod readings;
mod settings;

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

pub use attachments::Attachment;
pub use floating::FloatingLinks;
use proxy_common::{
    maps::{ServiceId, Timeouts},
    next_hop::RouteKey,
    tunnel::Key,
};

use self::{
    attachments::Attachments, floating::FloatingMap, host_network::HostNetwork, network::Network,
    place::Placer, settings::SettingsMap,
};
use super::{
    Options, Plan,
    denials::PendingDenials,
    error::Error,
    host_ports::HostTable,
    hot_restart,
    kernel::{FlowTable, Log, Maps, Size},
    local_clients,
    network::{Change, Netlink},
    outliers::Outliers,
    routing::{Misses, Router},
    scan::Usage,
    services::{self, Placement, Services},
    socket_lb::SocketLb,
    tunnel::{self, TunnelMap},
};

/// A packet that read a frontend just before its removal has opened its flow within this time.
pub const GRACE: Duration = Duration::from_secs(1);

pub struct Reconciler {
    options: Options,
    plan: Plan,
    /// In the order of [`Plan::names`].
    placements: Vec<Placement>,
    /// The addresses that the previous process left to Services that still await the resolver.
    inherited: HashMap<ServiceId, Vec<IpAddr>>,
    /// As of the last scan: see [`Usage::snat_ports`].
    snat_ports_used: HashMap<ServiceId, u32>,
    maps: Maps,
    settings: SettingsMap,
    services: Services,
    network: Network,
    router: Router,
    outliers: Outliers,
    pending_denials: PendingDenials,
    attachments: Attachments,
    floating: FloatingMap,
    tunnel: TunnelMap,
    /// Only on a node's own network.
    host: Option<HostNetwork>,
    /// Only in a Pod's own network.
    socket_lb: Option<SocketLb>,
}

impl Reconciler {
    pub fn start(options: Options, plan: Plan) -> Result<(Self, FlowTable, Log, Misses), Error> {
        let mut netlink = Netlink::open()?;
        let size = Size {
            flows: plan.limits.flows,
            host_network: options.host_network,
        };
        let mut hooks = hot_restart::take_over(&mut netlink, size)?;
        let object = hooks.object();
        let (table, log, maps) = (FlowTable::open(object)?, object.log()?, Maps::open(object)?);
        let (router, misses) = (Router::open(object)?, Misses::open(object)?);
        let host = (options.host_network)
            .then(|| HostNetwork::open(object, table.control(), &mut netlink));
        let mut reconciler = Self {
            placements: Vec::new(),
            inherited: router.backends.targets(&maps),
            snat_ports_used: HashMap::new(),
            settings: SettingsMap::open(object, &options, table.capacity())?,
            services: Services::open(&maps)?,
            outliers: Outliers::open(object)?,
            pending_denials: PendingDenials::open(object)?,
            floating: FloatingMap::open(object)?,
            tunnel: TunnelMap::open(object)?,
            attachments: Attachments::new(hooks),
            host: host.transpose()?,
            socket_lb: (!options.host_network).then(SocketLb::start).flatten(),
            network: Network::new(netlink),
            options,
            plan,
            maps,
            router,
        };
        reconciler.write_limits()?;
        (reconciler.attachments).load(&mut reconciler.network.netlink, &reconciler.options)?;
        reconciler.follow_network()?;
        Ok((reconciler, table, log, misses))
    }

    pub fn attachment(&self) -> Attachment {
        let mut attachment = self.attachments.status.clone();
        attachment.fault = (attachment.fault).or_else(|| self.host.as_ref()?.clients.fault());
        attachment.floating = self.floating.found.clone();
        attachment
    }

    pub fn floating_addresses(&self) -> Vec<IpAddr> {
        self.plan.floating_addresses().to_vec()
    }

    pub fn has_tunnel(&self) -> bool {
        self.plan.tunnel.is_some()
    }

    pub fn set_tunnel_keys(&mut self, keys: Option<[Key; 2]>) -> Result<(), Error> {
        if std::mem::replace(&mut self.tunnel.keys, keys) == keys {
            return Ok(());
        }
        self.write_tunnel()?;
        self.settings.write(self.router.routing())
    }

    pub fn timeouts(&self) -> Timeouts {
        self.settings.timeouts()
    }

    pub fn host_table(&self) -> Option<HostTable> {
        Some(self.host.as_ref()?.ports.table.clone())
    }

    pub fn has_ids_for(&self, plan: &Plan) -> bool {
        self.services.have_room_for(plan.names())
    }

    /// On an error, the last plan stays in force.
    pub fn apply(&mut self, plan: Plan) -> Result<(), Error> {
        if !self.has_ids_for(&plan) {
            return Err(Error::Limit(services::TOO_MANY_REMOVED));
        }
        let previous = std::mem::replace(&mut self.plan, plan);
        let write = match self.plan.floating_addresses() == previous.floating_addresses() {
            true => Self::write_services,
            false => Self::follow_network,
        };
        let applied = self.write_limits().and_then(|()| write(self));
        if applied.is_err() {
            self.plan = previous;
            self.write_limits()?;
            write(self)?;
        }
        applied
    }

    /// Reads again as much as the change may have touched.
    pub fn follow(&mut self, change: &Change) -> Result<(), Error> {
        if change.everything
            || self.router.backends.lead_into(&change.routes)
            || (self.host.is_some() && self.network.has_address_in(&change.routes))
        {
            return self.follow_network();
        }
        let Network { netlink, links, .. } = &mut self.network;
        if change.neighbours {
            self.router.follow_neighbours(netlink)?;
        }
        if !change.routes.is_empty() {
            self.router.follow_routes(netlink, links, &change.routes)?;
        }
        self.renew_lease()
    }

    /// Reads links, addresses, routes and IPsec policies again.
    fn follow_network(&mut self) -> Result<(), Error> {
        let clients = self.host.as_mut().map(|host| &mut host.clients);
        let mut served = self.network.read(&self.options, &self.plan, clients)?;
        let locals = served.iter().map(|address| ((*address).into(), 1));
        self.maps.locals.sync(&locals.collect())?;
        served.extend(self.plan.floating_addresses());
        // Before the routes, so that no client is refused for a link that the standby still has.
        (self.floating).follow(&self.plan, &mut self.network, &self.options)?;
        let Network { netlink, links, .. } = &mut self.network;
        self.router.follow_network(netlink, links, &served)?;
        self.renew_lease()?;
        // Hooks first: a reply by an interface without one would meet the stack, and a RST.
        self.attach();
        self.write_services()
    }

    /// Steers new flows away from backends that have stopped answering, and back again.
    pub fn follow_targets(&mut self) -> Result<(), Error> {
        let has_news = self.socket_lb.as_mut().is_some_and(SocketLb::update);
        if self.outliers.update(self.router.backends.all())? || has_news {
            self.write_services()?;
        }
        Ok(())
    }

    /// The kernel announces no listening socket. This also retries policy routing that has failed.
    pub fn follow_host(&mut self) -> Result<(), Error> {
        match &self.host {
            Some(host) if host.clients.fault().is_some() => self.follow_network(),
            Some(host) if host.find_occupied(&self.plan) != host.occupied => self.write_services(),
            _ => Ok(()),
        }
    }

    pub fn add_client_routes(&mut self, keys: &HashSet<RouteKey>) -> Result<(), Error> {
        let Network { netlink, links, .. } = &mut self.network;
        self.router.add_clients(netlink, links, keys)
    }

    pub fn are_client_routes_due_for_eviction(&self) -> bool {
        self.router.are_clients_due_for_eviction()
    }

    pub fn evict_client_routes(&mut self, in_use: &HashSet<RouteKey>) -> Result<(), Error> {
        self.router.evict_clients(in_use)?;
        self.settings.write(self.router.routing())
    }

    /// Says that the next-hop cache is still being kept up to date, and follows the wall clock.
    pub fn renew_lease(&mut self) -> Result<(), Error> {
        self.write_tunnel()?;
        self.settings.renew_lease();
        self.settings.write(self.router.routing())
    }

    pub fn refuse_new_flows(&mut self) -> Result<(), Error> {
        self.settings.refuse_new_flows();
        self.renew_lease()
    }

    pub fn attach(&mut self) {
        self.attachments.ensure(&mut self.network, &self.options);
    }

    /// For good.
    pub fn detach(&mut self) -> Result<(), Error> {
        self.attachments.detach(&mut self.network.netlink)?;
        self.network.netlink.remove_gro_device()?;
        if self.host.take().is_some() {
            local_clients::remove(&mut self.network.netlink)?;
        }
        Ok(())
    }

    /// Frees what nothing uses, by a scan of the table that began at `began`.
    pub fn release_unused(&mut self, usage: Usage, began: Instant) -> Result<(), Error> {
        self.snat_ports_used = usage.snat_ports;
        let Some(cutoff) = began.checked_sub(GRACE) else {
            return Ok(());
        };
        if let Some(host) = &mut self.host {
            (host.clients).release_unused(usage.listen_ports.into_iter(), cutoff);
            host.route_clients(&mut self.network, &self.plan);
        }
        if self.plan.floating.is_some() {
            self.retire_unplaced();
        }
        let freed_ids = (self.services).collect(&mut self.maps, cutoff, &usage.services)?;
        let freed_backends = self.router.collect(cutoff, &usage.backends)?;
        if freed_ids || freed_backends {
            self.write_services()?;
        }
        Ok(())
    }

    /// The map goes in before the flag, which is in force when the settings are next written.
    fn write_tunnel(&mut self) -> Result<(), Error> {
        let is_on = self.tunnel.follow(&self.plan)?;
        self.settings.set_tunnel(is_on);
        self.tunnel
            .follow_gro(&self.plan, &mut self.network.netlink);
        Ok(())
    }

    fn write_limits(&mut self) -> Result<(), Error> {
        self.settings.set_limits(&self.plan)?;
        self.renew_lease()
    }

    /// Backends and their routes go in before the frontends that lead to them.
    fn write_services(&mut self) -> Result<(), Error> {
        if let Some(host) = &mut self.host {
            host.check_ports(&self.plan)?;
        }
        if let Some(socket_lb) = &mut self.socket_lb {
            socket_lb.follow(&self.plan);
        }
        (self.floating).follow(&self.plan, &mut self.network, &self.options)?;
        let placements = self.place_services()?;
        let Network { netlink, links, .. } = &mut self.network;
        self.router.route_backends(netlink, links)?;
        if let Some(host) = &mut self.host {
            host.ports.watch(&self.router.backends, &self.plan)?;
        }

        let services = self.plan.services.iter().map(|planned| &planned.service);
        let (placed, known) = (
            services.zip(&placements),
            self.plan.known_clients.as_slice(),
        );
        let policies = tunnel::Entries::of(&self.plan, &placements[self.plan.services.len()..]);
        let published =
            (self.services).publish(&mut self.maps, placed, policies, known, &self.outliers);
        // That also has each UDP flow see whether its backend is still the Service's.
        if !matches!(published, Ok(false)) {
            self.router.invalidate();
        }
        self.settings.write(self.router.routing())?;
        published?;

        self.outliers.follow(self.maps.frontends.iter());
        self.placements = placements;
        self.retire_unplaced();
        match &mut self.host {
            Some(host) => host.route_clients(&mut self.network, &self.plan),
            None if self.options.host_network => {}
            None => host_network::remove_leftovers(&mut self.network)?,
        }
        Ok(())
    }

    /// Has the ids that the plan does not lead to freed once no flow has them.
    fn retire_unplaced(&mut self) {
        let placements = || self.placements.iter();
        let targets = placements().flat_map(|placement| &placement.targets);
        (self.router.backends).retire(&targets.map(|(_, backend)| *backend).collect());
        (self.services).retire(&placements().filter_map(|placement| placement.id).collect());
    }

    fn place_services(&mut self) -> Result<Vec<Placement>, Error> {
        let mut placer = Placer {
            options: &self.options,
            network: &mut self.network,
            router: &mut self.router,
            socket_lb: self.socket_lb.as_ref(),
            occupied: self.host.as_ref().map(|host| &host.occupied),
            floating: &self.floating.found.links,
            most: place::addresses_each(&self.plan.services),
        };
        let mut placements = Vec::new();
        for planned in &self.plan.services {
            let name = &planned.service.name;
            let id = self.services.assign(&mut self.maps, name)?;
            if let Some(id) = id.filter(|_| !self.plan.unanswered.contains(name)) {
                self.inherited.remove(&id);
            }
            let inherited = id.and_then(|id| self.inherited.get(&id));
            placements.push(placer.place(planned, id, inherited.map_or(&[], Vec::as_slice)));
        }
        for policy in self.plan.policies() {
            let id = self.services.assign(&mut self.maps, &policy.name)?;
            placements.push(placer.place_policy(policy, id, self.plan.floating_addresses()));
        }
        Ok(placements)
    }
}
