//! Writes `TUNNEL`, and keeps the device that lets the kernel merge wrapped packets.

use std::time::Duration;

use proxy_common::{
    address::{Address, Family},
    tunnel::{Key, Tunnel},
};

use crate::{
    datapath::{
        Error, Plan,
        kernel::{Array, Object, clock_offset},
        network::Netlink,
    },
    model::settings::first_of_each_family,
};

/// How far the clock offset may be out before it is written again.
const DRIFT: Duration = Duration::from_millis(50);

pub struct TunnelMap {
    map: Array<Tunnel>,
    pub written: Tunnel,
    /// They come from the key file a moment after the first plan, or from the previous process.
    pub keys: Option<[Key; 2]>,
    /// Whether that device was last wanted.
    wants_gro: Option<bool>,
}

impl TunnelMap {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let map: Array<Tunnel> = object.array("TUNNEL")?;
        let written = map.get(0_u32)?;
        Ok(Self {
            keys: Some(written.keys).filter(|keys| *keys != [Key::default(); 2]),
            map,
            written,
            wants_gro: None,
        })
    }

    /// True if wrapped packets may be taken. If not, the map stays as it is, since the last flows'
    /// RSTs need its addresses.
    pub fn follow(&mut self, plan: &Plan) -> Result<bool, Error> {
        let Some(keys) = self.keys.filter(|_| plan.tunnel.is_some()) else {
            return Ok(false);
        };
        let mut wanted = Tunnel {
            addresses: [Address::default(); 2],
            keys,
            ..self.written
        };
        for address in first_of_each_family(plan.floating_addresses()) {
            wanted.addresses[Family::of(address).index()] = address.into();
        }
        let offset = clock_offset();
        if u128::from(offset.abs_diff(wanted.clock_offset)) > DRIFT.as_nanos() {
            wanted.clock_offset = offset;
        }
        if wanted != self.written {
            self.map.set(0_u32, &wanted)?;
            self.written = wanted;
        }
        Ok(true)
    }

    /// The tunnel works without the device, so a failure is only logged.
    pub fn follow_gro(&mut self, plan: &Plan, netlink: &mut Netlink) {
        let is_wanted = plan.tunnel.is_some();
        if self.wants_gro.replace(is_wanted) == Some(is_wanted) {
            return;
        }
        let outcome = match is_wanted {
            true => netlink.add_gro_device(),
            false => netlink.remove_gro_device(),
        };
        if let Err(error) = outcome {
            tracing::warn!(
                "{error}; without it, bulk transfers from Pods cost about twice as much"
            );
        }
    }
}
