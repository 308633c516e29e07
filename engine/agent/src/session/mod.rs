//! Persistent shells. A session is a number, a place in line, and a shell that is replaced when it ends.

mod dialect;
mod folder;
mod keys;
mod shell;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use dsec_linux::reap::Spent;
use dsec_proto::message::{self, Exec, OpenSession};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Mutex, SetOnce};

pub use self::folder::MOUNT_POINT;
use self::folder::{Folder, Folders};
use self::keys::Keys;
use self::shell::{Outcome, Shell};
use crate::caller::Caller;
use crate::command::{Report, Watch, WatchOptions, check_text, refused};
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
    folder: Folder,
    /// Its lock is the turn to run a command, and is granted in the order of asking.
    slot: Mutex<ShellSlot>,
    closed: SetOnce<()>,
}

#[derive(Debug)]
struct ShellSlot {
    shell: Option<Shell>,
    /// A shell has ended, and no result has said so yet.
    has_unreported_loss: bool,
}

/// One command of a session, as whoever awaits its result sees it.
#[derive(Debug, Default)]
struct SessionCommand {
    interrupted: SetOnce<()>,
    outcome: SetOnce<Result<Outcome>>,
    spent: Cell<Spent>,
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
    let folder = sessions.folders()?.create(number)?;
    let slot = Mutex::new(ShellSlot { shell: Some(shell), has_unreported_loss: false });
    let session = Session { launch, folder, slot, closed: SetOnce::new() };
    sessions.open.borrow_mut().insert(number, Rc::new(session));
    Ok(number)
}

/// Interrupts its command and ends its shell. Services live on. Closing it again does nothing.
pub async fn close(sessions: &Sessions, number: u64) {
    let Some(session) = sessions.open.borrow_mut().remove(&number) else { return };
    let _ = session.closed.set(());
    let shell = session.slot.lock().await.shell.take();
    if let Some(shell) = shell {
        shell.end().await;
    }
}

/// Must be driven to its end even if the call is cancelled, since the shell has to be got back then.
pub async fn run(sessions: &Sessions, caller: Caller<'_>, number: u64, exec: &Exec) -> Result<Report> {
    let script = script_of(exec).map_err(refused)?;
    let options = WatchOptions::of(exec).map_err(refused)?;
    let session = sessions.find(number).map_err(refused)?;
    let closed = || async {
        session.closed.wait().await;
        not_found(number)
    };
    let wait_in_line = async {
        caller.tell_of_waiting().await?;
        future::pending().await
    };
    let my_turn = future::or(async { Ok(session.slot.lock().await) }, wait_in_line);
    let left_the_line = future::or(caller.gave_up(), async { refused(closed().await) });
    let mut slot = future::or(async { Err(left_the_line.await) }, my_turn).await?;

    let mut shell = match slot.shell.take() {
        Some(shell) if !shell.has_ended() => shell,
        ended => {
            slot.has_unreported_loss |= ended.is_some();
            Shell::spawn(&sessions.runner, &session.launch).map_err(refused)?
        }
    };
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
        let result = future::or(async { Err(future::or(caller.gave_up(), closed()).await) }, result).await;
        if result.is_err() {
            let _ = (given_up.set(()), command.kill());
        }
        result
    };
    let drive_shell = async {
        let run = shell.run(&session.folder, ends.input.take(), &command.interrupted, &command.spent);
        let discard = async {
            given_up.wait().await;
            ends.discard_output();
            future::pending().await
        };
        let outcome = future::or(run, discard).await;
        session.folder.clear();
        let is_kept = matches!(outcome, Ok(Outcome::Finished(_)));
        replaced.set(slot.has_unreported_loss || !is_kept);
        let is_reported = outcome.is_ok() && !given_up.initialized();
        *slot = ShellSlot {
            shell: is_kept.then_some(shell),
            has_unreported_loss: replaced.get() && !is_reported,
        };
        // The next command need not wait for the last of this one's output.
        drop(slot);
        let _ = command.outcome.set(outcome);
    };
    let mut report = future::zip(drive_shell, follow).await.1?;
    report.exit.shell_replaced = replaced.get();
    Ok(report)
}

impl Running for SessionCommand {
    async fn ended(&self) -> End {
        match self.outcome.wait().await {
            Ok(Outcome::Finished(code)) => End::Code((*code).into()),
            Ok(Outcome::ShellEnded(end)) => *end,
            // No result is given then.
            Err(_) => End::Signal(libc::SIGKILL),
        }
    }

    fn kill(&self) -> Result<()> {
        let _ = self.interrupted.set(());
        Ok(())
    }

    fn check_faults(&self) -> Result<()> {
        self.outcome.get().and_then(|outcome| outcome.as_ref().err()).cloned().map_or(Ok(()), Err)
    }

    fn spent(&self) -> Spent {
        self.spent.get()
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
    exec.script.as_deref().ok_or_else(|| Fault::invalid("a session's command needs a script"))
}

fn not_found(number: u64) -> Fault {
    Fault::new(Code::SessionNotFound, format!("session {number} was closed, or never existed"))
}
