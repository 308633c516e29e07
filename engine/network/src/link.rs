//! What the router keeps for one sandbox.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use dsec_proto::message::RefusalKind;
use dsec_proto::tally::Tally;
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinHandle;

use crate::addresses::Slot;
use crate::control::Report;
use crate::filter::{Dropped, RATES};
use crate::rules::{Claim, Protocol, Table, Verdict};
use crate::wire::Ends;

/// Each takes one of the threads that all links share.
const MAX_LOOKUPS_AT_ONCE: usize = 8;

/// That are remembered for one flow. Only a connection to a proxy has more than a few.
const MAX_CLAIMS: usize = 64;

#[derive(Debug)]
pub struct Link {
    pub sandbox: String,
    pub slot: Slot,
    pub lookups: Semaphore,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
pub struct State {
    pub table: Table,
    pub connections: HashMap<Ends, Flow<Connection>>,
    pub exchanges: HashMap<Ends, Flow<Exchange>>,
    pub unanswered_questions: usize,
    tally: Tally,
    /// As last reported.
    dropped: Dropped,
    faults: u64,
    last_fault: Option<String>,
}

/// Something that is being relayed. Dropping it ends that.
#[derive(Debug)]
pub struct Flow<T> {
    pub task: Task,
    pub is_to_node: bool,
    pub part: T,
    /// What it has been allowed to ask for, which new rules must allow too.
    claims: Vec<Claim>,
}

#[derive(Debug)]
pub struct Task(pub JoinHandle<()>);

#[derive(Debug)]
pub struct Connection {
    /// Tells a SYN that is sent again from a new one on the same ports.
    pub sequence: u32,
    /// For the sandbox's half, once the hub has accepted it.
    pub arrival: Option<oneshot::Sender<TcpStream>>,
}

/// Of datagrams.
#[derive(Debug)]
pub struct Exchange {
    pub socket: std::sync::Arc<UdpSocket>,
    pub last_used: Instant,
}

impl Link {
    pub fn new(sandbox: String, slot: Slot) -> Self {
        Self { sandbox, slot, lookups: Semaphore::new(MAX_LOOKUPS_AT_ONCE), state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}

impl<T> Flow<T> {
    pub fn new(task: Task, is_to_node: bool, part: T) -> Self {
        Self { task, is_to_node, part, claims: Vec::new() }
    }

    pub fn has_claimed(&self, claim: &Claim) -> bool {
        self.claims.contains(claim)
    }

    pub fn note(&mut self, claim: Claim) {
        let claim = if self.claims.len() < MAX_CLAIMS { claim } else { Claim::Unreadable("too many names") };
        if !self.has_claimed(&claim) {
            self.claims.push(claim);
        }
    }

    fn is_allowed(&self, table: &Table, protocol: Protocol, to: SocketAddr) -> bool {
        table.allows(protocol, to, self.is_to_node)
            && self
                .claims
                .iter()
                .all(|claim| table.judge(claim, protocol, to, self.is_to_node) != Verdict::Deny)
    }
}

impl State {
    /// Gives the tasks of what the new table does not allow.
    pub fn replace_table(&mut self, table: Table) -> Vec<Task> {
        fn withdraw<T>(flows: &mut HashMap<Ends, Flow<T>>, table: &Table, protocol: Protocol) -> Vec<Task> {
            let withdrawn = flows.extract_if(|ends, flow| !flow.is_allowed(table, protocol, ends.to));
            withdrawn.map(|(_, flow)| flow.task).collect()
        }
        let mut tasks = withdraw(&mut self.connections, &table, Protocol::Tcp);
        tasks.extend(withdraw(&mut self.exchanges, &table, Protocol::Udp));
        self.table = table;
        tasks
    }

    pub fn refuse(&mut self, kind: RefusalKind, target: &str) {
        self.tally.note(kind, target, unix_s());
    }

    /// The node has failed it in something that its rules allow.
    pub fn fail(&mut self, why: impl Display) {
        self.faults += 1;
        self.last_fault = Some(why.to_string());
    }

    pub fn report(&mut self, dropped: Option<Dropped>) -> Report {
        let before = self.dropped;
        self.dropped = dropped.unwrap_or(before);
        for ((name, now), before) in RATES.into_iter().zip(self.dropped).zip(before) {
            if now > before {
                self.tally.add(RefusalKind::Limit, name, now - before, unix_s());
            }
        }
        Report::new(self.tally.take(), self.faults, self.last_fault.clone())
    }
}

impl Task {
    /// Returns once their sockets are closed.
    pub async fn cut(tasks: Vec<Self>) {
        tasks.iter().for_each(|task| task.0.abort());
        for mut task in tasks {
            let _ = (&mut task.0).await;
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn unix_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
