//! Mounts whose files are on a client's machine. The kernel speaks FUSE to the agent, which passes that on unread.
//!
//! The agent keeps the mount and the requests that have had no reply, so a program only waits while there is no client.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;

use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_proto::fuse::{self, Request, op};
use dsec_proto::guest::Call;
use dsec_proto::message::{Chunk, Connected, MountPoint, ServeMount, Share, Stream};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use rustix::fs::{Mode, OFlags};
use tokio::sync::{Mutex, Notify};

use crate::helper;
use crate::mounts;
use crate::pipe::Pipe;
use crate::process::{Kind, Process, Stdio, exhausted};
use crate::runner::Runner;

#[derive(Debug, Default)]
pub struct Shares {
    /// A folder with the FUSE device in it, which is in no file tree of the sandbox.
    pub devices: OnceCell<OwnedFd>,
    by_target: RefCell<HashMap<String, Rc<Shared>>>,
}

#[derive(Debug)]
struct Shared {
    device: Pipe,
    /// Until it is attached.
    mount: RefCell<Option<Mount>>,
    /// Of the client that serves it, or last did.
    server: Mutex<String>,
    taken_over: Notify,
    pending: RefCell<BTreeMap<u64, Vec<u8>>>,
    replied: Notify,
    /// The open files through which a lock has been asked for, with the nodes that they are of.
    lockers: RefCell<Vec<(u64, u64)>>,
    is_attaching: Cell<bool>,
}

impl Shares {
    pub async fn serve(&self, runner: &Rc<Runner>, call: &Call, request: ServeMount) -> Result<()> {
        let defaults = runner.defaults();
        let all = defaults.system.as_ref().and_then(|system| system.mounts.as_deref()).unwrap_or_default();
        let point = all.iter().find(|point| point.target == request.target && point.share != Share::None);
        let point =
            point.ok_or_else(|| Fault::invalid(format!("{:.256} is no shared mount", request.target)))?;
        let shared = self.find_or_make(runner, point)?;
        // The last call may be one whose client has vanished.
        shared.taken_over.notify_waiters();
        let mut server = shared.server.lock().await;
        if std::mem::replace(&mut *server, request.server) != *server && shared.needs_its_server() {
            let _ = runner.failure.set(format!(
                "the client that served {} was lost while it held a lock or was making a change",
                point.target
            ));
            runner.vouch()?;
        }
        let replaced = async {
            shared.taken_over.notified().await;
            Err(Fault::new(Code::KeyConflict, "another call now serves the mount"))
        };
        let announce = async {
            shared.attach(runner, point, all).await?;
            call.send(Connected {}).await?;
            future::pending().await
        };
        let relay = future::or(shared.pass_replies(runner, call), shared.pass_requests(call));
        future::or(future::or(replaced, relay), announce).await
    }

    fn find_or_make(&self, runner: &Runner, point: &MountPoint) -> Result<Rc<Shared>> {
        if let Some(shared) = self.by_target.borrow().get(&point.target) {
            return Ok(shared.clone());
        }
        // The agent looks for that itself, and must never wait for a mount that it relays.
        runner.image_shell()?;
        let devices =
            self.devices.get().ok_or_else(|| Fault::internal("the launcher sent no FUSE device"))?;
        let device = rustix::fs::openat(devices, "fuse", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let device = device
            .map_err(|errno| Fault::new(Code::Unsupported, format!("the node has no FUSE: {errno}")))?;
        let mount = || {
            let mode = if point.share == Share::File { "100000" } else { "40000" };
            let fuse = Filesystem::pseudo("fuse")?.set("fd", device.as_raw_fd())?.set("rootmode", mode)?;
            let fuse = fuse.set("user_id", 0)?.set("group_id", 0)?.set("max_read", fuse::MAX_DATA_BYTES)?;
            fuse.flag("allow_other")?.flag("default_permissions")?.mount(Attributes::MOUNT_ATTR_NODEV)
        };
        let mount = Some(mount().map_err(exhausted)?).into();
        let (server, taken_over, pending, replied, lockers, is_attaching) = Default::default();
        let device = Pipe::new(device).map_err(exhausted)?;
        let shared = Shared { device, mount, server, taken_over, pending, replied, lockers, is_attaching };
        Ok(self.by_target.borrow_mut().entry(point.target.clone()).or_insert(shared.into()).clone())
    }
}

impl Shared {
    /// Whether another could not go on where the last one was.
    fn needs_its_server(&self) -> bool {
        let is_risky =
            |bytes: &Vec<u8>| Request::parse(bytes).is_some_and(|request| !request.is_idempotent());
        self.is_attaching.get()
            || !self.lockers.borrow().is_empty()
            || self.pending.borrow().values().any(is_risky)
    }

    /// In a helper, since the way to its target may lead through this mount or another.
    async fn attach(&self, runner: &Rc<Runner>, point: &MountPoint, all: &[MountPoint]) -> Result<()> {
        let Some(mount) = self.mount.take() else {
            let is_in_doubt = self.is_attaching.get();
            return if is_in_doubt {
                Err(Fault::new(Code::SandboxLost, "a shared mount was cut short"))
            } else {
                Ok(())
            };
        };
        let work = |[mount, ..]: &Stdio| {
            let mount = OwnedFd::from(mount.try_clone().map_err(Fault::internal)?);
            mounts::attach_shared(point, mount.into(), all).map(|()| 0)
        };
        self.is_attaching.set(true);
        let null = runner.null.as_fd();
        helper::conclude(&Process::fork(runner, Kind::Helper, [mount.as_fd(), null, null], None, work)?)
            .await?;
        self.is_attaching.set(false);
        Ok(())
    }

    async fn pass_requests(&self, call: &Call) -> Result<()> {
        let unanswered: Vec<_> = self.pending.borrow().values().cloned().collect();
        for data in unanswered {
            call.send(Chunk { stream: Stream::Data, data }).await?;
        }
        loop {
            while self.pending.borrow().len() >= fuse::MAX_PENDING {
                self.replied.notified().await;
            }
            let read = self.device.read_at_most(fuse::MAX_REQUEST_BYTES).await;
            let mut data = read.map_err(Fault::internal)?;
            data.shrink_to_fit();
            let request = Request::parse(&data).ok_or_else(|| Fault::internal("the mount has gone"))?;
            self.note_locks(&request);
            if request.awaits_reply() {
                self.pending.borrow_mut().insert(request.unique, data.clone());
            }
            call.send(Chunk { stream: Stream::Data, data }).await?;
        }
    }

    fn note_locks(&self, request: &Request) {
        let (file, mut lockers) =
            ((request.node, fuse::u64_at(request.body, 0).unwrap_or(0)), self.lockers.borrow_mut());
        match request.opcode {
            op::SETLK | op::SETLKW if !lockers.contains(&file) => lockers.push(file),
            op::RELEASE => lockers.retain(|other| *other != file),
            _ => {}
        }
    }

    async fn pass_replies(&self, runner: &Runner, call: &Call) -> Result<()> {
        while let Some(Chunk { stream, data }) = call.next_item().await? {
            if stream == Stream::Stderr {
                let _ = runner
                    .failure
                    .set(format!("a shared mount failed: {:.256}", String::from_utf8_lossy(&data)));
            } else if fuse::unique_of_reply(&data)
                .is_some_and(|unique| self.pending.borrow_mut().remove(&unique).is_some())
            {
                // The kernel refuses one whose caller has gone. It never has a writer wait.
                let _ = rustix::io::write(&self.device, &data);
                self.replied.notify_waiters();
            }
        }
        Ok(())
    }
}
