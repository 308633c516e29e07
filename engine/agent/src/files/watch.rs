//! Watchers of folders, by inotify.
//!
//! The kernel queues the events, and nothing is done until a call asks for them. So that call gets all that happened
//! before it. A folder that was made meanwhile is watched from then on, and what it holds by then is reported as new.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use dsec_proto::guest::{Body, Call};
use dsec_proto::limits::MAX_LISTED_FILES;
use dsec_proto::message::{self, Change, FileEvent, OpenWatcher, ReadWatcher};
use dsec_proto::{Code, Fault, Result};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::sync::Mutex;
use walkdir::WalkDir;

use crate::helper;
use crate::pipe::Pipe;
use crate::process::{Kind, Process, Stdio, exhausted, open_pipe};
use crate::runner::Runner;
use crate::streams::{Input, Output, Streams};
use crate::user::User;
use crate::workdir::workdir;

/// Of one sandbox.
const MAX_WATCHERS: usize = 64;

const CHANGES: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Created),
    (ReadFlags::MOVED_TO, Change::Created),
    (ReadFlags::MODIFY, Change::Written),
    (ReadFlags::DELETE, Change::Removed),
    (ReadFlags::MOVED_FROM, Change::MovedAway),
    (ReadFlags::ATTRIB, Change::AttributesChanged),
];

#[derive(Debug, Default)]
pub struct Watchers {
    opened: Cell<u64>,
    open: RefCell<HashMap<u64, Rc<Watcher>>>,
}

#[derive(Debug)]
struct Watcher {
    request: OpenWatcher,
    inotify: Pipe,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// By the kernel's numbers for them, each as a path from the top.
    folders: HashMap<i32, PathBuf>,
    new_folders: Vec<PathBuf>,
    events: Vec<FileEvent>,
    has_overflowed: bool,
}

impl Watchers {
    pub fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    pub async fn open(&self, runner: &Rc<Runner>, request: OpenWatcher) -> Result<message::Watcher> {
        let Watchers { opened, open } = self;
        if open.borrow().len() >= MAX_WATCHERS {
            return Err(Fault::invalid(format!("the sandbox has {MAX_WATCHERS} watchers already")));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC).map_err(io::Error::from).and_then(Pipe::new);
        let watcher = Watcher { request, inotify: inotify.map_err(exhausted)?, state: Mutex::default() };
        watcher.add(runner, &mut *watcher.state.lock().await, &[PathBuf::new()], false).await?;
        opened.update(|count| count + 1);
        open.borrow_mut().insert(opened.get(), watcher.into());
        Ok(message::Watcher { number: opened.get() })
    }

    pub fn close(&self, number: u64) -> Result<()> {
        self.open.borrow_mut().remove(&number).map(drop).ok_or_else(|| unknown(number))
    }

    pub async fn read(&self, runner: &Rc<Runner>, call: &Call, request: &ReadWatcher) -> Result<()> {
        let watcher = self.open.borrow().get(&request.watcher).cloned();
        let watcher = watcher.ok_or_else(|| unknown(request.watcher))?;
        loop {
            let mut state = watcher.state.lock().await;
            watcher.drain(&mut state)?;
            if !state.new_folders.is_empty() {
                let folders = state.new_folders.clone();
                watcher.add(runner, &mut state, &folders, true).await?;
                state.new_folders.clear();
            }
            if !state.events.is_empty() || !request.waits {
                for event in std::mem::take(&mut state.events) {
                    call.send(event).await?;
                }
                return Ok(());
            }
            drop(state);
            watcher.inotify.until_readable().await.map_err(Fault::internal)?;
        }
    }
}

impl Watcher {
    fn drain(&self, state: &mut State) -> Result<()> {
        let mut buffer = vec![MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while !state.has_overflowed
            && let Ok(event) = reader.next()
        {
            let flags = event.events();
            state.has_overflowed =
                flags.contains(ReadFlags::QUEUE_OVERFLOW) || state.events.len() >= MAX_LISTED_FILES;
            if flags.contains(ReadFlags::IGNORED) {
                state.folders.remove(&event.wd());
            }
            let change = CHANGES.iter().find(|(flag, _)| flags.contains(*flag));
            let (Some(folder), Some(name), Some(&(_, change))) =
                (state.folders.get(&event.wd()), event.file_name(), change)
            else {
                continue;
            };
            let path = folder.join(&*name.to_string_lossy());
            state.events.push(FileEvent { change, name: path.to_string_lossy().into() });
            if self.request.recursive && flags.contains(ReadFlags::ISDIR) {
                match change {
                    Change::Created => state.new_folders.push(path),
                    Change::MovedAway => state.folders.retain(|_, folder| !folder.starts_with(&path)),
                    _ => {}
                }
            }
        }
        if state.has_overflowed {
            return Err(
                Fault::invalid("more has changed than a watcher can hold; read it more often").by_workload()
            );
        }
        Ok(())
    }

    /// Watches `folders` through a helper, which has the inotify descriptor as its input.
    async fn add(
        &self,
        runner: &Rc<Runner>,
        state: &mut State,
        folders: &[PathBuf],
        are_new: bool,
    ) -> Result<()> {
        let (OpenWatcher { path, user, .. }, defaults) = (&self.request, runner.defaults());
        let top = workdir(&defaults).join(path);
        let work = |[inotify, output, _]: &Stdio| {
            User::find(user.as_deref().or(defaults.user.as_deref()))?.assume()?;
            let add = |folder: &PathBuf| self.add_tree(inotify, output, &top, folder, are_new);
            folders
                .iter()
                .try_for_each(add)
                .map_err(|error| Fault::file(format_args!("{path:.512}"), &error))?;
            Ok(0)
        };
        let (stdout, null) = (Output::new(open_pipe()?)?, runner.null.as_fd());
        let stdio = [self.inotify.as_fd(), stdout.writer(), null];
        let process = Process::fork(runner, Kind::Helper, stdio, None, work)?;
        let mut number = None;
        let hear = async |message| {
            match (message, number.take()) {
                (Body::Watcher(watch), _) => number = i32::try_from(watch.number).ok(),
                (Body::FileEvent(folder), Some(number)) => {
                    _ = state.folders.insert(number, folder.name.into())
                }
                (Body::FileEvent(event), None) if state.events.len() < MAX_LISTED_FILES => {
                    state.events.push(*event)
                }
                _ => state.has_overflowed = true,
            }
            Ok(())
        };
        helper::listen((process, Streams { stdin: Input::NONE, stdout, stderr: None }), hear).await
    }

    /// In the helper. It tells of each watch by its number, and then by an event that names its folder.
    fn add_tree(
        &self,
        inotify: &File,
        output: &File,
        top: &Path,
        folder: &Path,
        is_new: bool,
    ) -> io::Result<()> {
        let kinds = CHANGES
            .iter()
            .fold(WatchFlags::ONLYDIR, |all, (flag, _)| all | WatchFlags::from_bits_retain(flag.bits()));
        let tell = |change, path: &Path| {
            let name = path.strip_prefix(top).unwrap_or(path).to_string_lossy().into();
            helper::tell(output, FileEvent { change, name })
        };
        let watch = |path: &Path| {
            let number = inotify::add_watch(inotify, path, kinds)?.cast_unsigned().into();
            helper::tell(output, message::Watcher { number }).and_then(|()| tell(Change::Created, path))
        };
        let start = top.join(folder);
        if !is_new {
            watch(top)?;
        }
        let walk = WalkDir::new(&start).follow_root_links(!is_new).max_depth(if self.request.recursive {
            usize::MAX
        } else {
            0
        });
        for entry in walk.into_iter().flatten() {
            if is_new && entry.depth() > 0 {
                tell(Change::Created, entry.path())?;
                if entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
                    tell(Change::Written, entry.path())?;
                }
            }
            // One that has gone, or that the user cannot read, has no events.
            if entry.file_type().is_dir()
                && let Err(error) = watch(entry.path())
                && error.raw_os_error() == Some(Errno::NOSPC.raw_os_error())
            {
                return Err(error);
            }
        }
        Ok(())
    }
}

fn unknown(number: u64) -> Fault {
    Fault::new(Code::SessionNotFound, format!("the sandbox has no watcher {number}"))
}
