//! The task that sees a sandbox through to its removal. It is never cancelled, so whatever it has, it removes.

use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Died, Seat};
use dsec_proto::{Call, Fault, socket};
use dsec_sched::{Ending, State};
use futures_lite::future;
use rustix::process::Pid;
use tracing::{debug, error, warn};

use super::container::{Container, Spec};
use super::machine::{Guest, Source};
use super::{Sandbox, adopt, rest};
use crate::layers::Claim;
use crate::ledger::now_unix_s;
use crate::network;
use crate::runtime::{self, Watched};
use crate::shard::{Shard, keep_seat, worker};

/// How long a stop waits for the journal. Stopping is how a user makes room on a full disk.
const JOURNAL_PATIENCE: Duration = Duration::from_secs(2);
const SOCKET_RETRY_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Origin {
    Launch { spec: Spec, seat: Call },
    Adoption { socket: UnixStream, pid: Pid, seat: Seat, claim: Claim },
    Machine { source: Source, seat: Call },
    AdoptedMachine { seat: Seat, claim: Claim },
}

pub fn start(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, origin: Origin) {
    shard.sandboxes.add(sandbox);
    runtime::spawn(supervise(shard.clone(), sandbox.clone(), origin));
}

async fn supervise(shard: Rc<Shard>, sandbox: Rc<Sandbox>, origin: Origin) {
    let (container, seat) = match origin {
        Origin::Launch { spec, seat } => (run_launched(&shard, &sandbox, spec).await, Some(seat)),
        Origin::Adoption { socket, pid, seat, claim } => {
            let held = keep_seat(&shard, &seat).await.ok();
            let _ = sandbox.agent_pid.set(pid);
            let socket = Watched::new(socket);
            run_adopted(&shard, &sandbox, claim, serve(&shard, &sandbox, &socket)).await;
            (Container::adopted(pid, seat.number), held)
        }
        Origin::Machine { source, seat } => {
            Box::pin(run_machine(&shard, &sandbox, source)).await;
            (Container::default(), Some(seat))
        }
        Origin::AdoptedMachine { seat, claim } => {
            let held = keep_seat(&shard, &seat).await.ok();
            Box::pin(run_adopted(&shard, &sandbox, claim, serve_guest(&shard, &sandbox))).await;
            (Container::default(), held)
        }
    };

    if let State::Ended(ending) = sandbox.life.borrow().state() {
        shard.counters.ended(ending);
    }
    network::remove(&shard, &sandbox).await;
    // The agent goes only after the journal has what it holds.
    Box::pin(bury(&shard, &sandbox)).await;
    let removed = match &sandbox.machine {
        Some(machine) => Box::pin(machine.remove(&shard)).await,
        None => container.remove(&shard.settings, sandbox.id.to_string()).await,
    };
    if let Err(fault) = removed {
        error!(sandbox = %sandbox.id, %fault, "cannot remove a sandbox");
    }
    drop(seat);
    shard.sandboxes.live.borrow_mut().remove(&sandbox.id);
    let _ = sandbox.removed.set(());
}

/// Launches a container, and serves it until the sandbox ends.
async fn run_launched(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, spec: Spec) -> Container {
    let mut container = Container::default();
    debug!(sandbox = %sandbox.id, image = sandbox.description.image, "launching");
    match container.launch(shard, &spec, sandbox.epitaph.wait()).await {
        Ok((socket, launch)) => {
            // Boxed, since thousands of these tasks would otherwise keep room for a start that is long over.
            let launch = Box::pin(async {
                let launched = async {
                    let _ = sandbox.agent_pid.set(launch.await?);
                    rest::launched(sandbox)?;
                    get_ready(shard, sandbox)
                };
                launched.await.map_err(|fault| sandbox.end_with(Ending::Abandoned, fault))
            });
            // The agent finds its first requests waiting. If the launch fails, that says more than the broken socket.
            let (_, failure) = future::zip(launch, serve(shard, sandbox, &socket)).await;
            lose(sandbox, failure);
        }
        Err(fault) => drop(sandbox.end_with(Ending::Abandoned, fault)),
    }
    container
}

/// Starts a microVM, and serves it until the sandbox ends.
async fn run_machine(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, source: Source) {
    let launch = async {
        let guest = Guest::of(shard, sandbox).expect("it was made with a machine");
        if let Err(fault) = guest.launch(source).await.and_then(|()| get_ready(shard, sandbox)) {
            sandbox.end_with(Ending::Abandoned, fault);
        }
        future::pending().await
    };
    future::or(serve_guest(shard, sandbox), launch).await;
}

/// Takes over from an earlier engine while `serving` goes on, and returns when the sandbox has ended.
async fn run_adopted(
    shard: &Rc<Shard>,
    sandbox: &Rc<Sandbox>,
    claim: Claim,
    serving: impl Future<Output = Option<Fault>>,
) {
    let take_over = Box::pin(async {
        if let Err(fault) = adopt::take_over(shard, sandbox, claim).await {
            return Some(fault);
        }
        // A worker is not lost for want of its socket, which a full disk may deny it for a while.
        while let Err(fault) = get_ready(shard, sandbox) {
            if sandbox.ready.set(()).is_ok() {
                warn!(sandbox = %sandbox.id, %fault, "a worker is without its socket for now");
            }
            shard.timer.sleep(SOCKET_RETRY_PERIOD).await;
        }
        future::pending().await
    });
    lose(sandbox, future::or(serving, take_over).await);
}

fn get_ready(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) -> dsec_proto::Result<()> {
    if sandbox.description.worker {
        let accept = worker::listen(shard, sandbox.id, sandbox.project())?;
        let sandbox = sandbox.clone();
        runtime::spawn(async move { future::or(accept, async { _ = sandbox.epitaph.wait().await }).await });
    }
    let _ = sandbox.ready.set(());
    Ok(())
}

/// Carries the agent's calls until the sandbox ends, or gives the reason that the agent could not be reached.
async fn serve(shard: &Shard, sandbox: &Sandbox, socket: &impl socket::Socket) -> Option<Fault> {
    let broken = async { Some(socket::drive(&sandbox.agent(), socket, |_, _| ()).await) };
    future::or(until_ended(shard, sandbox), broken).await
}

/// The same for a microVM, which has more to say of why it was lost.
async fn serve_guest(shard: &Shard, sandbox: &Sandbox) -> Option<Fault> {
    let guest = Guest::of(shard, sandbox).expect("it was made with a machine");
    let lost = async {
        guest.carry().await;
        None
    };
    future::or(until_ended(shard, sandbox), lost).await
}

async fn until_ended<T>(shard: &Shard, sandbox: &Sandbox) -> Option<T> {
    future::or(async { _ = sandbox.epitaph.wait().await }, rest::expire(shard, sandbox)).await;
    None
}

fn lose(sandbox: &Sandbox, failure: Option<Fault>) {
    if let Some(why) = failure
        && sandbox.end(Ending::Lost, format_args!("was lost: its agent failed ({why:.256})"))
    {
        warn!(sandbox = %sandbox.id, "lost");
    }
}

async fn bury(shard: &Shard, sandbox: &Sandbox) {
    if shard.ledger.book().page(sandbox.id).is_none() {
        return;
    }
    let died = Died {
        sandbox: sandbox.id.to_string(),
        unix_s: now_unix_s(),
        epitaph: sandbox.epitaph.wait().await.clone().into(),
        frees_key: sandbox.life.borrow().state() == State::Ended(Ending::Abandoned),
    };
    // Results come first: once the death is written, no later engine asks the agent for them.
    let deadline = shard.timer.now() + JOURNAL_PATIENCE;
    shard.timer.before(deadline, shard.flights.all_landed(sandbox.id)).await;
    shard.ledger.append(died).expect("an epitaph is short");
    shard.timer.before(deadline, shard.ledger.commit()).await;
}
