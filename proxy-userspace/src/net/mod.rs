//! HTTP, TLS and DNS, for clients and for servers.

pub mod dialer;
pub mod dns;
pub mod http;
pub mod outage;
pub mod own;
pub mod pem;
pub mod proxies;
pub mod roots;
pub mod server;
#[cfg(test)]
mod tests;
pub mod tls;
