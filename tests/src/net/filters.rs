//! Counting and dropping packets with nftables.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Netns;

/// Counts the packets that enter a namespace and match a rule. A GSO packet counts as one.
pub struct PacketCounter {
    netns: Netns,
    table: String,
}

impl Netns {
    /// Counts what arrives and fits any of these nftables matches, before any reassembly.
    pub fn count_packets(&self, matches: &[String]) -> PacketCounter {
        static TABLES: AtomicU32 = AtomicU32::new(0);
        let table = format!("inet count{}", TABLES.fetch_add(1, Ordering::Relaxed));
        let rule = |condition| format!("{condition} counter name seen accept\n");
        let rules: String = matches.iter().map(rule).collect();
        self.nft(&format!(
            "table {table} {{
                counter seen {{ }}
                chain arrivals {{
                    type filter hook prerouting priority -500;
                    {rules}
                }}
            }}"
        ));
        PacketCounter {
            netns: self.clone(),
            table,
        }
    }

    /// Drops the ICMP errors that it makes or forwards, as a careless firewall does.
    pub fn drop_icmp_errors(&self) {
        self.nft(
            "table inet careless {
                chain departures {
                    type filter hook postrouting priority filter;
                    icmp type { destination-unreachable, time-exceeded } drop
                    icmpv6 type { destination-unreachable, time-exceeded, packet-too-big } drop
                }
            }",
        );
    }
}

impl PacketCounter {
    pub fn packets(&self) -> u64 {
        let listing = self
            .netns
            .exec(&format!("nft list counter {} seen", self.table));
        let mut words = listing.split_whitespace();
        words
            .find(|word| *word == "packets")
            .and_then(|_| words.next()?.parse().ok())
            .unwrap_or_else(|| panic!("no count in {listing}"))
    }
}
