//! A full VM's screen, keyboard, pointer and console.

use std::time::Duration;

use dsec_proto::limits::MAX_SCREENSHOT_BYTES;
use dsec_proto::message::{
    self, Chunk, Done, MovePointer, PressKeys, ReadConsole, Screenshot, TypeText, WriteConsole,
};
use dsec_proto::{Body, Link};

use crate::sandbox::append;
use crate::{Result, Sandbox};

/// A part of what a serial console has shown.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsoleOutput {
    pub data: Vec<u8>,
    /// The offset at which to read on.
    pub end: u64,
}

/// For a full VM. Any other sandbox finds these [`Unsupported`](crate::ErrorKind::Unsupported).
impl Sandbox {
    /// Its screen, as a PNG.
    pub async fn screenshot(&self) -> Result<Vec<u8>> {
        let take = |link: Link, _| async move {
            let (call, mut png) = (link.call(Screenshot { sandbox: self.id().into() }).await?, Vec::new());
            while let Some(Chunk { data, .. }) = call.next_item().await? {
                append(&mut png, &data, MAX_SCREENSHOT_BYTES)?;
            }
            Ok(png)
        };
        self.client().retry(take).await
    }

    /// As on a US keyboard.
    pub async fn type_text(&self, text: &str) -> Result<()> {
        self.send_once(TypeText { sandbox: self.id().into(), text: text.into() }).await
    }

    /// One after another. Each is a key, or several that are held together, as in `ctrl+alt+f2`.
    pub async fn press(&self, keys: &[&str]) -> Result<()> {
        let keys = keys.iter().map(|&key| key.into()).collect();
        self.send_once(PressKeys { sandbox: self.id().into(), keys }).await
    }

    /// To a pixel of the screen. There, the buttons in `holding` go down, and all others up.
    pub async fn move_pointer(&self, x: u32, y: u32, holding: &[&str]) -> Result<()> {
        let buttons = holding.iter().map(|&button| button.into()).collect();
        self.send_once(MovePointer { sandbox: self.id().into(), x, y, buttons }).await
    }

    /// `button` is `left`, `middle`, `right`, `wheel_up` or `wheel_down`.
    pub async fn click(&self, x: u32, y: u32, button: &str) -> Result<()> {
        self.move_pointer(x, y, &[button]).await?;
        self.move_pointer(x, y, &[]).await
    }

    /// What its serial console has shown from `offset`. With `until`, that ends with the first such bytes, or
    /// else comes after the time that is given with them.
    pub async fn read_console(&self, offset: u64, until: Option<(&[u8], Duration)>) -> Result<ConsoleOutput> {
        let (until, timeout_s) =
            until.map(|(bytes, timeout)| (bytes.to_vec(), timeout.as_secs_f64())).unzip();
        let request = ReadConsole { sandbox: self.id().into(), offset, until, timeout_s };
        let message::ConsoleOutput { data, end } = self.client().ask(request).await?;
        Ok(ConsoleOutput { data, end })
    }

    pub async fn write_console(&self, data: &[u8]) -> Result<()> {
        self.send_once(WriteConsole { sandbox: self.id().into(), data: data.into() }).await
    }

    /// Input is not repeated after a lost connection, since the guest may have had it.
    async fn send_once(&self, input: impl Into<Body>) -> Result<()> {
        self.client().call(input).await?.expect::<Done>().await?;
        Ok(())
    }
}
