//! Below the sockets: packets made by hand, and eBPF programs run or attached by hand.

mod foreign;
mod packet;
mod program;
mod running;
mod socket_lb;
mod sockets;
mod tap;

pub use foreign::Foreign;
pub use packet::{ACK, Envelope, FIN, Packet, RST, SYN, Segment, checksum, repair_header};
pub(crate) use program::Program;
pub use program::{count_keys, redescribe};
pub use running::{Control, Ingress, Verdict, freeze};
pub use socket_lb::SocketLb;
pub use sockets::{HALF_OPEN_WINDOW, HalfOpener, sequence_numbers};
pub use tap::{Frame, Mac, Tap};
