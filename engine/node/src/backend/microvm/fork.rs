//! A `Fork` call: one snapshot of a running microVM, restored several times over.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use dsec_proto::limits::DEFAULT_CREATE_TIMEOUT_S;
use dsec_proto::message::{Born, Done, Exec, Fork, SandboxInfo, Seat, duration};
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use futures_util::future::try_join_all;
use tracing::{debug, warn};

use super::{Guest, Machine, MicroGuest, Source};
use crate::ledger::now_unix_s;
use crate::runtime::offload;
use crate::sandbox::create::{self, Turn, abandon};
use crate::sandbox::plan::within;
use crate::sandbox::supervise::{self, Origin};
use crate::sandbox::{Sandbox, keys, refusals, rest, steps};
use crate::shard::{Patience, Shard};
use crate::{microvm, network};

const MAX_FORKS: usize = 256;

pub async fn fork(shard: &Rc<Shard>, call: &Call, request: Fork) -> Result<Done> {
    let count = within("count", request.count as usize, 1..=MAX_FORKS)?;
    let timeout = duration("timeout", request.timeout_s.unwrap_or(DEFAULT_CREATE_TIMEOUT_S))?;
    let patience = Patience::new(shard, call, timeout, "no forks within the timeout");
    let attempt_of = |index| {
        request.attempt.as_ref().map(|attempt| format!("{attempt} (clone {index} of {})", request.sandbox))
    };
    let attempts: Vec<_> = (0..count).map(attempt_of).collect();

    let turn = async { Ok(Turn::take(&shard.sandboxes, attempts[0].as_ref()).await) };
    let turn = patience.wait(turn, "an earlier sending of the fork was still under way").await?;
    let earlier = |attempt: &Option<String>| {
        let id = shard.ledger.book().sandbox_of_attempt(attempt.as_deref()?)?;
        shard.sandboxes.get(id).filter(|clone| !clone.epitaph.initialized())
    };
    let mut clones: Vec<_> = attempts.iter().filter_map(earlier).collect();
    // All must be of one moment, so a part of an earlier sending's is of no use.
    if clones.len() < count {
        clones.drain(..).for_each(|clone| abandon(&clone));
        let original = shard.sandbox(&request.sandbox)?;
        clones = make(shard, call, &original, &attempts, &patience).await?;
    }
    drop(turn);
    create::hand_over(shard, call, clones.iter().map(|clone| clone.info()).collect(), false).await
}

async fn make(
    shard: &Rc<Shard>,
    call: &Call,
    original: &Rc<Sandbox>,
    attempts: &[Option<String>],
    patience: &Patience<'_>,
) -> Result<Vec<Rc<Sandbox>>> {
    let guest = MicroGuest::of(shard, original)
        .ok_or_else(|| Fault::new(Code::Unsupported, "only a microVM can be cloned with its processes"))?;
    let _busy = call.unless_failed(original.begin_call(shard)).await?;
    let cores = original.description.cpu_cores_limit;
    let seats = try_join_all(
        attempts.iter().map(|_| create::admit(shard, original.project(), cores, None, patience)),
    )
    .await?;
    let ids = attempts.iter().map(|_| create::new_id(shard, None)).collect::<Result<Vec<_>>>()?;

    let snapshot = microvm::fork_folder(&shard.settings, ids[0]);
    let mut clones = Vec::new();
    let start = async {
        let awake = patience.wait(rest::stay_awake(shard, original), "the sandbox was busy").await?;
        let running = guest.take_snapshot(&snapshot).await?;
        drop(awake);
        let mut seats_taken = Vec::new();
        for (id, (seat, held)) in ids.into_iter().zip(seats) {
            let clone = Rc::new(guest.clone_as(id, &seat).await?);
            supervise::start(
                shard,
                &clone,
                Origin::Machine { source: Source::Fork(snapshot.clone()), seat: held },
            );
            clones.push(clone);
            seats_taken.push(seat);
        }
        let births = clones.iter().zip(seats_taken).zip(attempts).map(|((clone, seat), attempt)| {
            let born = Born { seat: seat.into(), attempt: attempt.clone(), ..Born::default() };
            bring_to_life(shard, original, clone, born, &running, patience)
        });
        try_join_all(births).await
    };
    let outcome = start.await;
    if let Err(error) = offload(move || microvm::remove_folder(&snapshot)).await {
        warn!(%error, "cannot remove a fork's snapshot");
    }
    outcome.inspect_err(|_| clones.iter().for_each(|clone| abandon(clone)))?;
    debug!(sandbox = %original.id, count = clones.len(), "forked");
    Ok(clones)
}

/// The commands that were `running` in the original run on in the clone, as steps of its own.
async fn bring_to_life(
    shard: &Rc<Shard>,
    original: &Sandbox,
    clone: &Rc<Sandbox>,
    born: Born,
    running: &BTreeSet<u64>,
    patience: &Patience<'_>,
) -> Result<()> {
    let micro @ MicroGuest { guest, .. } = MicroGuest::of(shard, clone).expect("it was made with a machine");
    let restored = async {
        clone.ready_or_ended().await?;
        let held = guest.forget_steps(|step| running.contains(&step)).await?;
        // It must not go on under the original's address.
        micro.set_addresses(Vec::new()).await?;
        let policy = original.network.policy().copy(&shard.settings.network)?;
        network::start(shard, clone, policy).await?;
        guest.wake().await.map(|()| held)
    };
    let held = patience.wait(restored, "the node is busy starting sandboxes").await?;
    create::record_birth(shard, clone, born, patience).await?;
    // No caller will come to watch them, and a command that has none and no key is killed.
    let keep = |exec: Exec| match keys::is_users(&exec) {
        true => exec,
        false => {
            Exec { key: exec.step.map(|step| format!("forked step {step}")), key_is_transient: false, ..exec }
        }
    };
    steps::adopt(shard, clone.count_call(shard)?, Ok(held.into_iter().map(keep).collect())).await
}

impl MicroGuest<'_> {
    /// Gives the steps that were under way. It must be awaited to its end.
    async fn take_snapshot(self, to: &Path) -> Result<BTreeSet<u64>> {
        let guest @ Guest { shard, sandbox, .. } = self.guest;
        guest.suspend().await?;
        // Or each clone would report them as its own.
        refusals::collect_from_agent(shard, sandbox).await;
        guest.disconnect().await?;
        let (running, to) = (shard.flights.numbers(sandbox.id), to.to_owned());
        let taken = self.blocking(move |vm| vm.snapshot(&to)).await;
        guest.connect().await?;
        guest.wake().await?;
        taken?.map(|()| running).map_err(|error| guest.failure(error))
    }

    async fn clone_as(self, id: SandboxId, seat: &Seat) -> Result<Sandbox> {
        let Guest { shard, sandbox, .. } = self.guest;
        let description =
            SandboxInfo { id: id.to_string(), created_unix_s: now_unix_s(), ..sandbox.description.clone() };
        let machine = Machine::micro(&shard.settings, &description, self.vm.design.clone(), seat);
        let clone = Sandbox::new(description, sandbox.image.clone(), Some(machine))?;
        let _ = clone.layers.set(shard.layers.hold(&sandbox.image.layers).await?);
        Ok(clone)
    }
}
