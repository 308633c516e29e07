//! The Rust client of dsec. It runs on Tokio.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! What a command did is an [`Exit`]. A call with no result gives an [`Error`], whose [`Blame`] says whether it
//! may be scored. Dropping a call's future cancels the call, and kills its command.
//! A lost connection does neither: see [`Client`].

mod args;
mod build;
mod client;
mod compose;
mod create;
mod error;
mod fncall;
mod forward;
mod fullvm;
mod group;
mod info;
mod main_process;
mod metrics;
mod options;
mod process;
mod reconnect;
mod sandbox;
mod service;
mod session;
mod temporary;
mod trajectory;
mod transfer;
mod transport;

pub use args::{Command, ImageArgs, SessionArgs};
pub use build::{BUILD_CACHE_PREFIX, BuildArgs, BuildEvent};
pub use client::Client;
pub use compose::ComposeArgs;
pub use create::MAX_FORKS;
pub use error::{Blame, BuildFailure, Error, ErrorKind, Result};
pub use fncall::{FnCallArgs, FnCallOutput};
pub use fullvm::ConsoleOutput;
pub use group::Group;
pub use info::{Collected, Exit, ImageInfo, Output, Paused, Status};
pub use main_process::HealthCheck;
pub use metrics::{Metric, MetricKind, Sample, Usage};
pub use options::{Boot, ContainerArgs, Protection, SandboxInfo};
pub use process::{Event, Process};
pub use sandbox::Sandbox;
pub use service::ServiceStream;
pub use session::Session;
pub use temporary::TEMPORARY_PREFIX;
pub use trajectory::{Refusal, Step, Trajectory};
