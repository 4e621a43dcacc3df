//! What the programs in a Pod would decide for a new flow, from the tables that they would be given.

use std::net::IpAddr;

use proxy_common::capture::Decision;

use super::{
    compile::{self, Claim, Plane, Table},
    gateways::GatewayIds,
    names::covers,
};
use crate::model::{
    Port, Protocol,
    capture::{Entry, Plan},
};

/// A flow that a Pod might open.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    /// Without it, only the entries for names can be judged.
    pub address: Option<IpAddr>,
    /// The name whose lookup has given the address.
    pub name: Option<&'a str>,
    pub port: (Protocol, Port),
}

impl Attempt<'_> {
    /// Whether it goes directly, whatever the Pod's policies say.
    pub fn is_exempt(self, plan: &Plan) -> bool {
        let table = compile::node(plan, &GatewayIds::default());
        let found = self.address.and_then(|address| self.find(&table, address));
        found.is_some_and(|decision| decision.action == Decision::DIRECT)
    }

    pub fn is_covered_by(self, entry: &Entry) -> bool {
        let none = GatewayIds::default();
        if self.name.is_some_and(|name| covers(entry, name)) {
            // The entry holds for whichever address the name has.
            let address = self.address.unwrap_or([0; 4].into());
            let table = compile::table([Claim::of_host(address, entry, &none)].into_iter());
            return self.find(&table, address).is_some();
        }
        let table = compile::selection(std::slice::from_ref(entry), &none);
        (self.address).is_some_and(|address| self.find(&table, address).is_some())
    }

    /// The longest match for all ports and that for its own, and of those the higher.
    fn find(self, table: &Table, address: IpAddr) -> Option<Decision> {
        let longest = |plane: Plane| {
            let holding = (table.iter())
                .filter(|(prefix, _)| prefix.plane == plane && prefix.network.contains(&address));
            let found = holding.max_by_key(|(prefix, _)| prefix.network.prefix_len());
            found.map(|(_, decision)| *decision)
        };
        let found = [Plane::default(), Plane::of(&self.port)].map(longest);
        let ranked = found.into_iter().flatten();
        ranked
            .filter(|decision| decision.rank > 0)
            .max_by_key(|decision| decision.rank)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use ipnet::IpNet;

    use super::*;
    use crate::model::capture::{Action, Scope, To};

    fn network(random: &mut Rng, most_bits: u8) -> IpNet {
        let address = [10, 0, 0, random.u8(..32)].into();
        IpNet::new_assert(address, 32 - random.u8(..=most_bits)).trunc()
    }

    fn port(random: &mut Rng) -> (Protocol, Port) {
        let protocol = random.choice([Protocol::Tcp, Protocol::Udp]).unwrap();
        (protocol, Port::new(random.u16(1..3)).unwrap())
    }

    fn entry(random: &mut Rng) -> Entry {
        Entry {
            to: To::Network {
                cidr: network(random, 5),
                except: (0..random.u8(..3)).map(|_| network(random, 2)).collect(),
            },
            ports: (0..random.u8(..3)).map(|_| port(random)).collect(),
            scope: random.choice([Scope::Namespace, Scope::Cluster]).unwrap(),
            created: random.u32(..),
            action: Action::Refuse,
        }
    }

    #[test]
    fn the_highest_entry_that_covers_a_flow_is_the_one_that_the_whole_table_gives() {
        let (random, mut outcomes) = (&mut Rng::with_seed(1), [0; 2]);
        for _ in 0..1_000 {
            let entries = Vec::from_iter((0..6).map(|_| entry(random)));
            let address = network(random, 0).addr();
            let attempt = Attempt {
                address: Some(address),
                name: None,
                port: port(random),
            };
            let covering = entries.iter().filter(|entry| attempt.is_covered_by(entry));
            let table = compile::selection(&entries, &GatewayIds::default());
            let given = attempt.find(&table, address).map(|decision| decision.rank);
            assert_eq!(covering.map(Entry::rank).max(), given, "{entries:?}");
            outcomes[usize::from(given.is_some())] += 1;
        }
        assert!(outcomes.iter().all(|count| *count > 200), "{outcomes:?}");
    }
}
