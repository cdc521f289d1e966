//! The `bellows` command: it parses its arguments, calls the crates below it, and prints.

mod analyze;
pub mod cli;
mod cost;
mod image;
