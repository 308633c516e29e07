//! Threads for blocking work, which start on demand and end when idle. Each shard has its own, so no lock is shared.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

/// Starting a thread takes tens of microseconds, so one is kept only for work that comes steadily.
const LINGER: Duration = Duration::from_secs(2);

pub type Job = Box<dyn FnOnce() + Send>;

pub struct Pool {
    name: &'static str,
    most_threads: usize,
    state: Mutex<State>,
    has_job: Condvar,
}

#[derive(Default)]
struct State {
    /// Each comes from a task, so the limits on those bound this.
    jobs: VecDeque<Job>,
    threads: usize,
    busy: usize,
}

impl Pool {
    pub fn new(name: &'static str, most_threads: usize) -> Arc<Self> {
        Arc::new(Self { name, most_threads, state: Mutex::default(), has_job: Condvar::new() })
    }

    /// Gives the job back if the pool has no thread and the host refuses it one.
    pub fn run(self: &Arc<Self>, job: Job) -> Result<(), (Job, io::Error)> {
        let mut state = self.lock();
        if state.busy + state.jobs.len() >= state.threads && state.threads < self.most_threads {
            let pool = self.clone();
            match std::thread::Builder::new().name(self.name.into()).spawn(move || pool.work()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err((job, error)),
                Err(_) => {}
            }
        }
        state.jobs.push_back(job);
        drop(state);
        self.has_job.notify_one();
        Ok(())
    }

    fn work(&self) {
        // It has inherited its shard's one core, and so would all that it starts. The main thread has the node's.
        let _ = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()))
            .and_then(|cores| rustix::thread::sched_setaffinity(None, &cores));
        let mut state = self.lock();
        loop {
            let waited = self.has_job.wait_timeout_while(state, LINGER, |state| state.jobs.is_empty());
            state = waited.expect("a panic ends the process").0;
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            state.busy += 1;
            drop(state);
            job();
            state = self.lock();
            state.busy -= 1;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }
}
