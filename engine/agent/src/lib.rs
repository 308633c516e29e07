//! The first process of every sandbox: it runs commands and moves files for the engine.
//!
//! The agent itself never touches the sandbox's file tree. Each call forks a child that becomes the
//! user and does the work, so a FIFO, a hostile link or a slow layer holds up that call alone, and
//! can reach nothing that the user could not.

// A task is copied as it starts, and each page that touches stays with the sandbox.
#![warn(clippy::large_futures)]

mod agent;
mod allowance;
mod caller;
mod capture;
mod clock;
mod command;
mod connect;
mod console;
mod container;
mod dump;
mod engine;
mod files;
mod fork_server;
pub mod guest;
mod heap;
mod helper;
mod idle;
mod image_shell;
mod jobs;
mod main_process;
mod mounts;
mod name_server;
mod outside;
mod owner;
mod pipe;
mod process;
mod process_tree;
mod program;
mod protection;
mod reaper;
mod refusals;
mod requests;
pub mod resident;
mod resolve;
mod rest;
mod runner;
mod runtime;
mod session;
mod session_cgroups;
mod shares;
mod signals;
mod socket;
mod spawn_plan;
mod spawned;
mod steps;
mod streams;
mod system;
mod system_calls;
mod terminal;
mod user;
mod workdir;

use std::os::fd::OwnedFd;

use dsec_linux::channel::Channel;
use dsec_linux::process::SingleThreaded;
use dsec_proto::{Fault, Result};
use dsec_sandbox::init::{self, Role};
use futures_lite::future;
use tokio::task::spawn_local;

use crate::agent::Agent;
use crate::engine::Listener;
pub use crate::heap::Heap;
use crate::socket::Socket;

/// As the first process of a container. The second of `descriptors` leads to its launcher.
pub fn run_as(role: Role, mut descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    // Until it has a root.
    rustix::thread::set_name(c"dsec-spare").map_err(Fault::internal)?;
    let launcher = (descriptors.len() > 1).then(|| Channel::from(descriptors.remove(1)));
    let launcher = launcher.ok_or_else(|| Fault::internal("only a launcher can start this"))?;
    init::set_up(role, &launcher).map_err(Fault::internal)?;
    descriptors.insert(1, launcher.into());
    match role {
        Role::Sandbox => run(descriptors, alone),
        Role::ForkServer => fork_server::run(descriptors, alone),
        Role::Guest => guest::run_agent(descriptors, alone),
    }
}

/// Serves engines until none comes back. `descriptors` lead to the first and to the launcher, and the third
/// will be bound to the address at which later ones connect.
fn run(descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    let [engine, launcher, bound] =
        descriptors.try_into().map_err(|_| Fault::internal("expected three descriptors"))?;
    runtime::block_on(async {
        let engine = Socket::new(engine).map_err(Fault::internal)?;
        let (agent, listener) = (Agent::take_over(alone, launcher)?, Listener::new(bound)?);
        let served = agent.clone();
        spawn_local(idle::trim_between_calls());
        // As tasks, these take up what another has left them at once, and not after a look at every descriptor.
        let engines = spawn_local(async move {
            let take = |call, request| {
                idle::note_call();
                requests::take(&served, call, request);
            };
            engine::serve(engine, listener, take, || served.orphan_timeout.get()).await
        });
        let deaths = spawn_local(async move { agent.runner.reaper.run().await });
        future::or(async { engines.await.map(Err) }, deaths).await.map_err(Fault::internal)?
    })
}
