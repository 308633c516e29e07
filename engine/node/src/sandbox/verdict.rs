//! Whether a call's outcome is the sandbox's own doing. One that the platform may have caused is no result.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Exit, Status};
use dsec_proto::{Call, Code, Fault, Result};

use super::delays::Delays;
use super::starvation::Starvation;
use super::{Sandbox, refusals};
use crate::shard::{Shard, disk};
use crate::{layers, network};

/// How things stood when a call began.
#[derive(Debug)]
pub struct Circumstances {
    layers: layers::Mark,
    disk: disk::Mark,
    network: network::Mark,
    delays: Delays,
    /// For how long reads of lazy layers had no engine to fetch for them.
    outage: Duration,
    starvation: Starvation,
}

impl Circumstances {
    /// `adopted` says that the call began under an earlier engine, no sooner than that Unix time.
    pub fn note(shard: &Shard, sandbox: &Sandbox, adopted: Option<f64>) -> Self {
        let ended = shard.settings.engine_ended.filter(|_| adopted.is_some() && sandbox.layers().is_lazy());
        Self {
            layers: adopted
                .map_or_else(|| sandbox.layers().mark(), |began| sandbox.layers().mark_adopted(began)),
            disk: shard.disk.mark(),
            network: network::Mark::note(shard, sandbox, adopted),
            delays: Delays::so_far(sandbox, &shard.timer),
            outage: ended.and_then(|ended| ended.elapsed().ok()).unwrap_or_default(),
            starvation: Starvation::default(),
        }
    }

    /// Keeps an eye on a command that runs for long. It never resolves.
    pub async fn watch<T>(
        &self,
        shard: &Shard,
        sandbox: &Sandbox,
        command: &Call,
        timeout: Option<Duration>,
    ) -> T {
        if let Some(timeout) = timeout {
            shard.timer.sleep(timeout / 4).await;
            self.starvation.begin(shard, sandbox);
        }
        sandbox.watchdog(shard, command, timeout).await
    }

    pub fn judge<T>(&self, shard: &Shard, sandbox: &Sandbox, outcome: Result<T>) -> Result<T> {
        let had_no_effect = outcome.as_ref().is_err_and(|fault| fault.had_no_effect);
        let judged = match sandbox.layers().check_since(self.layers).and(outcome) {
            Err(fault) if fault.code == Code::File => self.check_disk(shard).and(Err(fault)),
            Err(fault) => Err(sandbox.epitaph.get().cloned().unwrap_or(fault)),
            outcome => outcome,
        };
        // An agent must not pass for a lost connection, which clients repeat.
        judged.map_err(|fault| Fault {
            had_no_effect,
            errno: if fault.is_loss() { 0 } else { fault.errno },
            ..fault
        })
    }

    pub async fn judge_command(
        &self,
        shard: &Rc<Shard>,
        sandbox: &Rc<Sandbox>,
        mut outcome: Result<Exit>,
        timeout: Option<Duration>,
    ) -> Result<Exit> {
        if let Ok(exit) = &mut outcome {
            refusals::take_from(shard, sandbox, exit);
            outcome = self.network.check(shard, sandbox).await.and(outcome);
        }
        let exit = self.judge(shard, sandbox, outcome)?;
        // What ran while the node's disk was full may have failed for that, whatever its code says.
        if exit.exit_code != 0 || shard.disk.check_since(self.disk).is_err() {
            self.check_disk(shard)?;
        }
        if let Some(timeout) = timeout.filter(|_| exit.status == Status::TimedOut) {
            Delays::so_far(sandbox, &shard.timer)
                .plus_fetching(self.outage)
                .check_timeout(self.delays, timeout)?;
            self.starvation.check(shard, sandbox)?;
        }
        Ok(exit)
    }

    fn check_disk(&self, shard: &Shard) -> Result<()> {
        shard.disk.check_now(&shard.settings.site).and(shard.disk.check_since(self.disk))
    }
}
