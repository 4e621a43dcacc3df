//! What the eBPF programs and the gateway must agree on: the layout of every map, and the
//! rules by which a flow changes state. Nothing here does I/O or reads a clock.
#![cfg_attr(not(test), no_std)]

pub mod address;
pub mod capture;
pub mod checksum;
pub mod floating;
pub mod flow;
pub mod fragment;
pub mod health;
pub mod host;
pub mod index;
pub mod ipsec;
pub mod maps;
pub mod nat;
pub mod next_hop;
pub mod quota;
pub mod reason;
pub mod time;
pub mod tunnel;

/// The version of the maps' layout. Raise it whenever a map is added or removed, or the size
/// or meaning of a field changes.
pub const LAYOUT_VERSION: u32 = 4;

/// The oldest layout whose releases may migrate from this one, going by the stored names. Raise it
/// to [`LAYOUT_VERSION`] when flows would break without a new field, or a field changes its meaning.
pub const OLDEST_READER: u32 = 4;
