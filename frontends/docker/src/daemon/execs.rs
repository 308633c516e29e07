//! Execs, from their create until many later ones have ended.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use dsec_proto::message;
use dsec_sdk::Job;
use hyper::StatusCode;
use tokio::sync::watch;

use super::container::Container;
use crate::failure::{Failure, Result};

/// Those that do not run, of all containers. Past either limit, the oldest is forgotten.
const MAX_IDLE: usize = 32_768;
const MAX_IDLE_BYTES: usize = 256 << 20;

const MAX_RUNNING: usize = 65_536;

#[derive(Debug)]
pub struct Exec {
    pub id: String,
    pub container: Rc<Container>,
    pub command: message::Exec,
    pub has_stdout: bool,
    pub has_stderr: bool,
    pub detach_keys: Vec<u8>,
    pub progress: watch::Sender<Progress>,
}

#[derive(Clone, Debug)]
pub enum Progress {
    Created,
    Starting,
    Running {
        job: Job,
        pid: u32,
    },
    /// With its exit code, unless the platform failed it.
    Ended(Result<i32>),
}

#[derive(Debug, Default)]
pub struct Execs(RefCell<Table>);

#[derive(Debug, Default)]
struct Table {
    by_id: HashMap<String, Rc<Exec>>,
    /// Oldest first, with their sizes. One comes again when it has ended.
    idle: VecDeque<(String, usize, bool)>,
    idle_bytes: usize,
}

impl Execs {
    pub fn add(&self, exec: Exec) -> Result<()> {
        if self.0.borrow().by_id.len() >= MAX_IDLE + MAX_RUNNING {
            return Err(Failure::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("{MAX_RUNNING} execs are running already"),
            ));
        }
        self.note_idle(&exec);
        self.0.borrow_mut().by_id.insert(exec.id.clone(), exec.into());
        Ok(())
    }

    pub fn find(&self, id: &str) -> Result<Rc<Exec>> {
        let found = self.0.borrow().by_id.get(id).cloned();
        found.ok_or_else(|| Failure::not_found(format!("No such exec instance: {id:.64}")))
    }

    pub fn finish(&self, exec: &Exec, outcome: Result<i32>) {
        exec.progress.send_replace(Progress::Ended(outcome));
        self.note_idle(exec);
    }

    fn note_idle(&self, exec: &Exec) {
        let variables = exec.command.env.iter().map(|pair| &pair.value);
        let bytes = exec.command.argv.iter().flatten().chain(variables).map(String::len).sum();
        let Table { by_id, idle, idle_bytes } = &mut *self.0.borrow_mut();
        idle.push_back((exec.id.clone(), bytes, exec.has_started()));
        *idle_bytes += bytes;
        while (idle.len() > MAX_IDLE || *idle_bytes > MAX_IDLE_BYTES)
            && let Some((id, bytes, had_started)) = idle.pop_front()
        {
            *idle_bytes -= bytes;
            if by_id.get(&id).is_some_and(|exec| exec.has_started() == had_started) {
                by_id.remove(&id);
            }
        }
    }
}

impl Exec {
    pub fn has_started(&self) -> bool {
        !matches!(*self.progress.borrow(), Progress::Created)
    }
}
