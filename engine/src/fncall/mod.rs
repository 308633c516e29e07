//! Function calls.

mod config;

pub use config::Config;
