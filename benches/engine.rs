//! What the engine itself costs: the same calls on the stand-in backend, which starts nothing, and on the real node at
//! `DSEC_ENDPOINT`. Both include the Rust client, the socket, the state machine, admission and the journal.

use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use anyhow::Result;
use dsec_journal::{Budget, Index, Size};
use dsec_proto::SandboxId;
use dsec_proto::journal::Created;
use dsec_proto::message::SandboxInfo;
use dsec_sched::sandbox::{
    Closing, Effect, Event, Launched, Lifetimes, Now, Operation, Order, Report, Request, RequestId,
    Sandboxes, Source,
};
use dsec_sdk::{Client, Command, ContainerArgs};

const SANDBOXES: usize = 300;
const COMMANDS: usize = 10;
/// For the state machine alone: as many as a node of the report holds, and how many come and go.
const LIVE: u32 = 3200;
const LIVES: u32 = 200_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let root = tempfile::tempdir_in("/var/tmp")?;
    let socket = root.path().join("sock");
    dsec_engine::stand_in::serve(root.path(), UnixListener::bind(&socket)?, 1, 1)?;
    let stand_in = Client::connect(&format!("unix://{}", socket.display()), None).await?;
    let clients = [stand_in, Client::from_env().await?];

    let mut times: [[Vec<Duration>; 2]; 3] = Default::default();
    for _ in 0..SANDBOXES {
        for (arm, client) in clients.iter().enumerate() {
            let sandbox =
                timed(&mut times[0][arm], client.run_container(ContainerArgs::new("debian"))).await?;
            for _ in 0..COMMANDS {
                timed(&mut times[1][arm], sandbox.run(Command::new(["true"]))).await?;
            }
            timed(&mut times[2][arm], sandbox.stop()).await?;
        }
    }
    println!("p50 (measured)   stand-in   container   the engine's share");
    for (call, arms) in ["create", "true", "stop"].into_iter().zip(times) {
        let [own, real] = arms.map(median_us);
        println!("{call:14} {own:7.0} us {real:8.0} us {:8.0}%", 100.0 * own / real);
    }
    println!(
        "The state machine alone takes {:.1} us to create and stop one of {LIVE} sandboxes",
        machine_us()
    );
    Ok(())
}

/// Every effect succeeds at once, and the journal's records are encoded but go nowhere.
fn machine_us() -> f64 {
    let size = Size { record_bytes: 1 << 20, spilled_bytes: 0 };
    let mut machine = Sandboxes::new(Index::new(Budget { size, retention: Duration::MAX }));
    let id = |number: u32| SandboxId::new([0; 10], number, 0);
    let lifetimes = Lifetimes { idle: Duration::from_secs(3600), paused: Duration::from_secs(3600) };
    let start = Instant::now();
    for number in 0..LIVES {
        let (members, request) = (vec![(id(number), None)], RequestId(number.into()));
        let order = Order {
            project: String::new(),
            source: Source::Image(lifetimes),
            members,
            services: Vec::new(),
            key: None,
        };
        drive(&mut machine, Event::Request(request, Request::Create(order.into())));
        if let Some(oldest) = number.checked_sub(LIVE) {
            drive(&mut machine, Event::Request(RequestId(!request.0), Request::Stop(id(oldest))));
        }
    }
    start.elapsed().as_secs_f64() * 1e6 / f64::from(LIVES)
}

fn drive(machine: &mut Sandboxes, event: Event) {
    machine.step(Now::default(), event);
    while let Some(effect) = machine.next_effect() {
        let event = match effect {
            Effect::Reply(request, _) => Event::Close(request, Closing::Done),
            Effect::Write { .. } => Event::Written(Ok(machine.journal().unwritten().len())),
            Effect::Prepare(request) => Event::Prepared(request, Ok(())),
            Effect::Admit(request, _) => Event::Admitted(request, Ok(())),
            Effect::Launch(_, id) => {
                let info = SandboxInfo { id: id.to_string(), ..SandboxInfo::default() }.into();
                let launched = Launched {
                    record: Created { info, ..Created::default() },
                    inherited: Vec::new(),
                    history: Vec::new(),
                };
                Event::Report(id, Report::Launched(Ok(launched.into())))
            }
            Effect::Operate(id, Operation::Collect) => Event::Report(id, Report::Collected),
            Effect::Operate(id, Operation::Unlink) => Event::Report(id, Report::Unlinked),
            Effect::Operate(id, Operation::Remove) => Event::Report(id, Report::Removed),
            _ => continue,
        };
        machine.step(Now::default(), event);
    }
}

async fn timed<T>(times: &mut Vec<Duration>, call: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let outcome = call.await;
    times.push(start.elapsed());
    outcome
}

fn median_us(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}
