//! The interface between a shard and a backend.
//!
//! ```text
//! Backend ──prepare──▶ Template ──instantiate──▶ Instance ──snapshot──▶ Template, for its forks
//!    └──────recall──────▲   Found, which an earlier engine left ──adopt──┘
//! ```
//!
//! A backend decides nothing about a sandbox's life. The [state machine](dsec_sched::sandbox) says when each function
//! of an instance is called, and never has two of its changes under way at once.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dsec_container::checkpoint::Folder;
use dsec_image::Image;
use dsec_network::addresses::Slot;
use dsec_network::private::Interface;
use dsec_proto::guest::Link;
use dsec_proto::message::{self, ChangedFiles, Create, Exec, Pair};
use dsec_proto::{Body, CheckpointId, Code, Fault, Result};
use dsec_sched::sandbox::{Freed, Rejoined};
use dsec_sched::spec::SandboxSpec;
use dsec_sched::stall::Sample;
use rustix::process::Pid;
use tokio::sync::{SetOnce, oneshot};

use super::context::{Context, Description};
use super::pack::Job;
use crate::config::Settings;
use crate::host::Host;
use crate::images::Requester;
use crate::layers::Held;
use crate::network::{Policy, Port};

/// What a create is waiting for, in the words that its timeout will give.
pub type Progress = Cell<&'static str>;
/// Set once nobody wants the work. Threads look at it too.
pub type Cancellation = Arc<SetOnce<()>>;
/// It resolves when a call needs the sandbox.
pub type Interruption = oneshot::Receiver<()>;

/// It keeps the sandbox from being paused until it is dropped.
pub type Exclusive = Box<dyn Debug>;

/// What a group's service needs of the others.
#[derive(Debug, Default)]
pub struct Membership {
    /// A pidfd of the infra container, and then one of the service whose network it shares, if it does.
    pub containers: Vec<OwnedFd>,
    pub interfaces: Vec<Interface>,
    /// As in [`Setup`](dsec_proto::guest::Setup).
    pub address: Option<String>,
    pub names: Option<Vec<Pair>>,
}

/// A backend, before there is a shard.
#[derive(Debug)]
pub struct Kind {
    pub id: message::Backend,
    /// As far as can be known without starting a sandbox. A create has the last word. It blocks.
    pub is_available: fn(&Settings) -> bool,
    /// Looks for what an earlier engine left of a sandbox. It blocks.
    pub find: Find,
    pub start: fn(Rc<Host>) -> Rc<dyn Backend>,
}

type Find = fn(&Arc<Settings>, &Description) -> dsec_linux::Result<Box<dyn Found>>;

/// A backend on one shard.
#[async_trait(?Send)]
pub trait Backend: Debug {
    /// Refuses the options that it does not take.
    fn check(&self, request: &Create) -> Result<()> {
        refuse_boot(request)
    }

    /// Fetches the image, and checks that this node can run it.
    async fn prepare(
        &self,
        requester: Requester<'_>,
        spec: &SandboxSpec,
        progress: &Progress,
    ) -> Result<Template>;

    /// Checks that this node can restore it. An instance of the template is launched with its commands frozen.
    async fn recall(&self, _saved: Saved) -> Result<Template> {
        Err(no_checkpoints())
    }
}

/// One sandbox's part of a checkpoint.
#[derive(Debug)]
pub struct Saved {
    pub id: CheckpointId,
    pub image: Image,
    pub layers: Rc<Held>,
    /// If this node still has it. Otherwise `image` has a container's files.
    pub local: Option<Folder>,
    /// The folders that have the files of its state.
    pub state: Vec<PathBuf>,
    pub has_processes: bool,
    /// The steps that its instances are to take over. The commands of any others run on unwatched.
    pub running: BTreeSet<u64>,
    /// Keeps those folders there.
    pub _hold: Rc<dyn Debug>,
}

fn no_checkpoints() -> Fault {
    Fault::new(Code::Unsupported, "only containers and microVMs have checkpoints, and forks with processes")
}

pub fn refuse_boot(request: &Create) -> Result<()> {
    request.boot.as_ref().map_or(Ok(()), |_| Err(Fault::invalid("only a full VM boots a disk")))
}

/// What new sandboxes start from.
pub struct Template {
    pub image: Image,
    pub layers: Option<Rc<Held>>,
    pub is_emulated: bool,
    pub instantiate: Box<Instantiate>,
}

/// It starts nothing.
type Instantiate = dyn Fn(Rc<Context>) -> Result<Rc<dyn Instance>>;

pub trait Found: Debug + Send {
    /// Its first process, if that is in a container.
    fn agent(&self) -> Option<Pid> {
        None
    }

    fn is_on_host(&self) -> bool {
        true
    }

    fn adopt(self: Box<Self>, host: Rc<Host>, context: Rc<Context>) -> Result<Rc<dyn Instance>>;
}

/// Why a guest did not boot, and the PNG of its last screen.
#[derive(Debug)]
pub struct Diagnosis {
    pub fault: Fault,
    pub screenshot: Vec<u8>,
}

/// One sandbox on its backend. The functions that are named after an
/// [`Operation`](dsec_sched::sandbox::Operation) do that.
#[async_trait(?Send)]
pub trait Instance: Port + Debug {
    /// Starts it with `policy`, ready for commands. Gives those that run on from the original of a fork. It returns
    /// soon after the sandbox ends.
    async fn launch(&self, policy: Policy, progress: &Progress) -> Result<Vec<Exec>>;

    /// The same for a group's service.
    async fn launch_service(&self, _policy: Policy, _membership: Membership) -> Result<Vec<Exec>> {
        Err(Fault::new(Code::Unsupported, "this backend has no groups"))
    }

    /// Carries the calls of its agent, from before its launch or adoption. It resolves with why the sandbox is lost.
    async fn carry(&self) -> String;

    /// Fails the calls that are not its agent's, since it has ended.
    fn close(&self, _reason: &Fault) {}

    /// Its layers are held by now.
    async fn rejoin(&self, may_stay_saved: bool) -> Result<Rejoined>;
    /// Gives whether some of its memory is in swap.
    async fn settle(&self, is_paused: bool) -> Result<bool>;
    async fn freeze(&self) -> Result<()>;
    async fn thaw(&self) -> Result<()>;
    async fn reclaim(&self, interruption: Interruption) -> Result<Freed>;
    async fn load(&self) -> Result<()>;
    async fn remove(&self) -> Result<()>;

    /// With none of its own, a paused sandbox's memory is reclaimed.
    async fn save(&self) -> Option<Result<Freed>> {
        None
    }

    /// Publishes its files. It drops `exclusive` as soon as the sandbox may be paused again.
    async fn pack(&self, job: Job, exclusive: Exclusive) -> Result<Image>;

    /// What differs from its image. It may take for ever.
    async fn changes(&self) -> Result<ChangedFiles> {
        Err(Fault::new(Code::Unsupported, "only containers and microVMs have a list of changed files"))
    }

    /// Whether only its guest can tell [that](Self::changes), and so cannot once it is saved or has ended.
    fn has_files_in_guest(&self) -> bool {
        false
    }

    /// Ends its processes, ahead of its removal.
    fn kill(&self) {}

    /// Publishes its files for its forks, as `pack` does.
    async fn snapshot(&self, exclusive: Exclusive, cancellation: Cancellation) -> Result<Template>;

    /// Saves all but a container's files, while it is frozen. Gives whether that is more than an idle agent.
    async fn save_state(&self, _to: &Folder) -> Result<bool> {
        Err(no_checkpoints())
    }

    /// Comes once the state of all its group has been saved, since that may have let them run for a moment.
    async fn save_files(&self, _to: &Folder) -> Result<()> {
        Ok(())
    }

    /// Whether it has a TCP connection over its link, or the host cannot tell.
    async fn may_have_outside_connections(&self, _link: Slot) -> bool {
        true
    }

    /// The link that answers a client's `request`, if that is not the agent's.
    fn link_for(&self, _request: &Body) -> Option<Link> {
        None
    }

    /// For a launch that has failed, or has taken `timeout`.
    async fn diagnose(&self, _timeout: Duration) -> Option<Diagnosis> {
        None
    }

    /// Fails if one of its GPUs has.
    async fn check_gpus(&self) -> Result<()> {
        Ok(())
    }

    /// Binds the socket by which a worker reaches the node.
    fn listen_for_worker(&self) -> Result<OwnedFd> {
        Err(Fault::new(Code::Unsupported, "this backend has no workers"))
    }

    /// It is no more than a snapshot, so its agent cannot be asked.
    fn is_saved(&self) -> bool {
        false
    }

    /// Its guest has turned itself off, and it lives on as its disk.
    fn has_halted(&self) -> bool {
        false
    }

    /// What its threads are doing now.
    async fn sample(&self) -> Result<Sample> {
        Ok(Sample::default())
    }

    /// Its agent, if that is one of the host's processes.
    fn agent(&self) -> Option<Pid> {
        None
    }

    /// It does not block.
    fn disk_used_bytes(&self) -> Option<u64> {
        None
    }
}

impl Debug for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Template").field("image", &self.image.name).finish_non_exhaustive()
    }
}
