//! The host's end of the serial [`Line`] to the agent. Each connection takes the place of the one before it.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;

use dsec_proto::serial::{Event, Line};

const BUFFER_BYTES: usize = 64 << 10;

/// The latest connection, with the mark that opened it.
type Latest = Mutex<Option<(Event, Arc<UnixStream>)>>;

#[derive(Clone, Debug)]
pub struct Carrier(Arc<Latest>);

impl Carrier {
    /// For when the agent has gone, which the line itself does not show.
    pub fn hang_up(&self) {
        if let Some((_, engine)) = self.0.lock().expect("a panic ends the monitor").take() {
            let _ = engine.shutdown(Shutdown::Both);
        }
    }
}

pub fn carry(listener: UnixListener, port: UnixStream) -> io::Result<Carrier> {
    let (latest, port) = (Arc::<Latest>::default(), Arc::new(port));
    let (known, from_guest, carrier) = (latest.clone(), port.clone(), Carrier(latest.clone()));
    listener.set_nonblocking(false)?;
    thread::spawn(move || pass_answers(&from_guest, &known));
    thread::spawn(move || {
        let mut last: Option<(Arc<UnixStream>, thread::JoinHandle<_>)> = None;
        for engine in listener.incoming().flatten().map(Arc::new) {
            if let Some((earlier, requests)) = last.take() {
                let _ = (earlier.shutdown(Shutdown::Both), requests.join());
            }
            // A restored guest may still send the marks of an earlier monitor's.
            let mark = Event::open(RandomState::new().hash_one(()));
            *latest.lock().expect("a panic ends the monitor") = Some((mark.clone(), engine.clone()));
            let port = port.clone();
            last = Some((engine.clone(), thread::spawn(move || pass_requests(&engine, &port, mark))));
        }
    });
    Ok(carrier)
}

fn pass_requests(mut engine: &UnixStream, mut port: &UnixStream, mut event: Event) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let mut bytes = Vec::new();
        event.encode(&mut bytes);
        port.write_all(&bytes)?;
        if event == Event::Close {
            return Ok(());
        }
        event = match engine.read(&mut buffer) {
            Ok(0) | Err(_) => Event::Close,
            Ok(length) => Event::Data(buffer[..length].into()),
        };
    }
}

fn pass_answers(mut port: &UnixStream, latest: &Latest) {
    let (mut line, mut buffer, mut engine) =
        (Line::default(), vec![0; BUFFER_BYTES], None::<Arc<UnixStream>>);
    while let Ok(length @ 1..) = port.read(&mut buffer) {
        for event in line.decode(&buffer[..length]) {
            match (&event, engine.as_deref()) {
                (Event::Open(_), _) => {
                    let latest = latest.lock().expect("a panic ends the monitor");
                    engine =
                        latest.as_ref().filter(|(mark, _)| *mark == event).map(|(_, engine)| engine.clone());
                }
                (Event::Data(data), Some(mut engine)) => _ = engine.write_all(data),
                (Event::Close, Some(engine)) => _ = engine.shutdown(Shutdown::Both),
                (_, None) => {}
            }
        }
    }
}
