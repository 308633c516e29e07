//! Pseudo-terminals.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{ECHO, ICANON, ISIG, IUTF8, IXON, OPOST, VEOF, termios};
use linux_raw_sys::ioctl::{TCGETS, TCSETS, TIOCGPGRP, TIOCSPTLCK, TIOCSWINSZ};
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use crate::error::checked;
use crate::ioctl::ioctl;
use crate::{Context, Result};

/// The master side of a pseudo-terminal, which stands for its keyboard and screen.
#[derive(Debug)]
pub struct Terminal(OwnedFd);

impl Terminal {
    /// Makes one in the `devpts` at `/dev/pts`, and gives the side that programs use with it.
    pub fn open() -> Result<(Self, OwnedFd)> {
        let open = || -> io::Result<(Self, OwnedFd)> {
            let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
            let master = Self(rustix::fs::open("/dev/pts/ptmx", flags, Mode::empty())?);
            let mut settings = master.settings()?;
            // Erasing then takes back a whole character, and not its last byte.
            settings.c_iflag |= IUTF8;
            // SAFETY: the first request takes a `termios`, and the second an `int`, which unlocks if it is zero.
            unsafe {
                ioctl(&master, TCSETS, |new: &mut termios| *new = settings)?;
                ioctl(&master, TIOCSPTLCK, |_: &mut libc::c_int| ())?;
            }
            // SAFETY: the request takes its flags by value.
            let peer =
                checked(unsafe { libc::ioctl(master.0.as_raw_fd(), libc::TIOCGPTPEER, flags.bits()) })?;
            // SAFETY: the descriptor is new, so nothing else owns it.
            Ok((master, unsafe { OwnedFd::from_raw_fd(peer) }))
        };
        open().step("open a terminal")
    }

    /// For a program that types and reads in place of a person: no echo, no `\r` before each `\n`, and no key that
    /// stops the output.
    pub fn make_plain(&self) -> Result<()> {
        let change = || {
            let mut settings = self.settings()?;
            settings.c_lflag &= !ECHO;
            settings.c_oflag &= !OPOST;
            settings.c_iflag &= !IXON;
            // SAFETY: the request takes a `termios`.
            unsafe { ioctl(self, TCSETS, |new: &mut termios| *new = settings) }?;
            io::Result::Ok(())
        };
        change().step("change a terminal's settings")
    }

    /// Whether the kernel holds input back until its line has ended.
    pub fn gathers_lines(&self) -> bool {
        self.settings().is_ok_and(|settings| settings.c_lflag & ICANON != 0)
    }

    /// Whether Ctrl-C stands for a signal. Otherwise the program reads it.
    pub fn has_signal_keys(&self) -> bool {
        self.settings().is_ok_and(|settings| settings.c_lflag & ISIG != 0)
    }

    /// The foreground process group gets `SIGWINCH` if this changes the size.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let fill = |size: &mut libc::winsize| (size.ws_row, size.ws_col) = (rows, columns);
        // SAFETY: the request takes a `winsize`.
        unsafe { ioctl(self, TIOCSWINSZ, fill) }.map(drop).step("resize a terminal")
    }

    /// The foreground process group, unless the terminal's session has ended.
    pub fn foreground(&self) -> Option<Pid> {
        let mut group: libc::pid_t = 0;
        // SAFETY: the kernel writes one `pid_t`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), TIOCGPGRP.into(), &raw mut group) };
        Pid::from_raw(group)
    }

    /// The keys that make a reader see the end of its input. In an unfinished line, the first only sends that line.
    pub fn end_of_input(&self, in_a_line: bool) -> Result<Vec<u8>> {
        let settings = self.settings().step("read a terminal's settings")?;
        let presses = if in_a_line && settings.c_lflag & ICANON != 0 { 2 } else { 1 };
        Ok(vec![settings.c_cc[VEOF as usize]; presses])
    }

    fn settings(&self) -> io::Result<termios> {
        // SAFETY: zeros are a valid `termios`.
        let mut settings: termios = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one `termios`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), TCGETS.into(), &raw mut settings) })?;
        Ok(settings)
    }
}

impl AsFd for Terminal {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Starts a session that `terminal` controls. The caller must not lead a process group.
pub fn log_in(terminal: impl AsFd) -> io::Result<()> {
    rustix::process::setsid()?;
    Ok(rustix::process::ioctl_tiocsctty(terminal)?)
}
