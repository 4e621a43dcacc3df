//! The network as a client sees it: HTTP requests and name lookups.

pub mod dns;
pub mod http;
pub mod server;
#[cfg(test)]
mod tests;
