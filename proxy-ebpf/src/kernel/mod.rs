mod helpers;
mod lookup;
mod skb;
mod socket;

pub use helpers::*;
pub use lookup::Lookup;
pub use skb::Skb;
pub use socket::{is_from_raw_socket, is_own_connection};
