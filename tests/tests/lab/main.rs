//! Scenarios in the namespace lab. They need root.
//!
//! Long runs and controls are named `full_...` and ignored; `cargo xtask test --full` runs them.

mod apparatus;
