//! Outfall forwards as the kernel would, in both directions, and follows targets that fail or move.

/// Makes a module of tests from each function that takes a [`Site`]. As a control, each also runs
/// with nftables in Outfall's place, which shows that it asks only for what the kernel does.
macro_rules! scenarios {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            scenarios!(@test $scenario, ipv4, Outfall, V4, V4);
            scenarios!(@test $scenario, ipv6, Outfall, V6, V6);
            scenarios!(@test $scenario, full_ipv4_to_ipv6, Outfall, V4, V6, "a long run");
            scenarios!(@test $scenario, full_ipv6_to_ipv4, Outfall, V6, V4, "a long run");
            scenarios!(@test $scenario, full_nftables_ipv4, Nftables, V4, V4, "a control");
            scenarios!(@test $scenario, full_nftables_ipv6, Nftables, V6, V6, "a control");
        }
    )+};
    (@test $scenario:ident, $name:ident, $nat:ident, $client:ident, $target:ident $(, $why:literal)?) => {
        #[test]
        $(#[ignore = $why])?
        fn $name() {
            use crate::networks::site::{Family, Nat, Site};
            super::$scenario(Site::new(Nat::$nat, [Family::$client, Family::$target]));
        }
    };
}

/// Makes a module of tests from each function that takes a [`Family`].
macro_rules! in_both_families {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[test]
            fn ipv4() {
                super::$scenario(super::Family::V4);
            }

            #[test]
            fn ipv6() {
                super::$scenario(super::Family::V6);
            }
        }
    )+};
}

mod failover;
mod flows;
mod fragments;
mod ipsec;
mod moves;
mod multipath;
mod named;
mod neighbours;
mod routes;
pub mod site;
mod tags;

use std::time::Duration;

use flows::UdpFlow;
use outfall_tests::*;
use site::{
    Family,
    Nat::{Nftables, Outfall},
    SIDES,
    Side::{self, Client, Target},
    Site,
};

/// Waits for a change of the network to be followed. The limit is below that of the kernel's own
/// timers, which would mend some faults by themselves.
#[track_caller]
fn soon(what: &str, mut condition: impl FnMut() -> bool) {
    within(Duration::from_secs(5), what, || condition().then_some(()));
}

/// Both sides, each printed as it is taken, so that a failure's output ends with its case.
fn sides() -> impl Iterator<Item = Side> {
    SIDES.into_iter().inspect(|side| println!("{side:?}"))
}
