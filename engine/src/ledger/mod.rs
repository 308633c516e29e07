//! What a shard knows of its sandboxes.

mod config;

pub use config::Config;
