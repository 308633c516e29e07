//! Commands and output that are too long for a record, and go to files of their own.

use std::io;

use dsec_journal::{Log, Reader, Record, Spill};
use dsec_proto::message::{Chunk, Exec};
use dsec_proto::{Body, Code, Fault, Result, SandboxId};

use super::{Ledger, unwritable};
use crate::runtime::offload;

/// The longest that a record holds.
const INLINE_BYTES: usize = 1024;
/// The most that is in memory for one command, on its way to or from a file.
const BUFFER_BYTES: usize = 512 * 1024;
/// What a chunk takes beyond its data.
const CHUNK_OVERHEAD_BYTES: usize = 32;
const PREVIEW_CHARS: usize = 200;

/// As the length of a file: there should be one, and it could not be written.
pub const MISSING: u64 = 1;

/// Takes a command's output.
#[derive(Debug)]
pub struct Recorder {
    sandbox: SandboxId,
    step: u64,
    buffer: Vec<Chunk>,
    buffered_bytes: usize,
    log: Option<Log>,
}

impl Recorder {
    pub fn new(sandbox: SandboxId, step: u64) -> Self {
        Self { sandbox, step, buffer: Vec::new(), buffered_bytes: 0, log: None }
    }

    pub async fn push(&mut self, ledger: &Ledger, chunk: Chunk) -> Result<()> {
        self.buffered_bytes += chunk.data.len() + CHUNK_OVERHEAD_BYTES;
        self.buffer.push(chunk);
        if self.buffered_bytes < BUFFER_BYTES { Ok(()) } else { self.flush(ledger).await }
    }

    /// All the output, unless some is in the file already.
    pub fn in_memory(&self) -> Option<&[Chunk]> {
        self.log.is_none().then_some(&self.buffer)
    }

    /// Gives the output for the record, or else the length of its file. It may be tried again if that is all in memory.
    pub async fn finish(&mut self, ledger: &Ledger) -> Result<(Vec<Chunk>, u64)> {
        if self.log.is_some() || self.buffered_bytes > INLINE_BYTES {
            self.flush(ledger).await?;
        }
        Ok((std::mem::take(&mut self.buffer), self.log.as_ref().map_or(0, |log| log.length)))
    }

    pub fn buffered_bytes(&self) -> u64 {
        self.buffered_bytes as u64
    }

    /// For output that no record will name, and that no budget would therefore count.
    pub async fn discard(&mut self, ledger: &Ledger) {
        // A full buffer means that a write was cut off.
        if self.log.take().is_some() || self.buffered_bytes >= BUFFER_BYTES {
            discard(ledger, self.sandbox, Spill::output(self.step)).await;
        }
    }

    async fn flush(&mut self, ledger: &Ledger) -> Result<()> {
        let records = self.buffer.iter().cloned().map(Record::new).collect::<Result<_>>()?;
        self.log =
            Some(write(ledger, self.sandbox, Spill::output(self.step), self.log.take(), records).await?);
        (self.buffer, self.buffered_bytes) = (Vec::new(), 0);
        Ok(())
    }
}

/// Gives what a record holds of a command, and the whole of it if that is more.
pub fn shorten(exec: &Exec) -> Result<(Exec, Option<Record>)> {
    let variables = exec.env.iter().flat_map(|pair| [&pair.name, &pair.value]);
    let texts =
        exec.argv.iter().flatten().chain(&exec.script).chain(&exec.cwd).chain(&exec.user).chain(variables);
    if texts.map(|text| text.len() + 8).sum::<usize>() <= INLINE_BYTES {
        return Ok((exec.clone(), None));
    }
    let start = |text: &String| format!("{text:.PREVIEW_CHARS$}");
    let short = Exec {
        sandbox: exec.sandbox.clone(),
        argv: exec.argv.as_ref().map(|argv| argv.iter().take(2).map(start).collect()),
        script: exec.script.as_ref().map(start),
        env: Vec::new(),
        cwd: exec.cwd.as_ref().map(start),
        user: exec.user.as_ref().map(start),
        key: exec.key.clone(),
        stdin_digest: exec.stdin_digest.clone(),
        terminal: exec.terminal.clone(),
        ..*exec
    };
    Ok((short, Some(Record::new(exec.clone())?)))
}

pub async fn write(
    ledger: &Ledger,
    sandbox: SandboxId,
    spill: Spill,
    log: Option<Log>,
    records: Vec<Record>,
) -> Result<Log> {
    let folder = ledger.folder.clone();
    let write = move || {
        let appended = log.map_or_else(|| folder.create_spill(sandbox, spill), Ok).and_then(|mut log| {
            log.append(&records)?;
            Ok(log)
        });
        appended.inspect_err(|_| drop(folder.discard(sandbox, Some(spill))))
    };
    offload(write).await.map_err(|error| unwritable(&error))
}

/// If this fails, the file goes with its sandbox's.
pub async fn discard(ledger: &Ledger, sandbox: SandboxId, spill: Spill) {
    let folder = ledger.folder.clone();
    let _ = offload(move || folder.discard(sandbox, Some(spill))).await;
}

/// A file that is being read back.
#[derive(Debug)]
pub struct Replay(Option<Reader>);

impl Replay {
    /// Gives `None` if the file has been given up, or did not survive a loss of power.
    pub async fn open(
        ledger: &Ledger,
        sandbox: SandboxId,
        spill: Spill,
        length: u64,
    ) -> Result<Option<Self>> {
        let path = ledger.folder.spill(sandbox, spill);
        match offload(move || Reader::open(&path, length)).await {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
                Ok(None)
            }
            opened => opened.map(|reader| Some(Self(Some(reader)))).map_err(unreadable),
        }
    }

    /// The next messages, of which there are none at the end.
    pub async fn next(&mut self) -> Result<Vec<Body>> {
        let Some(mut reader) = self.0.take() else { return Ok(Vec::new()) };
        let (records, reader) = offload(move || (reader.read(BUFFER_BYTES as u64), reader)).await;
        self.0 = Some(reader);
        records.map_err(unreadable)?.iter().map(Record::body).collect()
    }
}

fn unreadable(error: io::Error) -> Fault {
    Fault::new(Code::Unavailable, format!("the node cannot read a saved command or its output: {error}"))
}
