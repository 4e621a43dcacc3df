//! Answers that this CPU got from the kernel within the current timer tick.
//!
//! A call into the kernel costs more than all of a packet's own arithmetic.

use proxy_common::{address::Address, time::Tick};

use crate::{kernel, maps};

#[repr(C)]
pub struct Recent {
    jiffies: u64,
    nanos: u64,
    local: Address,
    has_local: u32,
    interface: u32,
    mtu: u32,
}

impl Recent {
    /// Forgets all that is older than this tick.
    #[inline(always)]
    pub fn now(&mut self) -> Tick {
        let jiffies = kernel::jiffies();
        if jiffies != self.jiffies {
            (self.jiffies, self.nanos) = (jiffies, kernel::nanos());
            (self.has_local, self.interface) = (0, 0);
        }
        Tick::from_nanos(self.nanos)
    }

    #[inline(always)]
    pub fn nanos(&self) -> u64 {
        self.nanos
    }

    #[inline(always)]
    pub fn mtu(&mut self, interface: u32) -> u32 {
        if interface != self.interface {
            let mtu = maps::link(interface).map_or(0, |hop| hop.mtu);
            (self.interface, self.mtu) = (interface, mtu);
        }
        self.mtu
    }

    /// Whether the address is one of the namespace's.
    #[inline(always)]
    pub fn is_local(&mut self, address: &Address) -> bool {
        if self.has_local == 0 || self.local != *address {
            if maps::LOCALS.get_ptr(address).is_none() {
                return false;
            }
            (self.local, self.has_local) = (*address, 1);
        }
        true
    }
}
