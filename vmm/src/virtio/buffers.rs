//! The guest's buffers, seen as one run of bytes however the driver has cut them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::Fault;

pub(super) const TOO_SHORT: Fault = Fault::Driver("a buffer is too short");

/// All that a device may reach.
#[derive(Debug)]
pub struct Memory {
    pub ram: GuestMemoryMmap,
    /// The pmem window. A guest may write a mapped file straight to its disk or network, so system calls
    /// may read it. The monitor itself never does: a layer that cannot be fetched would raise SIGBUS.
    pub window: Option<GuestMemoryMmap>,
}

/// Each part lies within one region, which is RAM if the device may write to it.
#[derive(Debug)]
pub(super) struct Buffers {
    memory: Arc<Memory>,
    parts: VecDeque<(GuestAddress, usize)>,
    bytes: usize,
}

impl Buffers {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self { memory: memory.clone(), parts: VecDeque::new(), bytes: 0 }
    }

    pub fn push(&mut self, mut address: GuestAddress, bytes: usize, writable: bool) -> Result<(), Fault> {
        let Memory { ram, window } = &*self.memory;
        let window = window.as_ref().filter(|window| !writable && window.address_in_range(address));
        for slice in window.unwrap_or(ram).get_slices(address, bytes) {
            let bytes = slice?.len();
            self.parts.push_back((address, bytes));
            self.bytes += bytes;
            address.0 += bytes as u64;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Takes the first `bytes` off, and shows them to `visit` part by part, with their places in the run.
    fn consume(
        &mut self,
        bytes: usize,
        mut visit: impl FnMut(&GuestMemoryMmap, GuestAddress, std::ops::Range<usize>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < bytes {
            let (address, left) = self.parts.front_mut().ok_or(TOO_SHORT)?;
            let step = (bytes - done).min(*left);
            visit(&self.memory.ram, *address, done..done + step)?;
            address.0 += step as u64;
            *left -= step;
            self.bytes -= step;
            done += step;
            if *left == 0 {
                self.parts.pop_front();
            }
        }
        Ok(())
    }

    pub fn skip(&mut self, bytes: usize) -> Result<(), Fault> {
        self.consume(bytes, |_, _, _| Ok(()))
    }

    pub fn read(&mut self, into: &mut [u8]) -> Result<(), Fault> {
        self.consume(into.len(), |ram, address, place| Ok(ram.read_slice(&mut into[place], address)?))
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut array = [0; N];
        self.read(&mut array).map(|()| array)
    }

    pub fn write(&mut self, data: &[u8]) -> Result<(), Fault> {
        self.consume(data.len(), |ram, address, place| Ok(ram.write_slice(&data[place], address)?))
    }

    pub fn write_zeros(&mut self, bytes: usize) -> Result<(), Fault> {
        static ZEROS: [u8; 4096] = [0; 4096];
        (0..bytes)
            .step_by(ZEROS.len())
            .try_for_each(|done| self.write(&ZEROS[..ZEROS.len().min(bytes - done)]))
    }

    /// Takes the first `bytes` off, as buffers of their own.
    pub fn split_off_front(&mut self, bytes: usize) -> Result<Self, Fault> {
        let mut parts = VecDeque::new();
        self.consume(bytes, |_, address, place| {
            parts.push_back((address, place.len()));
            Ok(())
        })?;
        Ok(Self { memory: self.memory.clone(), parts, bytes })
    }

    /// The first `bytes` at most, for a system call. The pointers are good while `self` lives.
    pub fn iovecs(&self, mut bytes: usize) -> Vec<libc::iovec> {
        let Memory { ram, window } = &*self.memory;
        let vector = |&(address, length): &(GuestAddress, usize)| {
            let iov_len = length.min(bytes);
            bytes -= iov_len;
            let host = window.iter().chain([ram]).find_map(|memory| memory.get_host_address(address).ok())?;
            (iov_len > 0).then_some(libc::iovec { iov_base: host.cast(), iov_len })
        };
        self.parts.iter().map_while(vector).collect()
    }

    /// One `readv` of at most `bytes` into writable buffers. Nothing is taken off.
    pub fn receive(&self, from: impl AsFd, bytes: usize) -> io::Result<usize> {
        let vectors = self.iovecs(bytes);
        // SAFETY: the vectors lie in guest RAM, which `self` keeps mapped and no reference points into.
        transferred(unsafe { libc::readv(from.as_fd().as_raw_fd(), vectors.as_ptr(), count(&vectors)) })
    }

    /// One `writev`. Nothing is taken off.
    pub fn send(&self, to: impl AsFd) -> io::Result<usize> {
        let vectors = self.iovecs(self.bytes);
        // SAFETY: the vectors lie in guest memory, which `self` keeps mapped, and are only read.
        transferred(unsafe { libc::writev(to.as_fd().as_raw_fd(), vectors.as_ptr(), count(&vectors)) })
    }
}

fn count(vectors: &[libc::iovec]) -> i32 {
    i32::try_from(vectors.len()).expect("a chain is no longer than its queue")
}

fn transferred(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}
