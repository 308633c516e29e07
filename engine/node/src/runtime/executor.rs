//! One thread's tasks, and the loop that runs them.
//!
//! ```text
//! run the tasks that are ready ─▶ take those that other threads have woken ─▶ one system call: submit, sleep, reap ─┐
//!  ▲────────────────────────────────────────────────────────────────────────────────────────────────────────────────┘
//! ```
//!
//! Executors share nothing, and one that goes to sleep disturbs no other core.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use async_task::Runnable;
use rustix::event::EventfdFlags;

use super::ring::Ring;

/// After this many, sockets and other threads have their turn.
const TASKS_PER_TURN: usize = 128;

thread_local!(static CURRENT: Cell<Option<&'static Executor>> = const { Cell::new(None) });

/// It lasts as long as the process.
pub struct Executor {
    pub ring: Ring,
    /// A task is in here or in the door's list at most once.
    ready: RefCell<VecDeque<Runnable>>,
    door: &'static Door,
}

/// The way in for other threads.
struct Door {
    woken: Mutex<Woken>,
    bell: OwnedFd,
}

#[derive(Default)]
struct Woken {
    tasks: Vec<Runnable>,
    /// Only then is the bell rung, and only once.
    is_asleep: bool,
}

impl Executor {
    /// Makes this thread's.
    pub fn install() -> io::Result<&'static Self> {
        let (ring, bell) = (Ring::new()?, rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?);
        let door = Box::leak(Box::new(Door { woken: Mutex::default(), bell }));
        let executor = Box::leak(Box::new(Self { ring, ready: RefCell::default(), door }));
        CURRENT.set(Some(executor));
        Ok(executor)
    }

    pub fn current() -> &'static Self {
        CURRENT.get().expect("this runs on a shard")
    }

    /// The task runs at once, up to its first wait.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let door = self.door;
        let schedule = move |task| match CURRENT.get() {
            Some(current) if std::ptr::eq(current.door, door) => current.ready.borrow_mut().push_back(task),
            _ => door.admit(task),
        };
        let (task, handle) = async_task::spawn_local(task, schedule);
        handle.detach();
        task.run();
    }

    pub fn run(&self) -> ! {
        loop {
            for task in std::iter::from_fn(|| self.ready.borrow_mut().pop_front()).take(TASKS_PER_TURN) {
                task.run();
            }
            let may_sleep = self.take_woken(true);
            self.ring.turn(self.door.bell.as_fd(), may_sleep);
            self.take_woken(false);
        }
    }

    /// Gives whether other threads must now ring the bell.
    fn take_woken(&self, sleep_if_idle: bool) -> bool {
        let (mut woken, mut ready) = (self.door.lock(), self.ready.borrow_mut());
        ready.extend(woken.tasks.drain(..));
        woken.is_asleep = sleep_if_idle && ready.is_empty();
        woken.is_asleep
    }
}

impl Door {
    fn admit(&self, task: Runnable) {
        let mut woken = self.lock();
        woken.tasks.push(task);
        let was_asleep = std::mem::take(&mut woken.is_asleep);
        drop(woken);
        if was_asleep {
            rustix::io::write(&self.bell, &1_u64.to_ne_bytes()).expect("its count has 64 bits");
        }
    }

    fn lock(&self) -> MutexGuard<'_, Woken> {
        self.woken.lock().expect("a panic ends the process")
    }
}
