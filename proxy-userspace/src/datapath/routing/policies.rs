//! The IPsec policies that the programs go by: see `proxy_common::ipsec`.

use std::net::SocketAddr;

use proxy_common::{
    address::Protocol,
    flow::Tuple,
    ipsec::{MAX_POLICIES, Policy, Verdict},
    maps::Routing,
};

use crate::datapath::{
    error::Error,
    kernel::{Array, Object},
    network::xfrm::{self, Xfrm},
};

const MOST: usize = MAX_POLICIES as usize;

pub struct Policies {
    map: Array<Policy>,
    xfrm: Xfrm,
    first: u16,
    list: Vec<Policy>,
}

impl Policies {
    pub fn open(object: &Object, routing: Routing) -> Result<Self, Error> {
        let (map, first) = (object.array("POLICIES")?, routing.first_policy);
        let list = (first..first + routing.policies).map(|number| map.get(number));
        Ok(Self {
            list: list.collect::<Result<_, _>>()?,
            map,
            xfrm: Xfrm::open()?,
            first,
        })
    }

    /// Where the list begins, and its length.
    pub fn place(&self) -> (u16, u16) {
        (self.first, self.list.len() as u16)
    }

    /// Reads the namespace's policies. True if they have changed.
    pub(super) fn follow(&mut self) -> Result<bool, Error> {
        let mut list = self.xfrm.policies()?;
        let count = list.len();
        if count > MOST {
            list.truncate(MOST - 1);
            list.push(xfrm::catch_all(u8::MAX));
        }
        if list == self.list {
            return Ok(false);
        }
        if count > MOST {
            tracing::error!(
                "{count} IPsec policies are over the limit of {MOST}: refusing all traffic that the \
                 first of them do not allow"
            );
        }
        let first = MOST as u16 - self.first;
        for (number, policy) in (first..).zip(&list) {
            self.map.set(number, policy)?;
        }
        (self.first, self.list) = (first, list);
        Ok(true)
    }

    /// Whether the flows between these two are refused.
    pub fn protect(&self, source: SocketAddr, target: SocketAddr, protocol: Protocol) -> bool {
        let reply = Tuple::new(protocol, target, source);
        let mut verdict = Verdict::default();
        for policy in &self.list {
            verdict.consider(policy, &reply);
        }
        verdict.is_protected()
    }
}
