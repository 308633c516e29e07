//! The shipping gateway between clients and stand-in nodes, in memory and in virtual time.

mod cluster;
mod network;
mod placement;
mod quotas;
mod repeats;
mod routing;
mod slow_clients;
