//! Writes `SETTINGS`, and the list of SNAT ports that it gives the length of.

use proxy_common::{
    address::Port,
    maps::{PORTS_PER_BLOCK, PortBlock, Routing, Settings, Timeouts},
    time::Span,
};

use crate::datapath::{
    Error, Options, Plan,
    kernel::{self, Array, Object},
    source_ports,
};

/// A change is in force after [`SettingsMap::write`].
pub struct SettingsMap {
    map: Array<Settings>,
    settings: Settings,
    blocks: Array<PortBlock>,
    ports: Vec<u16>,
}

impl SettingsMap {
    pub fn open(object: &Object, options: &Options, capacity: u32) -> Result<Self, Error> {
        let map: Array<Settings> = object.array("SETTINGS")?;
        let blocks: Array<PortBlock> = object.array("SOURCE_PORTS")?;
        let inherited = map.get(0_u32)?;
        let mut ports = Vec::new();
        for block in 0..inherited.source_ports.div_ceil(PORTS_PER_BLOCK as u32) {
            ports.extend(blocks.get(block)?.map(Port::get));
        }
        ports.truncate(inherited.source_ports as usize);
        let settings = Settings {
            capacity,
            flags: (u32::from(options.flow_log.is_some()) * Settings::FLOW_LOG)
                | (u32::from(options.host_network) * Settings::HOST_NETWORK),
            epoch: inherited.epoch,
            ..Settings::default()
        };
        Ok(Self {
            map,
            settings,
            blocks,
            ports,
        })
    }

    pub fn timeouts(&self) -> Timeouts {
        self.settings.timeouts
    }

    pub fn snat_ports(&self) -> usize {
        self.ports.len()
    }

    pub fn set_limits(&mut self, plan: &Plan) -> Result<(), Error> {
        let wanted = source_ports::choose(plan, &source_ports::ephemeral());
        let order = source_ports::arrange(&self.ports, &wanted);
        if order != self.ports {
            // Entries past the list's end stay valid, for a packet that goes by the old length.
            for (number, ports) in (0_u32..).zip(order.chunks(PORTS_PER_BLOCK)) {
                let mut block = self.blocks.get(number)?;
                (block.iter_mut().zip(ports)).for_each(|(entry, port)| *entry = Port::new(*port));
                self.blocks.set(number, &block)?;
            }
            self.ports = order;
        }
        self.settings.source_ports = self.ports.len() as u32;
        self.settings.flags &= !Settings::FLOATING;
        self.settings.flags |= u32::from(plan.floating.is_some()) * Settings::FLOATING;
        let timeouts = plan.timeouts;
        self.settings.timeouts = Timeouts {
            tcp_established: Span::of(timeouts.tcp_established),
            tcp_handshake: Span::of(timeouts.tcp_handshake),
            tcp_half_closed: Span::of(timeouts.tcp_half_closed.min(timeouts.tcp_established)),
            udp: Span::of(timeouts.udp),
        };
        Ok(())
    }

    pub fn set_tunnel(&mut self, is_on: bool) {
        self.settings.flags &= !Settings::TUNNEL;
        self.settings.flags |= u32::from(is_on) * Settings::TUNNEL;
    }

    pub fn renew_lease(&mut self) {
        self.settings.heartbeat = kernel::now();
    }

    pub fn refuse_new_flows(&mut self) {
        self.settings.flags |= Settings::EXITING;
    }

    pub fn write(&mut self, routing: Routing) -> Result<(), Error> {
        self.settings.routing = routing;
        self.map.set(0_u32, &self.settings)
    }
}
