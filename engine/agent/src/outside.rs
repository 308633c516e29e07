//! The agent's descriptors that lead out of the sandbox. They are closed for a dump, and then get their numbers back,
//! so that the code which owns them notices nothing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use dsec_sandbox::parking::Labelled;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{Mode, OFlags};

const CGROUP: &str = "cgroup";

thread_local! {
    static LABELS: RefCell<BTreeMap<String, RawFd>> = const { RefCell::new(BTreeMap::new()) };
}

/// `fd` must stay open until another has that label, or until [`forget`].
pub fn label(label: impl Into<String>, fd: impl AsFd) {
    LABELS.with_borrow_mut(|labels| labels.insert(label.into(), fd.as_fd().as_raw_fd()));
}

pub fn forget(label: &str) {
    LABELS.with_borrow_mut(|labels| labels.remove(label));
}

/// The numbers that have been emptied. No code that owns one may run until they are filled.
#[derive(Debug)]
pub struct Gaps {
    sources: Vec<(RawFd, Source)>,
    watches: Vec<Watch>,
    /// Above every number that was in use.
    first_free: RawFd,
}

#[derive(Debug)]
enum Source {
    Labelled(String),
    /// A path from the sandbox's cgroup.
    Cgroup(PathBuf),
}

/// One entry of an epoll instance.
#[derive(Debug)]
struct Watch {
    epoll: RawFd,
    fd: RawFd,
    events: u32,
    data: u64,
}

impl Gaps {
    /// Closes all that have labels, their copies, and all in the sandbox's `cgroup`. Gives one for each label.
    ///
    /// # Safety
    /// Until [`Self::fill`], the caller must not yield or touch any of them.
    pub unsafe fn open(cgroup: BorrowedFd) -> io::Result<(Self, Labelled)> {
        label(CGROUP, cgroup);
        let (labels, open) = (LABELS.with_borrow(Clone::clone), list()?);
        let source = |(fd, target): (&RawFd, &PathBuf)| {
            let is_copy =
                |other: &RawFd| other == fd || (open.get(other) == Some(target) && has_inode(target));
            let labelled = labels.iter().find(|(_, other)| is_copy(other)).map(|(label, _)| label.clone());
            let below = target.strip_prefix(&open[&cgroup.as_raw_fd()]).ok().filter(|_| is_in_cgroups(*fd));
            let standard = (*fd <= 2).then(|| "null".to_owned());
            let source = labelled.or(standard).map(Source::Labelled);
            Some((*fd, source.or(below.map(|path| Source::Cgroup(Path::new(".").join(path))))?))
        };
        let sources: Vec<_> = open.iter().filter_map(source).collect();
        let mut watches = watches(&open)?;
        watches.retain(|watch| sources.iter().any(|(fd, _)| *fd == watch.fd));
        let gaps = Self { sources, watches, first_free: open.keys().max().map_or(0, |last| last + 1) };

        let copy = |(label, fd): (String, RawFd)| Ok((label, gaps.above(borrow(fd))?));
        let parked = labels.into_iter().map(copy).collect::<io::Result<_>>()?;
        // Two descriptors may lead to one instance.
        gaps.watches.iter().for_each(|watch| _ = epoll::delete(borrow(watch.epoll), borrow(watch.fd)));
        // SAFETY: each is open, and its owner does not run until it is open again.
        gaps.sources.iter().for_each(|(fd, _)| drop(unsafe { OwnedFd::from_raw_fd(*fd) }));
        Ok((gaps, parked))
    }

    /// A copy that is in none of the gaps.
    pub fn above(&self, fd: impl AsFd) -> io::Result<OwnedFd> {
        Ok(rustix::io::fcntl_dupfd_cloexec(fd, self.first_free)?)
    }

    /// What has no counterpart any more becomes `/dev/null`.
    pub fn fill(self, parked: &Labelled) -> io::Result<()> {
        let find = |wanted: &str| parked.iter().find(|(label, _)| label == wanted).map(|(_, fd)| fd);
        let (null, cgroup) = find("null").zip(find(CGROUP)).ok_or(io::ErrorKind::NotFound)?;
        for (fd, source) in &self.sources {
            let copy = match source {
                Source::Labelled(label) => self.above(find(label).unwrap_or(null)),
                Source::Cgroup(path) => {
                    match rustix::fs::openat(cgroup, path, OFlags::CLOEXEC, Mode::empty()) {
                        Ok(opened) => self.above(opened),
                        Err(_) => self.above(null),
                    }
                }
            }?;
            // SAFETY: the number is free, and its owner takes it to be this file.
            if unsafe { libc::dup3(copy.as_raw_fd(), *fd, if *fd <= 2 { 0 } else { libc::O_CLOEXEC }) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        for Watch { epoll, fd, events, data } in self.watches {
            let (data, events) = (EventData::new_u64(data), EventFlags::from_bits_retain(events));
            match epoll::add(borrow(epoll), borrow(fd), data, events) {
                Ok(()) | Err(rustix::io::Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

/// A restored pipe has lost the mode that let any user open it again.
pub fn reopen_pipes_to_all() -> io::Result<()> {
    let pipes = list()?.into_iter().filter(|(_, target)| target.to_string_lossy().starts_with("pipe:"));
    pipes.for_each(|(fd, _)| _ = rustix::fs::fchmod(borrow(fd), Mode::from_raw_mode(0o666)));
    Ok(())
}

/// With what each leads to.
fn list() -> io::Result<BTreeMap<RawFd, PathBuf>> {
    let names: Vec<_> = fs::read_dir("/proc/self/fd")?
        .collect::<io::Result<Vec<_>>>()?
        .into_iter()
        .map(|it| it.path())
        .collect();
    let describe = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, path.read_link().ok()?));
    Ok(names.into_iter().filter_map(describe).collect())
}

fn watches(open: &BTreeMap<RawFd, PathBuf>) -> io::Result<Vec<Watch>> {
    let mut watches = Vec::new();
    for (&epoll, _) in open.iter().filter(|(_, target)| *target == Path::new("anon_inode:[eventpoll]")) {
        let parse = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["tfd:", fd, "events:", events, "data:", data, ..] => Some(Watch {
                epoll,
                fd: fd.parse().ok()?,
                events: u32::from_str_radix(events, 16).ok()?,
                data: u64::from_str_radix(data, 16).ok()?,
            }),
            _ => None,
        };
        watches.extend(fs::read_to_string(format!("/proc/self/fdinfo/{epoll}"))?.lines().filter_map(parse));
    }
    Ok(watches)
}

/// Whether no other file has this name in `/proc`.
fn has_inode(target: &Path) -> bool {
    target.to_string_lossy().starts_with("socket:")
}

fn is_in_cgroups(fd: RawFd) -> bool {
    rustix::fs::fstatfs(borrow(fd)).is_ok_and(|found| found.f_type == libc::CGROUP2_SUPER_MAGIC)
}

fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: each use is one system call on a number that `/proc` has just listed, in a process with one thread.
    unsafe { BorrowedFd::borrow_raw(fd) }
}
