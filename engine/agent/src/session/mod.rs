//! Persistent shells. A session is a number, a place in line, and a shell that is replaced when it ends.

mod command;
mod dialect;
mod folder;
mod foreground;
mod interactive;
mod keyboard;
mod keys;
mod prompt;
mod shell;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use dsec_linux::reap::Spent;
use dsec_proto::message::{self, Action, Exec, OpenSession, Status};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Mutex, MutexGuard, SetOnce};

use self::command::SessionCommand;
pub use self::folder::MOUNT_POINT;
use self::folder::{Folder, Folders};
use self::interactive::Interactive;
use self::keys::Keys;
use self::shell::{Attachment, Outcome, Shell};
use crate::caller::Caller;
use crate::capture::Capture;
use crate::command::{Progress, Report, Watch, WatchOptions, check_text, refused};
use crate::process::{End, Running};
use crate::runner::Runner;

const MAX_SESSIONS: usize = 64;

#[derive(Debug)]
pub struct Sessions {
    opened: Cell<u64>,
    open: RefCell<HashMap<u64, Rc<Session>>>,
    keys: Keys,
    /// Mounted for the first session, so that other sandboxes do not pay for it.
    folders: OnceCell<Folders>,
    runner: Rc<Runner>,
}

#[derive(Debug)]
struct Session {
    /// The command that starts a shell.
    launch: Exec,
    folder: Rc<Folder>,
    /// Its lock is the turn to run a command, and is granted in the order of asking.
    slot: Mutex<ShellSlot>,
    closed: SetOnce<()>,
}

#[derive(Debug, Default)]
struct ShellSlot {
    shell: Option<Shell>,
    /// A shell has ended, and no result has said so yet.
    has_unreported_loss: bool,
    /// It has the shell, until a call has been told of its end.
    interactive: Option<Rc<Interactive>>,
}

impl Sessions {
    pub fn new(runner: Rc<Runner>) -> Self {
        Self {
            opened: Cell::new(0),
            open: RefCell::default(),
            keys: Keys::default(),
            folders: OnceCell::new(),
            runner,
        }
    }

    pub fn number_from(&self, number: u64) {
        self.opened.update(|opened| opened.max(number));
    }

    pub fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    pub fn mount(&self) -> Result<()> {
        self.folders().map(drop)
    }

    pub fn is_mounted(&self) -> bool {
        self.folders.get().is_some()
    }

    fn find(&self, number: u64) -> Result<Rc<Session>> {
        self.open.borrow().get(&number).cloned().ok_or_else(|| not_found(number))
    }

    fn check_room(&self) -> Result<()> {
        if self.open.borrow().len() < MAX_SESSIONS {
            return Ok(());
        }
        Err(Fault::new(Code::Overloaded, format!("a sandbox has at most {MAX_SESSIONS} sessions: close one"))
            .by_caller())
    }

    fn folders(&self) -> Result<&Folders> {
        match self.folders.get() {
            Some(folders) => Ok(folders),
            None => Folders::mount().map(|folders| self.folders.get_or_init(|| folders)),
        }
    }
}

pub async fn open(sessions: &Sessions, request: OpenSession) -> Result<message::Session> {
    let OpenSession { env, cwd, user, key, .. } = request;
    let launch = Exec { script: Some(dialect::LAUNCH.to_owned()), env, cwd, user, ..Exec::default() };
    check_text(&launch)?;
    let is_open = |number| sessions.open.borrow().contains_key(&number);
    let number = match key.map(|key| sessions.keys.claim(key, &launch, is_open)).transpose()? {
        Some(claim) => *claim.number.get_or_try_init(|| open_new(sessions, launch)).await?,
        None => open_new(sessions, launch).await?,
    };
    Ok(message::Session { number })
}

async fn open_new(sessions: &Sessions, launch: Exec) -> Result<u64> {
    sessions.check_room()?;
    let shell = Shell::spawn(&sessions.runner, &launch)?;
    shell.started().await?;
    // Others may have been opened meanwhile.
    sessions.check_room()?;

    sessions.opened.update(|count| count + 1);
    let number = sessions.opened.get();
    let folder = sessions.folders()?.create(number)?.into();
    let slot = Mutex::new(ShellSlot { shell: Some(shell), ..ShellSlot::default() });
    let session = Session { launch, folder, slot, closed: SetOnce::new() };
    sessions.open.borrow_mut().insert(number, Rc::new(session));
    Ok(number)
}

/// Interrupts its command and ends its shell. Services live on. Closing it again does nothing.
pub async fn close(sessions: &Sessions, number: u64) {
    let Some(session) = sessions.open.borrow_mut().remove(&number) else { return };
    let _ = session.closed.set(());
    let mut slot = session.slot.lock().await;
    slot.abandon_interactive().await;
    if let Some(shell) = slot.shell.take() {
        shell.end().await;
    }
}

/// Must be driven to its end even if the call is cancelled, since the shell has to be got back then.
pub async fn run(sessions: &Sessions, caller: Caller<'_>, number: u64, exec: &Exec) -> Result<Report> {
    let script = script_of(exec).map_err(refused)?;
    let options = WatchOptions::of(exec).map_err(refused)?;
    let session = sessions.find(number).map_err(refused)?;
    let mut slot = session.await_turn(caller, number).await?;
    let unwanted = future::or(caller.gave_up(), session.until_closed(number));
    if exec.action != Action::Run {
        let exchange =
            exchange(&sessions.runner, &session, &mut slot, (exec.action, script), options, unwanted);
        return Box::pin(exchange).await;
    }

    let mut shell = slot.take_shell(&sessions.runner, &session.launch).map_err(refused)?;
    let ready = Watch::begin(&sessions.runner, options)
        .and_then(|watch| Ok((watch, session.folder.prepare(script, exec.stdin)?)));
    let (watch, (streams, mut ends)) = match ready {
        Ok(ready) => ready,
        Err(fault) => {
            slot.shell = Some(shell);
            return Err(refused(fault));
        }
    };

    let (command, given_up, replaced) = (SessionCommand::default(), SetOnce::new(), Cell::new(false));
    let follow = async {
        let result = watch.follow(&sessions.runner, caller, &command, streams, async { Ok(()) });
        let result = future::or(async { Err(unwanted.await) }, result).await;
        if result.is_err() {
            let _ = (given_up.set(()), command.kill());
        }
        result
    };
    let drive_shell = async {
        let pipes = Attachment::Pipes { input: ends.input.take(), is_merged: exec.merge_output };
        let run = shell.run(&session.folder, pipes, &command.interrupted, &command.spent);
        let discard = async {
            given_up.wait().await;
            ends.discard_output();
            future::pending().await
        };
        let outcome = future::or(run, discard).await;
        session.folder.clear();
        let is_kept = matches!(outcome, Ok(Outcome::Finished(_)));
        slot.put_back(is_kept.then_some(shell));
        if outcome.is_ok() && !given_up.initialized() {
            replaced.set(std::mem::take(&mut slot.has_unreported_loss));
        }
        // The next command need not wait for the last of this one's output.
        drop(slot);
        let _ = command.outcome.set(outcome);
    };
    let mut report = Box::pin(future::zip(drive_shell, follow)).await.1?;
    report.exit.shell_replaced = replaced.get();
    Ok(report)
}

/// One call on an interactive command, from its action until the command next needs its caller.
async fn exchange(
    runner: &Rc<Runner>,
    session: &Session,
    slot: &mut ShellSlot,
    (action, text): (Action, &str),
    options: WatchOptions,
    unwanted: impl Future<Output = Fault>,
) -> Result<Report> {
    let watch = Watch::begin(runner, options).map_err(refused)?;
    let command = match (&slot.interactive, action) {
        (_, Action::Interact) => {
            let mut shell = Some(slot.take_shell(runner, &session.launch).map_err(refused)?);
            let started = Interactive::start(runner, &session.folder, &mut shell, text, watch);
            slot.shell = shell;
            slot.interactive.insert(started.map_err(refused)?).clone()
        }
        (Some(command), _) => command.clone(),
        (None, Action::Kill) => {
            let exit = watch.exit(runner, Progress::Ended(End::Code(0)), Spent::default())?;
            return Ok(Report::merged(exit, Capture::new(0)));
        }
        (None, _) => {
            let message =
                format!("{} needs an interactive command, and the session has none", action.label());
            return Err(refused(Fault::invalid(message)));
        }
    };
    command.act(action, text).map_err(refused)?;
    let outcome = future::or(async { Err(unwanted.await) }, command.follow(action, options)).await;
    let Ok(mut report) = outcome else {
        slot.abandon_interactive().await;
        return outcome;
    };
    if ![Status::Waiting, Status::Running].contains(&report.exit.status) {
        slot.abandon_interactive().await;
    }
    report.exit.shell_replaced = std::mem::take(&mut slot.has_unreported_loss);
    Ok(report)
}

impl Session {
    async fn await_turn(&self, caller: Caller<'_>, number: u64) -> Result<MutexGuard<'_, ShellSlot>> {
        let wait_in_line = async {
            caller.tell_of_waiting().await?;
            future::pending().await
        };
        let my_turn = future::or(async { Ok(self.slot.lock().await) }, wait_in_line);
        let left_the_line = future::or(caller.gave_up(), async { refused(self.until_closed(number).await) });
        future::or(async { Err(left_the_line.await) }, my_turn).await
    }

    async fn until_closed(&self, number: u64) -> Fault {
        self.closed.wait().await;
        not_found(number)
    }
}

impl ShellSlot {
    /// For a new command.
    fn take_shell(&mut self, runner: &Rc<Runner>, launch: &Exec) -> Result<Shell> {
        // Even if it has ended meanwhile, so that the answer does not depend on timing.
        if self.interactive.is_some() {
            return Err(Fault::invalid(
                "the session has an interactive command: send it input or wait until it has ended, or kill it",
            ));
        }
        match self.shell.take() {
            Some(shell) if !shell.has_ended() => Ok(shell),
            ended => {
                self.has_unreported_loss |= ended.is_some();
                Shell::spawn(runner, launch)
            }
        }
    }

    /// After a command. `None` if that has cost the shell.
    fn put_back(&mut self, shell: Option<Shell>) {
        self.has_unreported_loss |= shell.is_none();
        self.shell = shell;
    }

    /// Takes the shell back from an interactive command, which is killed unless it has ended.
    async fn abandon_interactive(&mut self) {
        if let Some(command) = self.interactive.take() {
            self.put_back(command.release().await);
        }
    }
}

fn script_of(exec: &Exec) -> Result<&str> {
    let refusals = [
        (exec.argv.is_some(), "an argv: give a script"),
        (!exec.env.is_empty(), "env: give it when the session is opened, or use `export`"),
        (exec.cwd.is_some(), "cwd: give it when the session is opened, or use `cd`"),
        (exec.user.is_some(), "user: give it when the session is opened"),
        (exec.streamed || exec.terminal.is_some(), "streaming or a terminal: start it outside the session"),
    ];
    if let Some((_, what)) = refusals.iter().find(|(is_given, _)| *is_given) {
        return Err(Fault::invalid(format!("a session's command cannot have {what}")));
    }
    match (exec.script.as_deref(), exec.action) {
        (None, Action::Run | Action::Interact) => Err(Fault::invalid("a session's command needs a script")),
        (script, _) => Ok(script.unwrap_or_default()),
    }
}

fn not_found(number: u64) -> Fault {
    Fault::new(Code::SessionNotFound, format!("session {number} was closed, or never existed"))
}
