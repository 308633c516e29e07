//! Whether an interactive command waits for input. Neither silence nor the look of its output counts, so a slow node
//! gives the same answer later.
//!
//! It waits if one of its threads sleeps in a system call that input would end, and no other has work to do, such as
//! passing a prompt on through a pipe. Threads are seen one after another, so each must be seen twice, having not run.

use std::rc::Rc;
use std::time::Duration;

use dsec_linux::thread::{State, Status};
use dsec_linux::waiting::{self, Wait};
use dsec_proto::Result;
use rustix::process::Pid;

use super::foreground::Foreground;
use super::keyboard::Keyboard;
use crate::clock;
use crate::process::{End, Kind, Process, Running};
use crate::runner::Runner;

/// Threads that compute for this long beside one that waits for input, and for nothing else, are background work.
const BACKGROUND_CPU: Duration = Duration::from_millis(500);

/// Remembers its last look.
#[derive(Debug, Default)]
pub struct Lookout {
    /// Those of the last look that found no reader. Asking about the same again would be of no use.
    ruled_out: Option<Threads>,
    /// While some are busy: those that have slept ever since the command had used this much.
    bystanders: Option<(Vec<Sleeper>, Duration)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Threads {
    sleepers: Vec<Sleeper>,
    any_busy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Sleeper {
    thread: Pid,
    switches: u64,
}

impl Lookout {
    pub async fn is_waiting(
        &mut self,
        runner: &Rc<Runner>,
        command: &Foreground,
        keyboard: &Keyboard,
    ) -> Result<bool> {
        // The terminal comes first: once it is empty, a reader of what was typed has been woken.
        let look =
            || (!clock::is_stopped() && !keyboard.has_unread()).then(|| Threads::of(runner, command))?;
        let Some(threads) = look() else { return Ok(false) };

        if !threads.any_busy && self.ruled_out.as_ref() != Some(&threads) {
            let wait = ask_kernel(runner, &threads.sleepers, keyboard).await?;
            if look().as_ref() == Some(&threads) {
                self.ruled_out = (wait == Some(Wait::Elsewhere)).then_some(threads);
                return Ok(wait > Some(Wait::Elsewhere));
            }
        }

        let cpu = command.cpu_used();
        let (bystanders, since) = self.bystanders.get_or_insert_with(|| (threads.sleepers.clone(), cpu));
        if cpu < *since + BACKGROUND_CPU {
            return Ok(false);
        }
        let mut bystanders = std::mem::take(bystanders);
        self.bystanders = None;
        bystanders.retain(|sleeper| threads.sleepers.contains(sleeper));
        // One that also watches other files may be a relay, as apt is for dpkg, and not in need of input.
        let is_read = ask_kernel(runner, &bystanders, keyboard).await? == Some(Wait::Only);
        Ok(is_read
            && look().is_some_and(|now| bystanders.iter().all(|sleeper| now.sleepers.contains(sleeper))))
    }
}

impl Threads {
    fn of(runner: &Runner, command: &Foreground) -> Option<Self> {
        let mut threads = Self { sleepers: Vec::new(), any_busy: false };
        for thread in runner.session_cgroups.threads(&command.group)? {
            match Status::of(thread) {
                Some(status) if status.is_sleeping() => {
                    threads.sleepers.push(Sleeper { thread, switches: status.switches() });
                }
                // One that has just ended has woken its parent.
                status => threads.any_busy |= status.is_none_or(|status| status.state() != State::Asleep),
            }
        }
        Some(threads)
    }
}

/// The most that any of them waits for the terminal. A helper asks, since another process's memory can hold up its
/// reader. `None` if that was killed.
async fn ask_kernel(runner: &Rc<Runner>, sleepers: &[Sleeper], keyboard: &Keyboard) -> Result<Option<Wait>> {
    const ANSWERS: [Wait; 3] = [Wait::Elsewhere, Wait::AmongOthers, Wait::Only];
    let ask = |_: &_| {
        let waits =
            sleepers.iter().map(|sleeper| waiting::for_input(sleeper.thread, keyboard.path().as_ref()));
        Ok(waits.max().unwrap_or(Wait::Elsewhere) as u8)
    };
    let (helper, _streams) = Process::spawn(runner, Kind::Helper, false, ask)?;
    let End::Code(code) = helper.ended().await else { return Ok(None) };
    helper.check_faults()?;
    Ok(ANSWERS.into_iter().find(|wait| *wait as i32 == code))
}
