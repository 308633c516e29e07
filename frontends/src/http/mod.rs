//! The HTTP server that all front ends share.

pub mod access;
pub mod body;
pub mod client;
pub mod connection;
pub mod limits;
pub mod memory;
pub mod pool;
pub mod reply;
mod socket;
