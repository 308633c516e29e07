//! The monitor's answers to its engine.

use std::convert::Infallible;
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use dsec_linux::{Context, Error};
use dsec_proto::guest::{Body, Call, Link, MachineState};
use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{Boot, Done, Stream};
use dsec_proto::mux::Mux;
use dsec_proto::{Code, Fault, Result, on_tokio, socket};
use futures_lite::future;
use tokio::sync::Mutex;
use tokio::task::{LocalSet, spawn_local};

use super::keyboard::{self, Stroke};
use super::machine::{Machine, State};
use super::{ports, screen};

/// Each waits its turn at QEMU.
const MAX_THREADS: usize = 8;

/// Held to type or to point, so that calls do not mix their keys.
static HANDS: Mutex<()> = Mutex::const_new(());

/// Serves one engine after another, until there has been none for too long.
pub fn run(
    machine: Arc<Machine>,
    listener: UnixListener,
    orphan_timeout: Duration,
) -> dsec_linux::Result<Infallible> {
    const STEP: &str = "wait for an engine";
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(MAX_THREADS).build();
    // It is never shut down, which would wait for its threads.
    let runtime = Box::leak(Box::new(runtime.step(STEP)?));
    LocalSet::new().block_on(runtime, async {
        listener.set_nonblocking(true).step(STEP)?;
        let (listener, mut next) = (tokio::net::UnixListener::from_std(listener).step(STEP)?, None);
        loop {
            let (engine, _) = match next.take() {
                Some(accepted) => accepted,
                None => tokio::time::timeout(orphan_timeout, listener.accept())
                    .await
                    .map_err(|_| Error::new(STEP, "none came back"))?,
            }
            .step(STEP)?;
            let link = Link::new(Mux::callee(None));
            let calls = socket::drive(&link, &engine, |call, request| {
                spawn_local(take(machine.clone(), call, request));
            });
            future::or(async { _ = calls.await }, async { next = Some(listener.accept().await) }).await;
            link.close(Fault::new(Code::Unavailable, "the monitor has lost its engine"));
        }
    })
}

async fn take(machine: Arc<Machine>, call: Call, request: Body) {
    if let Body::ReadDisk(request) = request {
        return drop(tokio::task::spawn_blocking(move || {
            let outcome = machine
                .export(request.kept_layers as usize, BufWriter::with_capacity(CHUNK_BYTES, Chunks(&call)));
            call.finish(outcome.map(|()| Done {}));
        }));
    }
    let outcome = call.unless_failed(answer(&machine, &call, request)).await;
    call.finish(outcome);
}

async fn answer(machine: &Arc<Machine>, call: &Call, request: Body) -> Result<Body> {
    let press_keys = async |strokes: Vec<Stroke>| {
        let _hands = HANDS.lock().await;
        keyboard::press_keys(machine, strokes).await
    };
    match request {
        Body::WatchMachine(_) => {
            let state = on_thread(machine, |machine| Ok(machine.settled_state())).await?;
            if !matches!(state, State::Halted { .. }) {
                call.send(MachineState { is_saved: matches!(state, State::Saved { .. }) }).await?;
            }
            halted(machine).await?;
        }
        Body::Boot(boot) => future::or(halted(machine), until_booted(machine, &boot)).await?,
        Body::Pause(_) => on_thread(machine, |machine| machine.save()).await?,
        Body::Resume(_) => on_thread(machine, Machine::restore).await?,
        Body::Connect(request) => {
            let relay =
                on_tokio::relay_service(call, request.port, ports::connect(machine, request.port), || Ok(()));
            future::or(halted(machine), relay).await?;
        }
        Body::Screenshot(_) => call.send_bytes(Stream::Data, &screen::screenshot(machine).await?).await?,
        Body::TypeText(request) => press_keys(keyboard::strokes_of_text(&request.text)?).await?,
        Body::PressKeys(request) => press_keys(keyboard::strokes_of_keys(&request.keys)?).await?,
        Body::MovePointer(request) => {
            let _hands = HANDS.lock().await;
            screen::move_pointer(machine, *request).await?;
        }
        // What is there already comes first, so a guest's last output can be read.
        Body::ReadConsole(request) => {
            return Ok(future::or(machine.serial.read(&request), halted(machine)).await?.into());
        }
        Body::WriteConsole(request) => {
            future::or(halted(machine), machine.serial.write(&request.data)).await?
        }
        _ => return Err(Fault::new(Code::Unsupported, "this VM's monitor is too old for the request")),
    }
    Ok(Done {}.into())
}

async fn until_booted(machine: &Arc<Machine>, boot: &Boot) -> Result<()> {
    if let Some(text) = &boot.ready_text {
        machine.serial.find(0, text.as_bytes()).await;
    }
    if let Some(port) = boot.ready_port {
        ports::until_open(machine, port).await;
    }
    Ok(())
}

/// It resolves only as the fault of a guest that has halted.
async fn halted<T>(machine: &Machine) -> Result<T> {
    let mut states = machine.state.subscribe();
    loop {
        if let State::Halted { fault, .. } = &*states.borrow_and_update() {
            return Err(fault.clone());
        }
        states.changed().await.map_err(Fault::internal)?;
    }
}

/// It runs to its end even if the future is dropped.
async fn on_thread<T: Send + 'static>(
    machine: &Arc<Machine>,
    work: impl FnOnce(&Arc<Machine>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let machine = machine.clone();
    tokio::task::spawn_blocking(move || work(&machine)).await.map_err(Fault::internal)?
}

/// A call, for a thread that may block.
struct Chunks<'a>(&'a Call);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        future::block_on(self.0.send_bytes(Stream::Data, bytes))
            .map(|()| bytes.len())
            .map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
