//! The network as a client sees it: HTTP requests and name lookups.

pub mod dialer;
pub mod dns;
pub mod http;
pub mod own;
pub mod pem;
pub mod proxies;
pub mod server;
#[cfg(test)]
mod tests;
pub mod tls;
