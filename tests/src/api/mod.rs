//! What stands around an API proxy: certificates, callers, and an upstream that records.

mod load;
mod pki;
mod proxy;
mod recorder;
mod wire;

pub use load::{Requests, RunningRequests};
pub use pki::{Authority, Credential};
pub use proxy::ApiProxy;
pub use recorder::{HOLD, Recorder};
pub(crate) use wire::provider;
pub use wire::{Caller, Head, Wire};
