pub mod builder;
pub mod checksum;
pub mod headers;
pub mod icmp;
pub mod options;
pub mod parse;
mod parsed;
pub mod reject;
pub mod wrapper;

pub use builder::IpBuilder;
pub use parsed::Packet;
