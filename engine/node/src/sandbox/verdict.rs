//! Whether a call's outcome is the sandbox's own doing. One that the platform may have caused is no result.

use std::time::Duration;

use dsec_proto::guest::Call;
use dsec_proto::message::{Exit, Refusal, RefusalKind, Status};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;

use super::starvation::Starvation;
use super::{Environment, Sandbox};
use crate::backend::AGENT_GRACE;
use crate::delays::Delays;
use crate::disk::{self, Disk};
use crate::state::now_unix_s;
use crate::{layers, network, refusals};

/// Writes may be failing with less than this free, or less than an eighth of a small limit.
const DISK_FULL_BELOW_BYTES: u64 = 1 << 20;

/// How things stood when a call began.
#[derive(Debug)]
pub struct Circumstances<'a> {
    sandbox: &'a Sandbox,
    disk: (&'a Disk, disk::Mark),
    layers: Option<(&'a layers::Held, layers::Mark)>,
    network: network::Mark,
    delays: Delays,
    /// For how long reads of lazy layers had no engine to fetch for them.
    outage: Duration,
    starvation: Starvation,
}

impl<'a> Circumstances<'a> {
    /// `adopted` says that the call began under an earlier engine, no sooner than that Unix time.
    pub fn note(env: &'a Environment, sandbox: &'a Sandbox, adopted: Option<f64>) -> Self {
        let (context, layers) = (&sandbox.context, sandbox.context.layers());
        let ended =
            env.engine_ended.filter(|_| adopted.is_some() && layers.is_some_and(layers::Held::is_lazy));
        Self {
            sandbox,
            disk: (&env.disk, env.disk.mark()),
            layers: layers
                .map(|held| (held, adopted.map_or_else(|| held.mark(), |began| held.mark_adopted(began)))),
            network: context.network.mark(adopted),
            delays: Delays::so_far(context.time_frozen(), layers),
            outage: ended.and_then(|ended| ended.elapsed().ok()).unwrap_or_default(),
            starvation: Starvation::default(),
        }
    }

    /// Ends the sandbox if `command` goes unanswered for long past its timeout. It never resolves.
    pub async fn watch<T>(&self, command: &Call, timeout: Option<Duration>) -> T {
        let (sandbox, timer) = (self.sandbox, self.sandbox.context.timer());
        if let Some(timeout) = timeout {
            timer.sleep(timeout / 4).await;
            self.starvation.begin(sandbox);
            let awake = || {
                timer
                    .now()
                    .saturating_sub(sandbox.life(|life| life.time_paused(timer.now())).unwrap_or_default())
            };
            let deadline = awake() + timeout + AGENT_GRACE;
            while let Some(left) = deadline.checked_sub(awake()) {
                timer.sleep(left.max(Duration::from_secs(1))).await;
            }
            // A caller that is slow to take the output is no fault of the agent's.
            if !command.was_answered() {
                sandbox.context.lose("its agent did not end a command at its timeout");
            }
        }
        future::pending().await
    }

    pub fn judge<T>(&self, outcome: Result<T>) -> Result<T> {
        let had_no_effect = outcome.as_ref().is_err_and(|fault| fault.had_no_effect);
        let judged = match self.layers.map_or(Ok(()), |(held, mark)| held.check_since(mark)).and(outcome) {
            Err(fault) if fault.code == Code::File => self.check_disk().and(Err(fault)),
            Err(fault) => Err(self.sandbox.context.end_reason().cloned().unwrap_or(fault)),
            outcome => outcome,
        };
        // An agent must not pass for a lost connection, which clients repeat.
        judged.map_err(|fault| Fault {
            had_no_effect,
            errno: if fault.is_loss() { 0 } else { fault.errno },
            ..fault
        })
    }

    pub async fn judge_command(&self, mut outcome: Result<Exit>, timeout: Option<Duration>) -> Result<Exit> {
        let (context, (disk, mark)) = (&self.sandbox.context, self.disk);
        if let Ok(exit) = &mut outcome {
            self.take_refusals(exit);
            outcome = context.network.check_since(self.network).await.and(outcome);
        }
        let exit = self.judge(outcome)?;
        // What ran while the node's disk was full may have failed for that, whatever its code says.
        if exit.exit_code != 0 || disk.check_since(mark).is_err() {
            self.check_disk()?;
        }
        if let Some(timeout) = timeout.filter(|_| exit.status == Status::TimedOut) {
            let delays = Delays::so_far(context.time_frozen(), context.layers());
            delays.plus_fetching(self.outage).check_timeout(self.delays, timeout)?;
            self.starvation.check(self.sandbox)?;
        }
        Ok(exit)
    }

    fn check_disk(&self) -> Result<()> {
        let (disk, mark) = self.disk;
        disk.check_now().and(disk.check_since(mark))
    }

    /// Takes those that an agent has sent with a command's end, and adds those that show in it.
    fn take_refusals(&self, exit: &mut Exit) {
        let Sandbox { context, instance, .. } = self.sandbox;
        // Nothing counts the writes that a quota refuses, so this looks for a cause when a command has failed.
        let is_disk_full = || {
            let limit_bytes = context.about.spec.disk_limit_mb << 20;
            let left_bytes =
                instance.disk_used_bytes().map(|used_bytes| limit_bytes.saturating_sub(used_bytes));
            left_bytes.is_some_and(|left_bytes| left_bytes < DISK_FULL_BELOW_BYTES.min(limit_bytes / 8))
        };
        let was_cut = exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0;
        let reached = [("output", was_cut), ("disk", exit.exit_code != 0 && is_disk_full())];
        let limits = reached.into_iter().filter(|(_, is_reached)| *is_reached).map(|(name, _)| Refusal {
            kind: RefusalKind::Limit,
            target: name.into(),
            count: 1,
            unix_s: now_unix_s(),
        });
        refusals::record(
            &context.state,
            context.about.id,
            limits.chain(exit.refusals.take().into_iter().flatten()).collect(),
        );
    }
}
