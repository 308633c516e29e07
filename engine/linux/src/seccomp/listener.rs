//! Hearing of the calls that a filter reports, or asks about. Each caller waits for its answer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{seccomp_notif, seccomp_notif_resp};
use linux_raw_sys::ptrace::SECCOMP_USER_NOTIF_FLAG_CONTINUE;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::ioctl::opcode;

use super::policy::NEW_USER_NAMESPACE;
use super::{Allocation, Device, Filter, Policy, Verdict, compile};
use crate::Result;
use crate::ioctl::{ioctl, query};

const SECCOMP_IOCTL_NOTIF_RECV: u32 = opcode::read_write::<seccomp_notif>(b'!', 0);
const SECCOMP_IOCTL_NOTIF_SEND: u32 = opcode::read_write::<seccomp_notif_resp>(b'!', 1);

/// It is readable while a caller waits. Once it is closed, those calls fail with `ENOSYS`.
#[derive(Debug)]
pub struct Listener(OwnedFd);

#[derive(Debug)]
pub enum Heard {
    /// It has been answered with `EPERM`.
    Refused(&'static str),
    /// It waits for [`Listener::allow`].
    Allocation(Allocation),
    /// It waits for [`Listener::conclude`].
    Device(Device),
    /// It asks for a signal at its parent's death, and waits for [`Listener::allow`].
    DeathSignal(Waiting),
}

/// A call that has been heard, and not yet answered.
#[derive(Debug)]
pub struct Waiting(u64);

impl From<Allocation> for Waiting {
    fn from(allocation: Allocation) -> Self {
        Self(allocation.id)
    }
}

impl Listener {
    /// Puts the calling thread, and all that it starts, under the [`Policy`].
    ///
    /// A thread cannot answer itself, so it must make no call that is reported.
    pub fn install() -> Result<Self> {
        let program = compile::program(&Policy::default().0, true);
        Filter(program).install_with_listener().map(Self)
    }

    pub fn has_caller(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().contains(PollFlags::IN)
    }

    /// Takes the call that has waited longest, unless that is one to let through. It never waits.
    pub fn hear_next(&self, allows_namespaces: bool) -> Option<Heard> {
        let call = self.receive()?;
        let (name, verdict) = Policy::find(call.data.arch, call.data.nr.cast_unsigned())?;
        match (verdict.given(&call.data.args), name) {
            (Verdict::Report(NEW_USER_NAMESPACE), _) if allows_namespaces => {
                self.let_through(call.id);
                None
            }
            (Verdict::Report(name), _) => {
                self.answer(|answer| (answer.id, answer.error) = (call.id, -libc::EPERM));
                Some(Heard::Refused(name))
            }
            (Verdict::Withhold, _) => {
                self.answer(|answer| (answer.id, answer.error) = (call.id, -libc::ENOSYS));
                None
            }
            (_, "prctl") => Some(Heard::DeathSignal(Waiting(call.id))),
            (_, "fallocate") => Some(Heard::Allocation(Allocation::of(&call))),
            _ => Some(Heard::Device(Device::of(&call, name == "mknodat"))),
        }
    }

    /// For as long as only CRIU runs under the filter.
    pub fn let_next_through(&self) {
        self.receive().into_iter().for_each(|call| self.let_through(call.id));
    }

    fn receive(&self) -> Option<seccomp_notif> {
        // Receiving ignores `O_NONBLOCK`. After this, it fails at once if the caller has been interrupted.
        self.has_caller().then_some(())?;
        // SAFETY: the request takes this structure of integers, zeroed.
        unsafe { query(&self.0, SECCOMP_IOCTL_NOTIF_RECV, |_| ()) }.ok()
    }

    pub fn allow(&self, call: impl Into<Waiting>) {
        self.let_through(call.into().0);
    }

    pub fn conclude(&self, Device { id, .. }: Device, error: Option<Errno>) {
        self.answer(|answer| (answer.id, answer.error) = (id, -error.map_or(0, Errno::raw_os_error)));
    }

    fn let_through(&self, id: u64) {
        self.answer(|answer| (answer.id, answer.flags) = (id, SECCOMP_USER_NOTIF_FLAG_CONTINUE));
    }

    fn answer(&self, fill: impl FnOnce(&mut seccomp_notif_resp)) {
        // SAFETY: the request takes this structure of integers. It fails only if the caller no longer waits.
        let _ = unsafe { ioctl(&self.0, SECCOMP_IOCTL_NOTIF_SEND, fill) };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Listener {
    fn from(listener: OwnedFd) -> Self {
        Self(listener)
    }
}
