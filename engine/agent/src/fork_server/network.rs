//! Network namespaces for call containers.
//!
//! Making and destroying one costs a fifth of a call, and few calls use theirs. One with no socket in
//! it, whose loopback has never carried a packet, is as good as new. Any other is dropped.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::fd::AsFd;

use dsec_linux::namespace::{self, Kinds};
use dsec_linux::{Context, Result, net};

/// A call's last sockets close a moment after it has ended, so this many wait before any is looked at.
const RESTING: usize = 4;
const MAX_SPARE: usize = 16;

#[derive(Debug)]
pub struct Network(File);

#[derive(Debug, Default)]
pub struct Networks(VecDeque<Network>);

impl Networks {
    /// Moves the caller into one that no live call container has, for its next child to inherit.
    pub fn enter_next(&mut self) -> Result<Network> {
        while self.0.len() > RESTING
            && let Some(network) = self.0.pop_front()
        {
            rustix::thread::move_into_link_name_space(network.0.as_fd(), None).step("enter a network")?;
            if is_unused().step("look at a network")? {
                return Ok(network);
            }
        }
        namespace::unshare(Kinds::NEWNET)?;
        net::raise_loopback()?;
        File::open("/proc/self/ns/net").map(Network).step("open a network namespace")
    }

    /// Takes back that of a call which has ended.
    pub fn give_back(&mut self, network: Network) {
        if self.0.len() < MAX_SPARE {
            self.0.push_back(network);
        }
    }
}

fn is_unused() -> std::io::Result<bool> {
    let devices = fs::read_to_string("/proc/self/net/dev")?;
    let counters = devices.lines().find_map(|line| line.trim_start().strip_prefix("lo:"));
    Ok(counters.is_some_and(|counters| counters.split_whitespace().all(|count| count == "0"))
        && fs::read_to_string("/proc/self/net/sockstat")?.starts_with("sockets: used 0\n"))
}
