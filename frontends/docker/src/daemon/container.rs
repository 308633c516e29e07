//! One container: a sandbox, whose leader is the container's process.
//!
//! ```text
//! Created ──start──▶ Running ──its process ends──▶ Exited ──start──▶ Running ...
//!                     │   ▲                     └─▶ Restarting ──▶ Running
//!                     ▼   │
//!                     Paused        any ──▶ Removed, or Dead if the platform has lost its sandbox
//! ```

use std::cell::{Ref, RefCell};
use std::rc::Rc;

use dsec_proto::message::{Inspect, SandboxInfo};
use dsec_sdk::{Blame, Client, Job, Sandbox};
use serde_json::Value;
use tokio::sync::{Mutex, RwLock, watch};
use tokio::task::JoinSet;

use super::network::Station;
use super::record::{self, Mount, Record};
use crate::failure::{Failure, Result};

#[derive(Debug)]
pub struct Container {
    pub id: String,
    pub sandbox: Sandbox,
    /// As it was when the daemon first saw it.
    pub info: SandboxInfo,
    pub station: Rc<Station>,
    pub state: watch::Sender<State>,
    /// Its state as each run ended.
    pub ends: watch::Sender<State>,
    /// Held by whoever changes its state or its record.
    pub turn: Mutex<()>,
    /// Held, shared, by those who wake its sandbox. A pause waits for them.
    pub awake: RwLock<()>,
    /// Each client that is attached has a receiver. Nothing is sent.
    pub attached: watch::Sender<()>,
    /// So has each stream that reads its output. A removal lets them take what is left.
    pub readers: watch::Sender<()>,
    /// They serve its mounts.
    pub(super) shares: RefCell<JoinSet<()>>,
    /// They serve its ports and check its health, while it runs.
    pub(super) run_tasks: RefCell<JoinSet<()>>,
    client: Client,
    record: RefCell<Record>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Created,
    Running,
    Paused,
    Restarting,
    Exited,
    Dead,
    Removed,
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub status: Status,
    /// That of its latest run, or zero.
    pub job: u64,
    pub pid: u32,
    /// Docker is slow enough that nothing races what a process does at once, and entrypoints count on that.
    pub is_in_head_start: bool,
    /// Where that run's output begins.
    pub start_offset: u64,
    pub started_unix_s: f64,
    pub finished_unix_s: f64,
    /// The job of the latest run that has ended.
    pub ended_job: u64,
    pub exit_code: i32,
    pub was_out_of_memory: bool,
    /// Why that run did not start, or how the platform failed it. After the latter it has no exit code.
    pub error: Option<Failure>,
    pub is_being_removed: bool,
    /// Docker's `State.Health`.
    pub health: Option<Value>,
}

impl State {
    pub fn check_unharmed(&self) -> Result<()> {
        self.error.clone().filter(|error| error.blame == Blame::Platform).map_or(Ok(()), Err)
    }
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Restarting => "restarting",
            Self::Exited => "exited",
            Self::Dead => "dead",
            Self::Removed => "removing",
        }
    }

    pub fn has_process(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub fn is_running(self) -> bool {
        self.has_process() || self == Self::Restarting
    }
}

impl Container {
    pub fn new(client: &Client, info: SandboxInfo, record: Record, station: Rc<Station>) -> Rc<Self> {
        let (state, ends, turn, awake, attached, readers, shares, run_tasks) = Default::default();
        let (id, sandbox, client) = (record.id.clone(), client.sandbox(&info.id), client.clone());
        let (info, record) = (SandboxInfo { annotations: None, ..info }, record.into());
        Rc::new(Self {
            id,
            sandbox,
            info,
            station,
            state,
            ends,
            turn,
            awake,
            attached,
            readers,
            shares,
            run_tasks,
            client,
            record,
        })
    }

    pub fn record(&self) -> Ref<'_, Record> {
        self.record.borrow()
    }

    pub fn name(&self) -> String {
        self.record().name.clone()
    }

    pub fn status(&self) -> Status {
        self.state.borrow().status
    }

    pub fn leader(&self) -> Job {
        self.sandbox.job(self.state.borrow().job)
    }

    /// The node has it first.
    pub async fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record().clone();
        change(&mut record);
        self.client
            .ask::<SandboxInfo>(record::annotation(record::CONTAINER, self.sandbox.id(), &record))
            .await?;
        self.record.replace(record);
        Ok(())
    }

    pub async fn until(&self, holds: impl FnMut(&State) -> bool) -> State {
        self.state.subscribe().wait_for(holds).await.expect("the sender is here").clone()
    }

    pub async fn after_head_start(&self) {
        self.until(|state| !(state.is_in_head_start && state.status.has_process())).await;
    }

    /// Fails if the platform has lost one of its volumes or a part of its networks. A result may then be its doing.
    pub async fn check_surroundings(&self) -> Result<()> {
        let holders: Vec<_> = self.record().mounts.iter().filter_map(Mount::holder).cloned().collect();
        for sandbox in holders {
            let lost = |error| Failure::internal(format!("one of the container's volumes has gone: {error}"));
            self.client.ask::<SandboxInfo>(Inspect { sandbox }).await.map_err(lost)?;
        }
        self.station.check_peers().await
    }

    /// Fails if it is gone, with the reason that the platform gave.
    pub fn check_present(&self) -> Result<()> {
        match &*self.state.borrow() {
            State { status: Status::Dead, error: Some(error), .. } => Err(error.clone()),
            State { status: Status::Removed, .. } => {
                Err(Failure::not_found(format!("No such container: {}", self.id)))
            }
            _ => Ok(()),
        }
    }

    pub fn check_running(&self) -> Result<()> {
        self.check_present()?;
        match self.status() {
            Status::Running => Ok(()),
            Status::Paused => Err(Failure::conflict(format!(
                "Container {} is paused, unpause the container first",
                self.id
            ))),
            _ => Err(Failure::conflict(format!("container {} is not running", self.id))),
        }
    }

    /// For a call on its files, which wakes a paused sandbox.
    pub async fn with_files<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.check_present()?;
        let shared = self.awake.read().await;
        if self.status() != Status::Paused {
            return work.await;
        }
        drop(shared);
        let (_alone, outcome) = (self.awake.write().await, work.await);
        if self.status() == Status::Paused {
            self.sandbox.pause().await?;
        }
        outcome
    }
}
