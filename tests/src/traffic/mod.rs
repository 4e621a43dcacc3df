//! Servers, verified streams and load.

mod delay;
mod load;
mod options;
mod ping;
mod seeded;
mod server;
mod stats;

pub use delay::Delay;
pub use load::{Closer, Load, RunningLoad};
pub use options::{SocketOption, Tunable};
pub use seeded::{Conversation, echo_datagram, expect_datagram, seeded_bytes, talk};
pub use server::{Behaviour, Listener, Server};
pub use stats::Stats;
