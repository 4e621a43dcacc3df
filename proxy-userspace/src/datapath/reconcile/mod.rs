//! Makes the maps and hooks match the plan and the network.

mod egress;
mod node;
mod place;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use proxy_common::{
    address::Address,
    next_hop::RouteKey,
    tables::{ServiceId, Settings, Timeouts},
    time::Span,
};

use super::{
    Options, Plan,
    error::Error,
    hooks::{self, Hooks},
    host_ports::Guests,
    hot_restart,
    kernel::{self, FlowTable, Log, Maps, Size},
    local_clients::{self, Steering},
    network::{Change, Link, LinkAddress, Netlink},
    outliers::Outliers,
    readings::Usage,
    routing::{Misses, Router},
    services::{self, Placement, Services},
    socket_lb::SocketLb,
    source_ports,
};

/// A packet that read a listener just before its removal has opened its flow within this time.
pub const GRACE: Duration = Duration::from_secs(1);

/// Where the programs are attached, and what is wrong with that.
#[derive(Clone, Debug, Default)]
pub struct Attachment {
    pub interfaces: Vec<String>,
    pub trouble: Option<String>,
}

pub struct Reconciler {
    options: Options,
    pub(super) plan: Plan,
    /// In the order of `plan.services`.
    pub(super) placements: Vec<Placement>,
    pub(super) maps: Maps,
    pub(super) services: Services,
    pub(super) router: Router,
    pub(super) outliers: Outliers,
    /// Only in a Pod's own network.
    socket_lb: Option<SocketLb>,
    pub(super) ports: Vec<u16>,
    /// The most ports that each Service holds towards one target, as of the last survey.
    pub(super) ports_used: HashMap<ServiceId, u32>,
    /// The addresses that a predecessor left to Services that still await the resolver.
    inherited: HashMap<ServiceId, Vec<IpAddr>>,
    /// `None` unless on the host's network.
    pub(super) guests: Option<Guests>,
    settings: Settings,
    netlink: Netlink,
    links: Vec<Link>,
    addresses: Vec<LinkAddress>,
    has_port_rules: bool,
    /// Only on a node's own network.
    steering: Option<Steering>,
    /// The TCP listen ports on which a process of the node listens.
    occupied: BTreeSet<u16>,
    /// The interfaces that have been seen running.
    seen: HashSet<String>,
    /// `None` once detached for good.
    hooks: Option<Hooks>,
    attachment: Attachment,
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
        let flags = if options.flow_log.is_some() {
            Settings::FLOW_LOG
        } else {
            0
        };
        let guests = size
            .host_network
            .then(|| Guests::open(object, table.control()))
            .transpose()?;
        let flags = flags | guests.as_ref().map_or(0, |_| Settings::GUESTS);
        let (router, misses) = (Router::open(object, &maps)?, Misses::open(object)?);
        let mut reconciler = Self {
            socket_lb: (!options.host_network).then(SocketLb::start).flatten(),
            options,
            plan,
            placements: Vec::new(),
            services: Services::open(&maps)?,
            inherited: router.paths.targets(&maps),
            router,
            outliers: Outliers::open(object)?,
            ports: maps.source_ports()?,
            ports_used: HashMap::new(),
            guests,
            settings: Settings {
                flags,
                capacity: table.capacity(),
                epoch: maps.settings.get(0_u32)?.epoch,
                ..Settings::default()
            },
            maps,
            netlink,
            links: Vec::new(),
            addresses: Vec::new(),
            has_port_rules: false,
            steering: None,
            occupied: BTreeSet::new(),
            seen: HashSet::new(),
            hooks: Some(hooks),
            attachment: Attachment::default(),
        };
        // A program that cannot load is fatal. An interface that refuses it only fails the health check.
        reconciler.write_limits()?;
        reconciler.hooks.iter_mut().try_for_each(Hooks::preload)?;
        reconciler.prepare_egress()?;
        reconciler.follow_network()?;
        Ok((reconciler, table, log, misses))
    }

    pub fn attachment(&self) -> Attachment {
        let mut attachment = self.attachment.clone();
        let steering = self.steering.as_ref().and_then(Steering::trouble);
        attachment.trouble = attachment.trouble.or(steering);
        attachment
    }

    pub fn timeouts(&self) -> Timeouts {
        self.settings.timeouts
    }

    pub fn has_ids_for(&self, plan: &Plan) -> bool {
        let names = plan.services.iter().map(|planned| &planned.service.name);
        self.services.have_room_for(names)
    }

    pub fn apply(&mut self, plan: Plan) -> Result<(), Error> {
        if !self.has_ids_for(&plan) {
            return Err(Error::Limit(services::TOO_MANY_REMOVED));
        }
        let previous = std::mem::replace(&mut self.plan, plan);
        let applied = self.write_limits().and_then(|()| self.write_services());
        if applied.is_err() {
            self.plan = previous;
            self.write_limits()?;
            self.write_services()?;
        }
        applied
    }

    /// Reads again as much as the change may have touched.
    pub fn follow(&mut self, change: &Change) -> Result<(), Error> {
        let is_inside =
            |own: &LinkAddress| change.routes.iter().any(|it| it.contains(&own.address));
        if change.everything
            || self.router.paths.lead_into(&change.routes)
            || (self.steering.is_some() && self.addresses.iter().any(is_inside))
        {
            return self.follow_network();
        }
        if change.neighbours {
            self.router.follow_neighbours(&mut self.netlink)?;
        }
        if !change.routes.is_empty() {
            (self.router).follow_routes(&mut self.netlink, &self.links, &change.routes)?;
        }
        self.heartbeat()
    }

    /// Reads links, addresses, routes and IPsec policies again.
    pub fn follow_network(&mut self) -> Result<(), Error> {
        self.read_links()?;
        self.has_port_rules = self.netlink.has_port_rules()?;
        self.seen.extend(
            self.links
                .iter()
                .filter(|link| link.running)
                .map(|link| link.name.clone()),
        );
        let is_via = |name: &String| {
            self.plan
                .services
                .iter()
                .any(|planned| planned.service.via.as_ref() == Some(name))
        };
        self.seen
            .retain(|name| self.links.iter().any(|link| link.name == *name) || is_via(name));
        let served: Vec<IpAddr> = self.served_addresses().collect();
        let locals = served.iter().map(|address| (Address::from(*address).0, 1));
        self.maps.locals.sync(&locals.collect())?;
        self.router
            .follow_network(&mut self.netlink, &self.links, &served)?;
        self.heartbeat()?;
        // Hooks first: a reply by an interface without one would meet the stack, and a RST.
        self.attach();
        self.write_services()
    }

    pub fn add_clients(&mut self, keys: &HashSet<RouteKey>) -> Result<(), Error> {
        self.router
            .add_clients(&mut self.netlink, &self.links, keys)
    }

    pub fn evict_clients(&mut self, in_use: &HashSet<RouteKey>) -> Result<(), Error> {
        self.router.evict_clients(in_use)?;
        self.write_settings()
    }

    /// Steers new flows away from target addresses that have stopped answering, and back again.
    pub fn follow_targets(&mut self) -> Result<(), Error> {
        let has_news = self.socket_lb.as_mut().is_some_and(SocketLb::tend);
        if self.outliers.tend(self.router.paths.all())? || has_news {
            self.write_services()?;
        }
        Ok(())
    }

    /// Vouches for the cached next hops.
    pub fn heartbeat(&mut self) -> Result<(), Error> {
        self.settings.heartbeat = kernel::now();
        self.write_settings()
    }

    fn write_settings(&mut self) -> Result<(), Error> {
        self.settings.routing = self.router.routing();
        self.maps.settings.set(0_u32, &self.settings)
    }

    pub fn refuse_new_flows(&mut self) -> Result<(), Error> {
        self.settings.flags |= Settings::EXITING;
        self.heartbeat()
    }

    pub fn detach(&mut self) -> Result<(), Error> {
        self.hooks = None;
        self.attachment = Attachment {
            interfaces: Vec::new(),
            trouble: Some("the data plane is removed".into()),
        };
        hooks::detach_all(&mut self.netlink)?;
        if self.steering.take().is_some() {
            local_clients::remove(&mut self.netlink)?;
        }
        Ok(())
    }

    /// Takes in a survey of the table that began at `began`, and frees what nothing uses.
    pub fn absorb(&mut self, usage: Usage, began: Instant) -> Result<(), Error> {
        self.ports_used = usage.busiest(self.router.paths.all());
        let Some(cutoff) = began.checked_sub(GRACE) else {
            return Ok(());
        };
        self.release_ports(&usage, cutoff)?;
        let freed_ids = self
            .services
            .collect(&mut self.maps, cutoff, &usage.services)?;
        let freed_paths = self.router.collect(cutoff, &usage.paths)?;
        if freed_ids || freed_paths {
            self.write_services()
        } else {
            Ok(())
        }
    }

    /// Attaches where the programs belong and are not first, and detaches elsewhere.
    pub fn attach(&mut self) {
        let Some(hooks) = &mut self.hooks else { return };
        let (wanted, others): (Vec<&Link>, Vec<&Link>) = self
            .links
            .iter()
            .partition(|link| self.options.covers(link));
        let mut next = Attachment::default();
        for link in wanted {
            match hooks.ensure(&mut self.netlink, link) {
                Ok(()) => next.interfaces.push(link.name.clone()),
                Err(error) if hooks::exists(&mut self.netlink, link) => {
                    next.trouble = Some(error.to_string())
                }
                Err(_) => {}
            }
        }
        if next.interfaces.is_empty() {
            let names = self.options.interfaces.join(", ");
            let cause = if names.is_empty() {
                "there is no interface but loopback".into()
            } else {
                format!("no interface is named {names}")
            };
            next.trouble.get_or_insert(cause);
        } else if !self.options.host_network || next.interfaces != self.attachment.interfaces {
            // Only now: the last attachment is what keeps the state alive. A node has too many
            // links to ask them all each time.
            for link in others {
                if let Err(error) = hooks::detach_ours(&mut self.netlink, link) {
                    tracing::debug!("{error}");
                }
            }
        }
        if let Some(trouble) = next
            .trouble
            .as_ref()
            .filter(|_| next.trouble != self.attachment.trouble)
        {
            tracing::error!("{trouble}");
        }
        self.attachment = next;
    }

    fn write_limits(&mut self) -> Result<(), Error> {
        let order = source_ports::arrange(
            &self.ports,
            &source_ports::choose(&self.plan, &source_ports::ephemeral()),
        );
        if order != self.ports {
            self.maps.set_source_ports(&order)?;
            self.ports = order;
        }
        self.settings.source_ports = self.ports.len() as u32;
        let timeouts = self.plan.timeouts;
        self.settings.timeouts = Timeouts {
            tcp_established: Span::of(timeouts.tcp_established),
            tcp_handshake: Span::of(timeouts.tcp_handshake),
            tcp_half_closed: Span::of(timeouts.tcp_half_closed.min(timeouts.tcp_established)),
            udp: Span::of(timeouts.udp),
        };
        self.heartbeat()
    }

    fn write_services(&mut self) -> Result<(), Error> {
        self.check_ports()?;
        (self.socket_lb.iter_mut()).for_each(|it| it.follow(&self.plan));
        let planned = std::mem::take(&mut self.plan.services);
        let most = place::addresses_each(&planned);
        let placements: Result<Vec<Placement>, Error> = planned
            .iter()
            .map(|service| self.place(service, most))
            .collect();
        self.plan.services = planned;
        let placements = placements?;
        self.router.route_paths(&mut self.netlink, &self.links)?;
        if let Some(guests) = &mut self.guests {
            guests.watch(&self.router.paths, &self.plan)?;
        }
        let services = self.plan.services.iter().map(|planned| &planned.service);
        let placed = services.zip(&placements);
        let known = self.plan.known_clients.as_slice();
        let published = (self.services).publish(&mut self.maps, placed, known, &self.outliers);
        // That also has each UDP flow see whether its target is still the Service's.
        if !matches!(published, Ok(false)) {
            self.router.void();
        }
        self.write_settings()?;
        published?;
        self.outliers.follow(self.maps.listeners.iter());
        self.router.paths.retire(
            &placements
                .iter()
                .flat_map(|placed| &placed.targets)
                .map(|(_, path)| *path)
                .collect(),
        );
        self.placements = placements;
        self.steer()
    }
}
