//! A request, from its header to its status. It has one operation under way at a time, so however scattered
//! the disk is, a request takes no more memory, and a short read or write is just a smaller step.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use dsec_image::disk;
use virtio_bindings::virtio_blk::*;

use super::backing::Backing;
use super::{MAX_DISCARD_SECTORS, MAX_SEGMENT_BYTES, MAX_SEGMENTS, SECTOR_BYTES};
use crate::virtio::buffers::{Buffers, TOO_SHORT};
use crate::virtio::queue::Chain;
use crate::virtio::{Fault, Queue, field};

const MAX_BYTES: usize = (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as usize;

#[derive(Debug)]
pub(super) enum Operation {
    Read { file: RawFd, at: u64, vectors: Vec<libc::iovec> },
    Write { file: RawFd, at: u64, vectors: Vec<libc::iovec> },
    Punch { file: RawFd, at: u64, bytes: u64 },
    Sync { file: RawFd },
}

// SAFETY: the vectors point into guest memory, which any thread may use.
unsafe impl Send for Operation {}

/// What is left to do. A number is an offset on the device.
#[derive(Clone, Copy, Debug)]
enum Work {
    Read(u64),
    Write(u64),
    Zero { at: u64, bytes: u64 },
    Flush,
    Answer(u32),
}

#[derive(Debug)]
pub(super) struct Request {
    /// The buffers shrink as the work goes on. The status byte has been taken off them.
    chain: Chain,
    status: Buffers,
    writable_bytes: usize,
    work: Work,
}

impl Request {
    pub fn parse(mut chain: Chain, backing: &Backing) -> Result<Self, Fault> {
        let writable_bytes = chain.writable.len();
        let data = chain.writable.split_off_front(writable_bytes.checked_sub(1).ok_or(TOO_SHORT)?)?;
        let status = std::mem::replace(&mut chain.writable, data);
        Ok(Self { work: work(&mut chain, backing)?, chain, status, writable_bytes })
    }

    /// The next operation, or `None` when only the answer is left.
    pub fn next(&mut self, backing: &Backing) -> Result<Option<Operation>, Fault> {
        let Chain { readable, writable, .. } = &mut self.chain;
        while let Work::Read(offset) = &mut self.work
            && !writable.is_empty()
        {
            let disk::Piece { place, bytes } = backing.piece(*offset, writable.len());
            if let Some((file, at)) = place {
                return Ok(Some(Operation::Read {
                    file: file.as_raw_fd(),
                    at,
                    vectors: writable.iovecs(bytes),
                }));
            }
            writable.write_zeros(bytes)?;
            *offset += bytes as u64;
        }
        Ok(backing.top().map(AsRawFd::as_raw_fd).and_then(|file| match self.work {
            Work::Write(at) if !readable.is_empty() => {
                Some(Operation::Write { file, at, vectors: readable.iovecs(usize::MAX) })
            }
            Work::Zero { at, bytes } if bytes > 0 => Some(Operation::Punch { file, at, bytes }),
            Work::Flush => Some(Operation::Sync { file }),
            _ => None,
        }))
    }

    /// Takes the result of the operation that [`Self::next`] gave.
    pub fn record(&mut self, result: io::Result<usize>, backing: &mut Backing) -> Result<(), Fault> {
        let done = match (result, self.work) {
            (Ok(0), Work::Read(_) | Work::Write(_)) => Err(io::ErrorKind::UnexpectedEof.into()),
            (Err(error), _) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            // The index makes them zeros. The hole only saves space.
            (Err(error), Work::Zero { .. }) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(0),
            (result, _) => result,
        };
        let done = done.map_err(disk::Error::from)?;
        self.work = match (self.work, backing) {
            (Work::Read(at), backing) => {
                if let Backing::Disk(disk) = backing {
                    // After the read, so that this mostly finds the data in the host's cache.
                    disk.verify(at..at + done as u64)?;
                }
                self.chain.writable.skip(done)?;
                Work::Read(at + done as u64)
            }
            (Work::Write(at), Backing::Disk(disk)) => {
                disk.record_write(at..at + done as u64)?;
                self.chain.readable.skip(done)?;
                Work::Write(at + done as u64)
            }
            (Work::Zero { at, bytes }, Backing::Disk(disk)) => {
                disk.record_zeros(at..at + bytes)?;
                Work::Answer(VIRTIO_BLK_S_OK)
            }
            _ => Work::Answer(VIRTIO_BLK_S_OK),
        };
        Ok(())
    }

    pub fn answer(mut self, queue: &mut Queue) -> Result<(), Fault> {
        let status = if let Work::Answer(status) = self.work { status } else { VIRTIO_BLK_S_OK };
        self.status.write(&status.to_le_bytes()[..1])?;
        queue.complete(self.chain.head, self.writable_bytes - self.chain.writable.len())
    }
}

fn work(chain: &mut Chain, backing: &Backing) -> Result<Work, Fault> {
    const REFUSED: Work = Work::Answer(VIRTIO_BLK_S_IOERR);
    const UNSUPPORTED: Work = Work::Answer(VIRTIO_BLK_S_UNSUPP);
    let locate = |sector: u64, bytes: u64| {
        let at = sector.checked_mul(SECTOR_BYTES)?;
        (bytes.is_multiple_of(SECTOR_BYTES) && at.checked_add(bytes)? <= backing.size_bytes()).then_some(at)
    };
    let header: [u8; 16] = chain.readable.read_array()?;
    let (kind, sector) = (u32::from_le_bytes(field(&header, 0)), u64::from_le_bytes(field(&header, 8)));
    let transfer = |data: &Buffers| locate(sector, data.len() as u64).filter(|_| data.len() <= MAX_BYTES);
    Ok(match kind {
        VIRTIO_BLK_T_IN => transfer(&chain.writable).map_or(REFUSED, Work::Read),
        VIRTIO_BLK_T_GET_ID => {
            let mut serial = backing.serial().as_bytes().to_vec();
            serial.resize(chain.writable.len().min(VIRTIO_BLK_ID_BYTES as usize), 0);
            chain.writable.write(&serial)?;
            Work::Answer(VIRTIO_BLK_S_OK)
        }
        VIRTIO_BLK_T_OUT if backing.top().is_none() => REFUSED,
        _ if backing.top().is_none() => UNSUPPORTED,
        VIRTIO_BLK_T_OUT => transfer(&chain.readable).map_or(REFUSED, Work::Write),
        VIRTIO_BLK_T_FLUSH => Work::Flush,
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if chain.readable.len() == 16 => {
            let range: [u8; 16] = chain.readable.read_array()?;
            let [sectors, flags] = [8, 12].map(|offset| u32::from_le_bytes(field(&range, offset)));
            let allowed = if kind == VIRTIO_BLK_T_DISCARD { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
            let bytes = u64::from(sectors) * SECTOR_BYTES;
            match locate(u64::from_le_bytes(field(&range, 0)), bytes) {
                _ if flags & !allowed != 0 => UNSUPPORTED,
                Some(at) if sectors <= MAX_DISCARD_SECTORS => Work::Zero { at, bytes },
                _ => REFUSED,
            }
        }
        _ => UNSUPPORTED,
    })
}
