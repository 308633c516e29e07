//! QEMU's lives.
//!
//! ```text
//!           save                       the guest powers off or panics, or QEMU dies
//! Saved ◀────────── Running ──────────────────────────────────────────────────────────▶ Halted
//!   └── restore ──────▲
//! ```

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Child;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use dsec_linux::Context;
use dsec_proto::{Code, Fault, Result};
use rustix::fs::Advice;
use serde_json::json;
use tokio::sync::watch;

use super::command::{Attachment, Sockets, command};
use super::serial::Serial;
use super::{Hardware, screen};
use crate::console::Console;
use crate::qemu::drive::Drive;
use crate::qemu::line::{self, Carrier};
use crate::qemu::qmp::Qmp;
use crate::qemu::{PROGRAM, pass_on};
use crate::socket::pair;

pub struct Resources {
    pub hardware: Hardware,
    pub drive: Drive,
    pub attachment: Attachment,
    pub snapshot: File,
    pub console: Console,
    pub agent_listener: UnixListener,
}

pub struct Machine {
    hardware: Hardware,
    drive: Drive,
    attachment: Attachment,
    snapshot: File,
    pub serial: Arc<Serial>,
    carrier: Carrier,
    /// QEMU's ends of the console and of the agent's line. Each QEMU gets the same, so no byte is lost between them.
    ports: [UnixStream; 2],
    /// There is one exactly while it runs. Whoever holds the lock may change the state.
    qemu: Mutex<Option<Qemu>>,
    pub state: watch::Sender<State>,
}

#[derive(Clone, Debug)]
pub enum State {
    Running,
    /// With the version of the machine, which an upgrade of QEMU must not change.
    Saved {
        model: String,
    },
    Halted {
        fault: Fault,
        last_screen: Option<Arc<[u8]>>,
    },
}

/// Dropping it kills it.
struct Qemu {
    process: Child,
    qmp: Qmp,
}

impl Machine {
    pub fn start(resources: Resources) -> dsec_linux::Result<Arc<Self>> {
        let Resources { hardware, drive, attachment, snapshot, console, agent_listener } = resources;
        let ((serial, for_serial), (agent, for_agent)) = (pair()?, pair()?);
        let machine = Arc::new(Self {
            hardware,
            drive,
            attachment,
            snapshot,
            serial: Serial::start(serial, console),
            carrier: line::carry(agent_listener, agent).step("carry the agent's connections")?,
            ports: [for_serial, for_agent],
            qemu: Mutex::default(),
            state: watch::Sender::new(State::Running),
        });
        let mut qemu = machine.lock();
        *qemu = Some(machine.launch("q35", None)?);
        drop(qemu);
        Ok(machine)
    }

    /// Writes a snapshot, and ends QEMU. After a failure the guest runs on.
    pub fn save(&self) -> Result<()> {
        let mut slot = self.lock();
        let Some(Qemu { qmp, .. }) = &mut *slot else { return Ok(()) };
        let mut save = || {
            let model = qmp.run("qom-get", json!({ "path": "/machine", "property": "type" }))?;
            qmp.run("stop", json!({}))?;
            qmp.save(self.rewound_snapshot()?)?;
            self.snapshot.sync_data()?;
            io::Result::Ok(model.as_str().unwrap_or_default().trim_end_matches("-machine").to_owned())
        };
        match save() {
            Ok(model) => {
                *slot = None;
                let _ = rustix::fs::fadvise(&self.snapshot, 0, None, Advice::DontNeed);
                self.state.send_replace(State::Saved { model });
                Ok(())
            }
            Err(error) => {
                let _ = (self.snapshot.set_len(0), qmp.run("cont", json!({})));
                Err(unavailable("take a snapshot", error))
            }
        }
    }

    /// After a failure the snapshot is still there.
    pub fn restore(self: &Arc<Self>) -> Result<()> {
        let mut slot = self.lock();
        let State::Saved { model } = self.state.borrow().clone() else { return Ok(()) };
        let snapshot = self.rewound_snapshot().map_err(|error| unavailable("read the snapshot", error))?;
        let launched = self.launch(&model, Some(snapshot));
        *slot = Some(launched.map_err(|error| Fault::new(Code::Unavailable, error.to_string()))?);
        let _ = self.snapshot.set_len(0);
        self.state.send_replace(State::Running);
        Ok(())
    }

    /// Writes what the disk has over its lowest `kept` layers, as it is at one moment.
    pub fn export(&self, kept: usize, out: impl Write) -> Result<()> {
        let mut slot = self.lock();
        let mut tell = |order| slot.as_mut().map_or(Ok(()), |qemu| qemu.qmp.run(order, json!({})).map(drop));
        tell("stop").map_err(|error| unavailable("stop the guest", error))?;
        let exported = self.drive.view().export(kept, out);
        // A QEMU that has died is noticed elsewhere.
        let _ = tell("cont");
        exported.map_err(|error| unavailable("read the disk", error))
    }

    /// Waits until no change is under way.
    pub fn settled_state(&self) -> State {
        let _slot = self.lock();
        self.state.borrow().clone()
    }

    /// Gives `work` QEMU, on a thread. It waits while the machine is saved.
    pub async fn with_qemu<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Qmp) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut work = Some(work);
        loop {
            let mut states = self.state.subscribe();
            if let Ok(State::Halted { fault, .. }) =
                states.wait_for(|state| !matches!(state, State::Saved { .. })).await.as_deref()
            {
                return Err(fault.clone());
            }
            let machine = self.clone();
            let attempt = move || {
                let outcome = machine.lock().as_mut().and_then(|qemu| Some(work.take()?(&mut qemu.qmp)));
                (work, outcome)
            };
            match tokio::task::spawn_blocking(attempt).await.map_err(Fault::internal)? {
                (_, Some(outcome)) => return outcome.map_err(|error| unavailable("use QEMU", error)),
                (unused, None) => work = unused,
            }
        }
    }

    /// The caller holds the lock, so that no event of the new QEMU is acted on before it is in its place.
    fn launch(self: &Arc<Self>, model: &str, snapshot: Option<File>) -> dsec_linux::Result<Qemu> {
        let ((commands, for_commands), (events, for_events)) = (pair()?, pair()?);
        let inherited = [&for_commands, &for_events, &self.ports[0], &self.ports[1]].map(AsFd::as_fd);
        pass_on(&inherited)?;
        if let Attachment::Fuse(mount) = &self.attachment {
            pass_on(&[mount.as_fd()])?;
        }
        let [for_qmp, for_news, serial, agent] = inherited.map(|fd| fd.as_raw_fd());
        let sockets = Sockets { commands: for_qmp, events: for_news, serial, agent };
        let mut command = command(&self.hardware, model, (&self.attachment, self.drive.size_bytes), sockets);
        command.args(snapshot.iter().flat_map(|_| ["-incoming", "defer"]));
        let process = command.spawn().step(format_args!("run {PROGRAM}"))?;
        drop((for_commands, for_events));

        let (mut qemu, mut events) = (Qemu { process, qmp: Qmp::new(commands) }, Qmp::new(events));
        qemu.qmp.prepare().and_then(|()| events.run("qmp_capabilities", json!({}))).step("set up QEMU")?;
        snapshot.map_or(Ok(()), |snapshot| qemu.qmp.load(snapshot)).step("restore the guest")?;
        qemu.qmp.run("cont", json!({})).step("start the guest")?;
        let (machine, id) = (self.clone(), qemu.process.id());
        thread::spawn(move || machine.halt(id, machine.follow(events)));
        Ok(qemu)
    }

    /// Returns with what ended the guest, or with nothing if QEMU has gone.
    fn follow(&self, mut events: Qmp) -> Option<&'static str> {
        loop {
            let event = events.hear().ok()?;
            match event["event"].as_str() {
                Some("SHUTDOWN") => return Some("its guest has powered off"),
                Some("GUEST_PANICKED") => return Some("its guest's kernel has panicked"),
                Some("VSERPORT_CHANGE") if event["data"]["open"] == false => self.carrier.hang_up(),
                _ => {}
            }
        }
    }

    fn halt(&self, process: u32, reason: Option<&str>) {
        let mut slot = self.lock();
        let Some(mut qemu) = slot.take_if(|qemu| qemu.process.id() == process) else { return };
        let last_screen = screen::capture(&mut qemu.qmp, "png").ok().map(Arc::from);
        let ended = qemu.process.kill().and_then(|()| qemu.process.wait());
        let is_guests_doing = reason.is_some();
        let reason = match (reason, ended) {
            (Some(reason), _) => reason.to_owned(),
            (None, Ok(status)) => format!("QEMU has ended with {status}"),
            (None, Err(error)) => format!("QEMU has ended: {error}"),
        };
        let fault = Fault::new(Code::SandboxLost, format!("{reason}{}", self.serial.tail_for_fault()));
        let fault = if is_guests_doing { fault.by_workload() } else { fault };
        self.state.send_replace(State::Halted { fault, last_screen });
    }

    fn rewound_snapshot(&self) -> io::Result<File> {
        let mut file = self.snapshot.try_clone()?;
        file.rewind().map(|()| file)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Qemu>> {
        self.qemu.lock().expect("a panic ends the monitor")
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn unavailable(step: &str, error: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("cannot {step}: {error}"))
}
