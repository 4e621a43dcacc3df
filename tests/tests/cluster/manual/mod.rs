//! The tutorial and the guides, run from their own text. The guides go on where the tutorial ends.

mod guides;
mod page;
mod reader;
mod tutorial;
