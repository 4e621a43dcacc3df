//! The labs that the demo, the tests and the benchmarks share.
