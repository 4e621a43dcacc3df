//! Connection tracking. A packet's flow is found or created, and then updated.

mod create;
mod find;
pub mod floating;
pub mod fragments;
mod reopen;
pub mod snat_port;
pub mod tunnel;
mod update;

pub use create::create;
pub use find::find;
pub use update::{check_late, count, end_unsent, note_icmp_error, update};
