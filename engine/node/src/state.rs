//! A shard's handle on the [state machine](dsec_sched::sandbox) of its sandboxes.
//!
//! Any part of the shard may send it an event. Effects come out in one task, in their order, and never while the
//! sender is still running.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Poll, Waker};
use std::time::UNIX_EPOCH;

use dsec_journal::Index;
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{
    Access, Closing, Effect, Event, Journal, Now, Reply, Report, Request, RequestId, Sandboxes,
};
use futures_lite::future;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::timer::Timer;

#[derive(Clone, Debug)]
pub struct State(Rc<Shared>);

#[derive(Debug)]
struct Shared {
    machine: RefCell<Sandboxes>,
    timer: Timer,
    requests: Cell<u64>,
    inboxes: RefCell<FxHashMap<RequestId, Inbox>>,
    has_effects: Notify,
    alarm_moved: Notify,
}

#[derive(Debug, Default)]
struct Inbox {
    replies: VecDeque<Result<Reply>>,
    waker: Option<Waker>,
}

/// A request. It keeps what it was granted until it is dropped.
#[derive(Debug)]
pub struct Pending {
    state: State,
    pub id: RequestId,
    closing: Closing,
}

impl State {
    pub fn new(recovered: Index, timer: Timer) -> Self {
        Self(Rc::new(Shared {
            machine: Sandboxes::new(recovered).into(),
            timer,
            requests: Cell::new(0),
            inboxes: RefCell::default(),
            has_effects: Notify::new(),
            alarm_moved: Notify::new(),
        }))
    }

    pub fn timer(&self) -> &Timer {
        &self.0.timer
    }

    pub fn read(&self) -> Ref<'_, Sandboxes> {
        self.0.machine.borrow()
    }

    pub fn index(&self) -> Ref<'_, Index> {
        Ref::map(self.read(), |machine| &machine.journal().index)
    }

    pub fn journal_mut(&self) -> RefMut<'_, Journal> {
        RefMut::map(self.0.machine.borrow_mut(), Sandboxes::journal_mut)
    }

    pub fn send(&self, event: Event) {
        let mut machine = self.0.machine.borrow_mut();
        let alarm = machine.next_alarm();
        machine.step(Now { monotonic: self.timer().now(), unix_s: now_unix_s() }, event);
        if machine.has_effects() {
            self.0.has_effects.notify_one();
        }
        if machine.next_alarm() != alarm {
            self.0.alarm_moved.notify_one();
        }
    }

    pub fn report(&self, id: SandboxId, report: Report) {
        self.send(Event::Report(id, report));
    }

    pub fn open(&self, request: Request) -> Pending {
        let id = RequestId(self.0.requests.replace(self.0.requests.get() + 1));
        self.0.inboxes.borrow_mut().insert(id, Inbox::default());
        self.send(Event::Request(id, request));
        Pending { state: self.clone(), id, closing: Closing::Cancelled }
    }

    /// For a request that has one reply, and holds nothing.
    pub async fn ask(&self, request: Request) -> Result<Reply> {
        self.open(request).reply().await
    }

    /// For a request that is granted.
    pub async fn hold(&self, request: Request) -> Result<Pending> {
        let pending = self.open(request);
        pending.reply().await.map(|_| pending)
    }

    pub async fn access(&self, id: SandboxId, access: Access) -> Result<Pending> {
        self.hold(Request::Access(id, access)).await
    }

    /// Writes all records so far, now. After a failure they are still written when they can be.
    pub async fn commit(&self) -> Result<()> {
        self.ask(Request::Commit).await.map(drop)
    }

    /// Delivers the replies, and has `execute` begin every other effect. It never resolves.
    pub async fn run_effects(&self, execute: impl Fn(Effect)) {
        loop {
            let next = self.0.machine.borrow_mut().next_effect();
            match next {
                Some(Effect::Reply(request, reply)) => {
                    if let Some(inbox) = self.0.inboxes.borrow_mut().get_mut(&request) {
                        inbox.replies.push_back(reply);
                        inbox.waker.take().into_iter().for_each(Waker::wake);
                    }
                }
                Some(effect) => execute(effect),
                None => self.0.has_effects.notified().await,
            }
        }
    }

    /// It never resolves.
    pub async fn run_alarms(self) {
        let Shared { timer, alarm_moved, .. } = &*self.0;
        loop {
            let next = self.read().next_alarm();
            match next {
                Some(time) if time <= timer.now() => self.send(Event::Alarm),
                Some(time) => _ = timer.before(time, alarm_moved.notified()).await,
                None => alarm_moved.notified().await,
            }
        }
    }
}

impl Pending {
    pub async fn reply(&self) -> Result<Reply> {
        future::poll_fn(|context| {
            let mut inboxes = self.state.0.inboxes.borrow_mut();
            let inbox = inboxes.get_mut(&self.id).expect("an inbox lives as long as its request");
            let reply = inbox.replies.pop_front();
            inbox.waker = reply.is_none().then(|| context.waker().clone());
            reply.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Closes it as the `outcome` of its client's call says.
    pub fn close<T>(mut self, outcome: &Result<T>) {
        self.closing = match outcome {
            Ok(_) => Closing::Done,
            Err(fault) if fault.code == Code::Cancelled => Closing::Cancelled,
            Err(_) => Closing::Disconnected,
        };
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.state.0.inboxes.borrow_mut().remove(&self.id);
        self.state.send(Event::Close(self.id, self.closing));
    }
}

/// For a reply that the state machine does not give to that kind of request.
pub fn unexpected(reply: &Reply) -> Fault {
    Fault::internal(format_args!("unexpected reply {reply:?}"))
}

pub fn now_unix_s() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Taken as the engine starts.
pub static START_UNIX_S: LazyLock<f64> = LazyLock::new(now_unix_s);
