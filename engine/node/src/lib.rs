//! A node. [`supervisor::serve`] sets up the host and starts the engine, whose entry is [`engine::run`].
//!
//! ```text
//! supervisor ─┬▶ engine ─┬─ shard 0 ─┬─ launcher
//!             │          │           └─ agents ─▶ commands
//!             │          └─ shard 1 ── ...
//!             ├▶ cache, which serves lazy layers
//!             ├▶ router, once a sandbox has network rules
//!             └▶ HTTP server, a client of the engine
//! ```
//!
//! Each row uses only those below it.
//!
//! | Modules | Job |
//! |---|---|
//! | `supervisor`, `engine`, `stand_in` | The processes |
//! | `shard`, `recovery` | One thread's wiring, and the routing of calls |
//! | `cluster`, `metrics` | What gateways and operators ask of a node |
//! | `sandbox`, `fncall` | Calls on sandboxes, and the effects of [their state machine](dsec_sched::sandbox); function calls |
//! | `checkpoints` | Those that a shard holds, and their way to and from the store |
//! | `backend` | Containers, microVMs and full VMs, behind one interface |
//! | `host`, `network`, `journal`, `admission`, `stopwatch` | What those share on a shard |
//! | `images`, `layers`, `fetch`, `launcher`, `state`, `mesh`, `config`, `runtime` | The parts that need no other |

mod admission;
mod backend;
mod borrowed;
mod checkpoints;
mod cluster;
pub mod config;
mod disk;
mod draining;
pub mod engine;
mod fair_semaphore;
mod fetch;
mod fncall;
mod gpus;
mod host;
mod images;
mod interface;
mod journal;
mod last_loss;
mod launcher;
mod layers;
pub mod logging;
mod mesh;
mod metrics;
mod network;
mod recovery;
mod refusals;
mod runtime;
mod sandbox;
mod shard;
pub mod stand_in;
mod state;
mod stopwatch;
pub mod supervisor;
mod timer;

pub use images::{describe_image, describe_listed, image_config};
