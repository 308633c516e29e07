//! A session's command that is answered over several calls. It runs in a task of its own, on a terminal.
//!
//! ```text
//! Interact ──▶ running ◀──Send, SendEof, Interrupt──▶ waiting          Each call ends at the next of these three
//!                 └────────────▶ ended ◀──── Kill ────────┘            states, and at `running` only by its timeout.
//! ```

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::reap::Spent;
use dsec_proto::limits::DEFAULT_OUTPUT_BYTES;
use dsec_proto::message::Action;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::sync::{Notify, SetOnce};

use super::command::SessionCommand;
use super::folder::Folder;
use super::foreground::Foreground;
use super::keyboard::{Keyboard, Typed};
use super::prompt::Lookout;
use super::shell::{Attachment, Outcome, Shell};
use crate::allowance::{Allowance, Lapse};
use crate::capture::Capture;
use crate::clock;
use crate::command::{Progress, Report, Watch, WatchOptions};
use crate::process::Running;
use crate::runner::Runner;
use crate::streams::Output;

/// The bounds on the time between two looks at the command, which is otherwise an eighth of the time since its input.
const SHORTEST_LOOK: Duration = Duration::from_millis(1);
const LONGEST_LOOK: Duration = Duration::from_millis(100);

/// How long the look at a timeout may take.
const LAST_LOOK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Interactive {
    runner: Rc<Runner>,
    watch: Watch,
    command: SessionCommand,
    keyboard: Keyboard,
    foreground: SetOnce<Foreground>,
    /// What no call has been given yet.
    output: RefCell<Capture>,
    has_new_output: Notify,
    /// Set once it has ended, and all its output is in.
    finished: SetOnce<Result<()>>,
    /// From then on, unless it has cost the shell.
    shell: RefCell<Option<Shell>>,
    /// What earlier calls have been told of.
    reported_cpu: Cell<Duration>,
    peak_rss_bytes: Cell<u64>,
}

impl Interactive {
    /// Takes `shell`, unless it fails.
    pub fn start(
        runner: &Rc<Runner>,
        folder: &Rc<Folder>,
        shell: &mut Option<Shell>,
        script: &str,
        watch: Watch,
    ) -> Result<Rc<Self>> {
        let (keyboard, output) = Keyboard::open()?;
        folder.script.replace(script)?;
        let shell = shell.take().ok_or_else(|| Fault::internal("a command has no shell"))?;
        let started = Rc::new(Self {
            runner: runner.clone(),
            watch,
            command: SessionCommand::default(),
            keyboard,
            foreground: SetOnce::new(),
            output: Capture::new(DEFAULT_OUTPUT_BYTES).into(),
            has_new_output: Notify::new(),
            finished: SetOnce::new(),
            shell: RefCell::default(),
            reported_cpu: Cell::default(),
            peak_rss_bytes: Cell::default(),
        });
        tokio::task::spawn_local(started.clone().run(shell, folder.clone(), output));
        Ok(started)
    }

    async fn run(self: Rc<Self>, mut shell: Shell, folder: Rc<Folder>, output: Output) {
        let Self { command, keyboard, foreground, .. } = &*self;
        let drive_shell = async {
            let terminal = Attachment::Terminal { keyboard, foreground };
            let outcome = shell.run(&folder, terminal, &command.interrupted, &command.spent).await;
            foreground.get().map(Foreground::end);
            folder.clear();
            keyboard.close();
            self.shell.replace(matches!(outcome, Ok(Outcome::Finished(_))).then_some(shell));
            let _ = command.outcome.set(outcome);
        };
        let collect = output.pump(command, async |bytes| {
            self.output.borrow_mut().push(bytes);
            self.has_new_output.notify_one();
            Ok(())
        });
        let _ = self.finished.set(future::zip(drive_shell, collect).await.1);
    }

    /// After an error, nothing has changed.
    pub fn act(&self, action: Action, text: &str) -> Result<()> {
        match action {
            Action::Send => self.keyboard.queue(text.as_bytes())?,
            Action::SendEof => self.keyboard.queue_end()?,
            Action::Interrupt => self.keyboard.queue_interrupt(),
            Action::Kill => self.command.kill()?,
            _ => {}
        }
        Ok(())
    }

    /// Gives the result of a call, which has done `action`.
    pub async fn follow(&self, action: Action, options: WatchOptions) -> Result<Report> {
        let watch = self.watch.resume(options);
        self.output.replace(self.take_output().with_cap(options.cap_bytes));
        let was_running = !self.command.outcome.initialized();
        let progress = match (self.advance(action, options.timeout).await?, action) {
            (Progress::Ended(_), Action::Kill) if was_running => Progress::Killed,
            (progress, _) => progress,
        };
        let mut spent = self.command.spent();
        if let (Progress::Waiting | Progress::Running, Some(foreground)) = (progress, self.foreground.get()) {
            self.output.borrow_mut().push(&self.keyboard.take_output()?);
            spent.cpu = foreground.cpu_used();
        }
        let cpu = spent.cpu.saturating_sub(self.reported_cpu.replace(spent.cpu));
        let spent = Spent { cpu, max_rss_bytes: spent.max_rss_bytes.max(self.peak_rss_bytes.get()) };
        Ok(Report::merged(watch.exit(&self.runner, progress, spent)?, self.take_output()))
    }

    /// Kills it, unless it has ended, and gives its shell if that is still of use.
    pub async fn release(&self) -> Option<Shell> {
        let _ = self.command.kill();
        self.command.ended().await;
        self.shell.take()
    }

    fn take_output(&self) -> Capture {
        self.output.replace(Capture::new(DEFAULT_OUTPUT_BYTES))
    }

    async fn advance(&self, action: Action, timeout: Option<Duration>) -> Result<Progress> {
        let ended = async {
            self.command.ended().await;
            Ok(None)
        };
        let unfinished = async {
            match (timeout, action) {
                (_, Action::Kill) => future::pending().await,
                (None, _) => self.until_waiting(action).await.map(|()| Some(Progress::Waiting)),
                (Some(timeout), _) => self.until_waiting_within(action, timeout).await.map(Some),
            }
        };
        if let Some(progress) = future::or(ended, unfinished).await? {
            return Ok(progress);
        }
        self.finished.wait().await.clone().and(self.command.check_faults())?;
        Ok(Progress::Ended(self.command.ended().await))
    }

    async fn until_waiting_within(&self, action: Action, timeout: Duration) -> Result<Progress> {
        // Even the shortest timeout must not lose the action.
        self.begin(action).await;
        match Allowance::new(timeout).spend_on(self.until_waiting(Action::Wait)).await {
            Ok(waiting) => return waiting.map(|()| Progress::Waiting),
            Err(Lapse::Overstretched) => return Err(Fault::overstretched(timeout)),
            Err(Lapse::Spent) => {}
        }
        // It may have been waiting since the last look. If the agent was late, that is not the command's doing.
        let Some(foreground) = self.foreground.get() else { return Ok(Progress::Running) };
        let mut lookout = Lookout::default();
        let look = lookout.is_waiting(&self.runner, foreground, &self.keyboard);
        let is_waiting = Allowance::new(LAST_LOOK).spend_on(look).await.unwrap_or(Ok(false))?;
        Ok(if is_waiting && !self.type_next(foreground).await {
            Progress::Waiting
        } else {
            Progress::Running
        })
    }

    /// The first line is typed at once, for a program that only ever polls its input, and so is an interrupt.
    async fn begin(&self, action: Action) {
        let is_typed = match action {
            Action::Send | Action::SendEof => !self.keyboard.has_unread(),
            action => action == Action::Interrupt,
        };
        if let Some(foreground) = self.foreground.get().filter(|_| is_typed) {
            self.type_next(foreground).await;
        } else if action == Action::Interrupt {
            // The shell is about to begin the command.
            let begun = Allowance::new(LAST_LOOK).spend_on(self.foreground.wait()).await;
            if let Ok(foreground) = begun {
                self.type_next(foreground).await;
            }
        }
    }

    /// Types what is queued, and returns when the command wants more.
    async fn until_waiting(&self, action: Action) -> Result<()> {
        self.begin(action).await;
        let (foreground, mut lookout) = (self.foreground.wait().await, Lookout::default());
        let mut since = clock::now();
        loop {
            let now = clock::now();
            clock::sleep_until(now + SHORTEST_LOOK).await;
            // A prompt is most often the last thing that a program does before it waits.
            let pause = ((now - since) / 8).min(LONGEST_LOOK);
            if pause > SHORTEST_LOOK
                && clock::before(now + pause, self.has_new_output.notified()).await.is_some()
            {
                clock::sleep_until(clock::now() + (pause / 8).max(SHORTEST_LOOK)).await;
            }
            let rss_bytes = self.runner.session_cgroups.peak_rss_bytes(&foreground.group);
            self.peak_rss_bytes.update(|peak| peak.max(rss_bytes));
            if lookout.is_waiting(&self.runner, foreground, &self.keyboard).await? {
                if !self.type_next(foreground).await {
                    return Ok(());
                }
                since = clock::now();
            }
        }
    }

    /// Gives whether anything was left to type.
    async fn type_next(&self, foreground: &Foreground) -> bool {
        // The kernel drops unread output too at a Ctrl-C.
        self.output.borrow_mut().push(&self.keyboard.take_output().unwrap_or_default());
        let typed = self.keyboard.type_next();
        if typed == Some(Typed::Interrupt) {
            foreground.interrupt(&self.runner.session_cgroups).await;
        }
        typed.is_some()
    }
}
