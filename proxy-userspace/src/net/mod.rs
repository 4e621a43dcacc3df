//! The network as a client sees it: HTTP requests and name lookups.

pub mod http;
pub mod names;
#[cfg(test)]
mod tests;
