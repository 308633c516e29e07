//! Commands that the agent holds, with their results, until the engine has them in its journal.
//!
//! ```text
//! Exec ──▶ running ──▶ finished ──Forget──▶ gone       An Exec of a held step joins it.
//!             └───────── refused ─────────▶ gone
//! ```

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use dsec_proto::guest::Call;
use dsec_proto::message::{Chunk, Exec, Exit, Stream};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Mutex, SetOnce, mpsc};

use crate::command::{Report, refused};

/// Far more than can run at once, or can finish while the journal is written.
const MAX_STEPS: usize = 16_384;

/// The same for their requests, and for the output of those that have finished.
const MAX_HELD_BYTES: usize = 4 << 30;

#[derive(Debug, Default)]
pub struct Steps {
    held: RefCell<BTreeMap<u64, Rc<Step>>>,
    held_bytes: Rc<Cell<usize>>,
}

#[derive(Debug)]
pub struct Step {
    number: u64,
    pub request: Box<Exec>,
    input: Option<Input>,
    /// It has had to wait for its turn in a session.
    waiting: SetOnce<()>,
    cancelled: SetOnce<()>,
    result: SetOnce<Result<Report>>,
    /// What it has added to `held_bytes`.
    bytes: Cell<usize>,
    held_bytes: Rc<Cell<usize>>,
}

/// Hands the input from `Feed` calls to the command, a piece at a time. `None` is its end.
#[derive(Debug)]
struct Input {
    taken_bytes: Cell<usize>,
    sender: mpsc::Sender<Option<Vec<u8>>>,
    receiver: Mutex<mpsc::Receiver<Option<Vec<u8>>>>,
}

impl Steps {
    pub fn find(&self, number: u64) -> Option<Rc<Step>> {
        self.held.borrow().get(&number).cloned()
    }

    /// Holds a new step, which must be given its result with [`Self::finish`].
    pub fn hold(&self, number: u64, request: Box<Exec>) -> Result<Rc<Step>> {
        let mut held = self.held.borrow_mut();
        if held.len() >= MAX_STEPS || self.held_bytes.get() >= MAX_HELD_BYTES {
            let most_gib = MAX_HELD_BYTES >> 30;
            let message = format!(
                "{MAX_STEPS} commands of this sandbox, or {most_gib} GiB of them, await the node's journal"
            );
            return Err(refused(Fault::new(Code::Overloaded, message)));
        }
        let step = Rc::new(Step {
            number,
            input: request.stdin.then(Input::new),
            request,
            waiting: SetOnce::new(),
            cancelled: SetOnce::new(),
            result: SetOnce::new(),
            bytes: Cell::new(0),
            held_bytes: self.held_bytes.clone(),
        });
        step.charge(text_bytes(&step.request));
        held.insert(number, step.clone());
        Ok(step)
    }

    pub fn finish(&self, step: &Rc<Step>, result: Result<Report>) {
        match &result {
            Ok(report) => step.charge(report.output_bytes()),
            Err(fault) if fault.had_no_effect => {
                if self.find(step.number).is_some_and(|held| Rc::ptr_eq(&held, step)) {
                    self.forget(step.number, false);
                }
            }
            Err(_) => {}
        }
        let _ = step.result.set(result);
    }

    /// One that is still running is killed, since nobody could ask for its result, unless it `runs_on`.
    pub fn forget(&self, number: u64, runs_on: bool) {
        if let Some(step) = self.held.borrow_mut().remove(&number).filter(|_| !runs_on) {
            let _ = step.cancelled.set(());
        }
    }

    /// Sends the request of each, lowest number first.
    pub async fn list(&self, call: &Call) -> Result<()> {
        let steps: Vec<_> = self.held.borrow().values().cloned().collect();
        for step in steps {
            call.send(Exec::clone(&step.request)).await?;
        }
        Ok(())
    }
}

impl Step {
    /// Answers a call with the whole result, once there is one.
    pub async fn answer(&self, call: Call) {
        let outcome = call.unless_failed(self.send_result(&call)).await;
        if outcome.as_ref().is_err_and(|fault| fault.code == Code::Cancelled) {
            let _ = self.cancelled.set(());
        }
        call.finish(outcome);
    }

    async fn send_result(&self, call: &Call) -> Result<Exit> {
        let tell_of_waiting = async {
            self.waiting.wait().await;
            call.send(Chunk { stream: Stream::Stdout, data: Vec::new() }).await?;
            future::pending().await
        };
        let result = async { self.result.wait().await.as_ref().map_err(Fault::clone) };
        future::or(result, tell_of_waiting).await?.send(call).await
    }

    /// Takes what is new in the call's input. Several calls may do so at once.
    pub async fn feed(&self, call: &Call) -> Result<()> {
        let Some(input) = &self.input else { return Ok(()) };
        let finished = async {
            self.result.wait().await;
            Ok(())
        };
        future::or(finished, input.take_from(call)).await
    }

    pub async fn next_input(&self) -> Option<Vec<u8>> {
        let mut receiver = self.input.as_ref()?.receiver.lock().await;
        let piece = receiver.recv().await.flatten();
        if piece.is_none() {
            receiver.close();
        }
        piece
    }

    pub fn mark_waiting(&self) {
        let _ = self.waiting.set(());
    }

    pub async fn cancelled(&self) -> Fault {
        self.cancelled.wait().await;
        Fault::new(Code::Cancelled, "the command was cancelled")
    }

    fn charge(&self, bytes: usize) {
        self.bytes.update(|own| own + bytes);
        self.held_bytes.update(|all| all + bytes);
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.held_bytes.update(|all| all - self.bytes.get());
    }
}

impl Input {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel(1);
        Self { taken_bytes: Cell::new(0), sender, receiver: Mutex::new(receiver) }
    }

    async fn take_from(&self, call: &Call) -> Result<()> {
        let mut seen_bytes = 0;
        while let Some(Chunk { mut data, .. }) = call.next_item().await? {
            seen_bytes += data.len();
            if seen_bytes <= self.taken_bytes.get() {
                continue;
            }
            let Ok(room) = self.sender.reserve().await else { return Ok(()) };
            // Another call may have got ahead meanwhile.
            let new_bytes = seen_bytes.saturating_sub(self.taken_bytes.get());
            data.drain(..data.len() - new_bytes);
            self.taken_bytes.update(|taken| taken + new_bytes);
            room.send(Some(data));
        }
        if seen_bytes < self.taken_bytes.get() {
            return Err(Fault::new(Code::KeyConflict, "the command has already been given a longer input"));
        }
        let _ = self.sender.send(None).await;
        Ok(())
    }
}

fn text_bytes(exec: &Exec) -> usize {
    let env = exec.env.iter().flat_map(|pair| [&pair.name, &pair.value]);
    exec.argv.iter().flatten().chain(&exec.script).chain(&exec.cwd).chain(env).map(String::len).sum()
}
