//! Commands and output that are too long for a record, and go to files of their own.

use std::io;

use dsec_journal::{Folder, Log, Reader, Record, Spill};
use dsec_proto::journal::Body;
use dsec_proto::message::Chunk;
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::INLINE_BYTES;

use super::unwritable;
use crate::runtime::offload;

/// The most that is in memory for one command, on its way to or from a file.
const BUFFER_BYTES: usize = 512 * 1024;
/// What a chunk takes beyond its data.
const CHUNK_OVERHEAD_BYTES: usize = 32;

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

    pub async fn push(&mut self, folder: &Folder, chunk: Chunk) -> Result<()> {
        self.buffered_bytes += chunk.data.len() + CHUNK_OVERHEAD_BYTES;
        self.buffer.push(chunk);
        if self.buffered_bytes < BUFFER_BYTES { Ok(()) } else { self.flush(folder).await }
    }

    /// All the output, if it is too long for a record and none is in the file yet.
    pub fn awaiting_file(&self) -> Option<&[Chunk]> {
        (self.log.is_none() && self.buffered_bytes > INLINE_BYTES).then_some(&self.buffer)
    }

    /// Gives the output for the record, or else the length of its file. It may be tried again if that is all in memory.
    pub async fn finish(&mut self, folder: &Folder) -> Result<(Vec<Chunk>, u64)> {
        if self.log.is_some() || self.buffered_bytes > INLINE_BYTES {
            self.flush(folder).await?;
        }
        Ok((std::mem::take(&mut self.buffer), self.log.as_ref().map_or(0, |log| log.length)))
    }

    pub fn buffered_bytes(&self) -> u64 {
        self.buffered_bytes as u64
    }

    /// For output that no record will name, and that no budget would therefore count.
    pub async fn discard(&mut self, folder: &Folder) {
        // A full buffer means that a write was cut off.
        if self.log.take().is_some() || self.buffered_bytes >= BUFFER_BYTES {
            discard(folder, self.sandbox, Spill::output(self.step)).await;
        }
    }

    async fn flush(&mut self, folder: &Folder) -> Result<()> {
        let records = self.buffer.iter().cloned().map(Record::new).collect::<Result<_>>()?;
        self.log =
            Some(write(folder, self.sandbox, Spill::output(self.step), self.log.take(), records).await?);
        (self.buffer, self.buffered_bytes) = (Vec::new(), 0);
        Ok(())
    }
}

pub async fn write(
    folder: &Folder,
    sandbox: SandboxId,
    spill: Spill,
    log: Option<Log>,
    records: Vec<Record>,
) -> Result<Log> {
    let folder = folder.clone();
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
pub async fn discard(folder: &Folder, sandbox: SandboxId, spill: Spill) {
    let folder = folder.clone();
    let _ = offload(move || folder.discard(sandbox, Some(spill))).await;
}

/// A file that is being read back.
#[derive(Debug)]
pub struct Replay(Option<Reader>);

impl Replay {
    /// Gives `None` if the file has been given up, or did not survive a loss of power.
    pub async fn open(
        folder: &Folder,
        sandbox: SandboxId,
        spill: Spill,
        length: u64,
    ) -> Result<Option<Self>> {
        let path = folder.spill(sandbox, spill);
        match offload(move || Reader::open(&path, length)).await {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
                Ok(None)
            }
            opened => opened.map(|reader| Some(Self(Some(reader)))).map_err(unreadable),
        }
    }

    /// The next messages, of which there are none at the end.
    pub async fn next(&mut self) -> Result<Vec<Body>> {
        self.next_records().await?.iter().map(Record::body).collect()
    }

    pub async fn next_records(&mut self) -> Result<Vec<Record>> {
        let Some(mut reader) = self.0.take() else { return Ok(Vec::new()) };
        let (records, reader) = offload(move || (reader.read(BUFFER_BYTES as u64), reader)).await;
        self.0 = Some(reader);
        records.map_err(unreadable)
    }
}

fn unreadable(error: io::Error) -> Fault {
    Fault::new(Code::Unavailable, format!("the node cannot read a saved command or its output: {error}"))
}
