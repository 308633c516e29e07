//! A sandbox's main process: its entrypoint with its command. The sandbox outlives it.

mod health;
mod output;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::MAX_LOG_BYTES;
use dsec_proto::message::{self, AwaitMain, Blame, Condition, Exec, MainState, TerminalSize};
use dsec_proto::process::Restart;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use rustix::process::Signal;
use tokio::sync::SetOnce;
use tokio::task::spawn_local;

use self::output::Log;
use crate::allowance::{Allowance, Lapse};
use crate::process::{Process, Running};
use crate::runner::Runner;
use crate::{clock, rest, signals};

/// The wait before a restart doubles, as under Docker, and starts over after a run that has lasted.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const LASTING_RUN: Duration = Duration::from_secs(10);

/// Empty until one is started.
pub type Slot = OnceCell<Rc<MainProcess>>;

#[derive(Debug)]
pub struct MainProcess {
    runner: Rc<Runner>,
    options: message::MainProcess,
    log: Rc<Log>,
    /// Its latest run.
    process: RefCell<Rc<Process>>,
    is_stopping: SetOnce<()>,
    /// Once it will not be restarted.
    exit_code: SetOnce<i32>,
    is_healthy: Cell<bool>,
    check_output: RefCell<Vec<u8>>,
}

/// Returns once it first waits for something, so that no command races what an entrypoint does at once.
pub async fn start(slot: &Slot, runner: &Rc<Runner>, options: message::MainProcess) -> Result<MainState> {
    if slot.get().is_some() {
        return Ok(state(slot));
    }
    let restart = Restart::parse(options.restart.as_deref().unwrap_or("no")).map_err(Fault::invalid)?;
    let (runner, log) = (runner.clone(), Log::new(MAX_LOG_BYTES));
    let process = run(&runner, &options, &log)?;
    let (is_stopping, exit_code, is_healthy, check_output) = Default::default();
    let main = MainProcess {
        runner,
        options,
        log,
        process: process.clone().into(),
        is_stopping,
        exit_code,
        is_healthy,
        check_output,
    };
    let main = slot.get_or_init(|| main.into());
    spawn_local(main.clone().supervise(restart));

    process.started().await?;
    rest::give_head_start(&process).await;
    // So that its end, if that has come, has been noted.
    tokio::task::yield_now().await;
    Ok(state(slot))
}

pub async fn wait(slot: &Slot, request: &AwaitMain) -> Result<MainState> {
    let Some(main) = slot.get() else { return Ok(MainState::default()) };
    let ended = async {
        main.exit_code.wait().await;
        Ok(())
    };
    let condition = async {
        match request.condition {
            Condition::Healthy => future::or(ended, health::judge(main)).await,
            Condition::Completed => ended.await,
            _ => Ok(()),
        }
    };
    match request.timeout()? {
        None => condition.await?,
        Some(timeout) => match Allowance::new(timeout).spend_on(condition).await {
            Err(Lapse::Overstretched) => return Err(Fault::overstretched(timeout)),
            outcome => outcome.unwrap_or(Ok(()))?,
        },
    }
    Ok(state(slot))
}

pub async fn stop(slot: &Slot, kills_all: bool) -> MainState {
    if let Some(main) = slot.get() {
        let _ = main.is_stopping.set(());
        let signal = signals::parse(main.options.stop_signal.as_deref().unwrap_or("TERM"));
        let _ = main.current().signal_alone(signal.unwrap_or(Signal::TERM));
        let patience =
            Duration::try_from_secs_f64(main.options.stop_timeout_s.unwrap_or(0.0)).unwrap_or_default();
        let _ = Allowance::new(patience).spend_on(main.exit_code.wait()).await;
    }
    if kills_all {
        // SAFETY: the call takes numbers. It reaches every process of this namespace but the caller.
        unsafe { libc::kill(-1, libc::SIGKILL) };
        if let Some(main) = slot.get() {
            let _ = main.current().kill();
            main.exit_code.wait().await;
        }
    }
    state(slot)
}

/// Whether it runs, or will be restarted.
pub fn is_supervised(slot: &Slot) -> bool {
    slot.get().is_some_and(|main| !main.exit_code.initialized())
}

/// Without one, what an `earlier` one wrote.
pub fn read_log(slot: &Slot, earlier: &[u8]) -> Vec<u8> {
    slot.get().map_or_else(|| earlier.into(), |main| main.log.read())
}

fn state(slot: &Slot) -> MainState {
    let describe = |main: &Rc<MainProcess>| MainState {
        exit_code: main.exit_code.get().copied(),
        is_healthy: main.is_healthy.get() && !main.exit_code.initialized(),
        check_output: Some(main.check_output.borrow().clone()),
    };
    slot.get().map(describe).unwrap_or_default()
}

fn run(runner: &Rc<Runner>, options: &message::MainProcess, log: &Rc<Log>) -> Result<Rc<Process>> {
    let terminal = options.tty.then(|| TerminalSize { rows: 24, columns: 80 }.into());
    log.run(
        runner,
        &Exec { argv: options.command.clone(), stdin: options.stdin_open, terminal, ..Exec::default() },
    )
    .map(Rc::new)
}

impl MainProcess {
    fn current(&self) -> Rc<Process> {
        self.process.borrow().clone()
    }

    async fn supervise(self: Rc<Self>, restart: Restart) {
        let (mut restarts, mut backoff) = (0, FIRST_BACKOFF);
        let exit_code = loop {
            let start = clock::now();
            let exit_code = self.current().ended().await.exit_code();
            if !restart.applies(exit_code, restarts) {
                break exit_code;
            }
            if clock::now() - start >= LASTING_RUN {
                backoff = FIRST_BACKOFF;
            }
            if clock::before(clock::now() + backoff, self.is_stopping.wait()).await.is_some() {
                break exit_code;
            }
            (restarts, backoff) = (restarts.saturating_add(1), LONGEST_BACKOFF.min(2 * backoff));
            // As under Docker, nothing of the last run keeps its ports and locks.
            self.current().kill_remains();
            let started = async {
                self.process.replace(run(&self.runner, &self.options, &self.log)?);
                self.current().started().await
            };
            // After a fault of the workload's own, such as having taken all terminals, the last run's end counts again.
            if let Err(fault) = started.await
                && fault.blamed() == Blame::Platform
            {
                let _ =
                    self.runner.failure.set(format!("the node could not restart the main process: {fault}"));
                break exit_code;
            }
        };
        let _ = self.exit_code.set(exit_code);
    }
}
