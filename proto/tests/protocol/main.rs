//! The protocol, driven in memory.

mod compatibility;
mod flow;
mod frames;
mod handshake;
mod ids;
mod links;
mod revisions;
mod support;
