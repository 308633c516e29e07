//! Carries frames between QEMU and a tap, which may come, and be replaced, long after QEMU has started.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};
use std::thread;

const BUFFER_BYTES: usize = 68 << 10;

pub struct Wire {
    qemu: UnixDatagram,
    tap: Mutex<Option<Arc<File>>>,
}

impl Wire {
    pub fn new(qemu: UnixDatagram) -> Arc<Self> {
        let wire = Arc::new(Self { qemu, tap: Mutex::default() });
        let sender = wire.clone();
        thread::spawn(move || {
            let mut buffer = vec![0; BUFFER_BYTES];
            while let Ok(length) = sender.qemu.recv(&mut buffer) {
                if let Some(mut tap) = sender.tap.lock().expect("a panic ends the monitor").as_deref() {
                    let _ = tap.write(&buffer[..length]);
                }
            }
        });
        wire
    }

    pub fn attach(self: &Arc<Self>, tap: File) {
        let (wire, tap) = (self.clone(), Arc::new(tap));
        *self.tap.lock().expect("a panic ends the monitor") = Some(tap.clone());
        thread::spawn(move || {
            let mut buffer = vec![0; BUFFER_BYTES];
            while let Ok(length) = (&*tap).read(&mut buffer) {
                let _ = wire.qemu.send(&buffer[..length]);
            }
        });
    }
}
