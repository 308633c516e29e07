//! The screen, and the pointer on it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;

use dsec_proto::limits::MAX_SCREENSHOT_BYTES;
use dsec_proto::message::MovePointer;
use dsec_proto::{Fault, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;

use super::machine::{Machine, State};
use crate::qemu::qmp::Qmp;

const BUTTONS: [&str; 5] = ["left", "middle", "right", "wheel-up", "wheel-down"];
/// A tablet has this many places on each axis, whatever the screen's size.
const TABLET_PLACES: u64 = 0x8000;

/// Of a guest that has halted, its last.
pub async fn screenshot(machine: &Arc<Machine>) -> Result<Arc<[u8]>> {
    let taken = machine.with_qemu(|qmp| capture(qmp, "png")).await;
    taken.map(Arc::from).or_else(|fault| match &*machine.state.borrow() {
        State::Halted { last_screen: Some(screen), .. } => Ok(screen.clone()),
        _ => Err(fault),
    })
}

pub fn capture(qmp: &mut Qmp, format: &str) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::from(memfd_create(c"screen", MemfdFlags::CLOEXEC)?), Vec::new());
    qmp.lend(file.as_fd(), |qmp, path| qmp.run("screendump", json!({ "filename": path, "format": format })))?;
    file.take(MAX_SCREENSHOT_BYTES as u64).read_to_end(&mut bytes).map(|_| bytes)
}

pub async fn move_pointer(
    machine: &Arc<Machine>,
    MovePointer { x, y, buttons, .. }: MovePointer,
) -> Result<()> {
    let held: Vec<_> = buttons.iter().map(|name| name.replace('_', "-")).collect();
    if let Some(unknown) = buttons.iter().zip(&held).find(|(_, name)| !BUTTONS.contains(&name.as_str())) {
        let names = BUTTONS.join(", ").replace('-', "_");
        return Err(Fault::invalid(format!("a button is one of {names}, not '{:.32}'", unknown.0)));
    }
    let (width, height) = machine.with_qemu(size).await?;
    if x >= width || y >= height {
        return Err(Fault::invalid(format!(
            "({x}, {y}) is off the screen, which is {width} by {height} pixels"
        )));
    }
    let to_middle = |axis, pixel: u32, pixels: u32| {
        let value = (2 * u64::from(pixel) + 1) * TABLET_PLACES / (2 * u64::from(pixels));
        json!({ "type": "abs", "data": { "axis": axis, "value": value } })
    };
    let place = json!([to_middle("x", x, width), to_middle("y", y, height)]);
    let press = |name| json!({ "type": "btn", "data": { "button": name, "down": held.iter().any(|each| each == name) } });
    // Apart, so that a button goes down where the pointer has come to, and not where it was.
    let reports = [place, json!(BUTTONS.map(press))];
    let send = |qmp: &mut Qmp| {
        reports
            .into_iter()
            .try_for_each(|events| qmp.run("input-send-event", json!({ "events": events })).map(drop))
    };
    machine.with_qemu(send).await
}

/// QMP tells it only as part of a picture.
fn size(qmp: &mut Qmp) -> io::Result<(u32, u32)> {
    let picture = capture(qmp, "ppm")?;
    let mut numbers =
        picture.split(u8::is_ascii_whitespace).skip(1).map(|word| str::from_utf8(word).ok()?.parse().ok());
    numbers
        .next()
        .flatten()
        .zip(numbers.next().flatten())
        .ok_or_else(|| io::Error::other("the screen has no size"))
}
