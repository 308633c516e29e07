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
mod checkpoint;
mod client;
mod compose;
mod create;
mod error;
mod files;
mod fncall;
mod forward;
mod fullvm;
mod group;
mod info;
mod job;
mod main_process;
mod metrics;
mod options;
mod process;
mod reconnect;
mod sandbox;
mod search;
mod service;
mod session;
mod temporary;
mod trajectory;
mod transfer;
mod transport;

pub use args::{Command, ImageArgs, SessionArgs};
pub use build::{BUILD_CACHE_PREFIX, BuildArgs, BuildEvent};
pub use checkpoint::{Checkpoint, Mark};
pub use client::Client;
pub use compose::ComposeArgs;
pub use create::MAX_FORKS;
pub use error::{Blame, BuildFailure, Error, ErrorKind, Result};
pub use files::{Change, FileEvent, FileInfo, Watcher};
pub use fncall::{FnCallArgs, FnCallOutput};
pub use fullvm::ConsoleOutput;
pub use group::Group;
pub use info::{Collected, Exit, ImageInfo, Output, Paused, Status};
pub use job::{Follow, Job, JobEvent, JobInfo, JobOutput, JobStream};
pub use main_process::HealthCheck;
pub use metrics::{Metric, MetricKind, Sample, Usage};
pub use options::{Boot, ContainerArgs, Protection, SandboxInfo};
pub use process::{Event, Process};
pub use sandbox::Sandbox;
pub use search::{ChangedFile, Changes, Search, Summary};
pub use service::ServiceStream;
pub use session::Session;
pub use temporary::TEMPORARY_PREFIX;
pub use trajectory::{Refusal, Step, Trajectory};

/// For the front ends, and no part of this crate's interface.
#[doc(hidden)]
pub mod wire {
    pub use crate::build::units::{bytes as parse_bytes, check_platform, nanoseconds as parse_nanoseconds};
    pub use crate::build::{expand_variables, open_tar};
    pub use crate::reconnect::random_key;
    pub use crate::temporary::TemporaryName;
    pub use crate::transfer::{receive, send};

    /// An image with this label is shared with no other project.
    pub const PRIVATE_LABEL: &str = "dsec.private";
}
