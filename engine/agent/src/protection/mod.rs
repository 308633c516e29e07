//! Paths that commands cannot change, or cannot read, whoever they run as.
//!
//! The agent covers each with a mount in its own namespace, which commands inherit at no cost and cannot alter.
//! It keeps one view of the tree from before, which only the helper of a file call that names such a path enters.

mod placeholders;
mod stage;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use dsec_linux::credentials::CapabilitySet;
use dsec_linux::mount::{Attributes, Mount};
use dsec_linux::process::SingleThreaded;
use dsec_proto::guest::Setup;
use dsec_proto::message::Protection;
use dsec_proto::{Fault, Result};

use self::placeholders::Placeholders;
use self::stage::Stage;
use crate::outside;
use crate::owner::with_known_ids;
use crate::resolve::{self, End};
use crate::user::User;
use crate::workdir::workdir;

/// A download of `/` leaves these out.
pub const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Each takes a mount.
const MAX_NAMES_ON_THE_WAY: usize = 4096;

#[derive(Debug)]
pub struct Protected {
    layout: Layout,
    /// The tree without covers. It follows no link, so one that a command swaps in during a call leads nowhere.
    open_view: Mount,
    stage: Stage,
    placeholders: Placeholders,
}

/// What is protected, by paths that have no links in them.
#[derive(Debug, Default)]
struct Layout {
    /// None is within another that is as strict.
    protected: BTreeMap<PathBuf, Protection>,
    /// The folders and links that lead to them, and they themselves.
    routes: BTreeSet<PathBuf>,
}

impl Protected {
    /// The agent does this itself, as no command has run yet and the image's metadata is on the node.
    pub fn establish(setup: &Setup, is_new: bool) -> Result<Option<Self>> {
        let Some(layout) = Layout::find(setup)? else { return Ok(None) };
        if is_new {
            layout.make_missing(workdir(setup), &User::find(setup.user.as_deref())?)?;
        }
        Self::mount(layout).map(Some).map_err(Fault::internal)
    }

    fn mount(layout: Layout) -> dsec_linux::Result<Self> {
        let placeholders = Placeholders::new(layout.protected.keys())?;
        let open_view = Mount::bind(Path::new("/"), Attributes::MOUNT_ATTR_NOSYMFOLLOW)?;
        outside::label("open view", &open_view);
        let stage = Stage::build(&layout.routes)?;
        // Outer paths come first, so that the covers of inner ones go on top.
        for (target, protection) in &layout.protected {
            placeholders.note(target, *protection)?;
            stage.cover(rustix::fs::CWD, target, *protection)?;
        }
        Ok(Self { layout, open_view, stage, placeholders })
    }

    /// Gives the helper that `spawn` forks the open view as its directory, for [`Self::enter_as`].
    pub fn with_open_view<T>(&self, spawn: impl FnOnce() -> Result<T>) -> Result<T> {
        rustix::process::fchdir(&self.open_view).map_err(Fault::internal)?;
        let spawned = spawn();
        std::env::set_current_dir("/").map_err(Fault::internal).and(spawned)
    }

    /// Turns a helper into `user`, and gives the path to work on.
    ///
    /// It stays in the open view only if no command has had a say in where `path` leads. Any other path gets
    /// what a command would, so that a planted link cannot turn the trainer's call on a protected file.
    pub fn enter_as(&self, path: &Path, user: Option<&str>) -> Result<PathBuf> {
        let path = match resolve::follow(path, |name| self.layout.is_fixed(name)) {
            Ok(End::Reached(path)) => {
                let user = User::find(user)?;
                rustix::process::chroot(".").map_err(Fault::internal)?;
                // Whoever lacks one of a process's capabilities cannot go through its `/proc/PID/root`.
                return user.assume_keeping(CapabilitySet::SYS_ADMIN).map(|()| path);
            }
            Ok(End::Stopped { rest, links: 1.. }) => rest,
            _ => path.to_owned(),
        };
        std::env::set_current_dir("/").map_err(Fault::internal)?;
        User::find(user)?.assume().map(|()| path)
    }

    /// Where a helper is to write a file that is meant for `path`. [`Self::move_staged_files`] then puts it there.
    pub fn staging_path(&self, path: &Path) -> PathBuf {
        self.placeholders.staging_path(path)
    }

    pub fn move_staged_files(&self, alone: SingleThreaded) -> Result<()> {
        self.placeholders.fill(alone, &self.open_view, &self.stage).map_err(Fault::internal)
    }
}

impl Layout {
    fn find(setup: &Setup) -> Result<Option<Self>> {
        let mut layout = Self::default();
        for wanted in setup.protected_paths.iter().flatten() {
            layout.add(Path::new(&wanted.path), wanted.protection).map_err(|why| {
                Fault::invalid(format!("protected_paths: cannot protect '{:.256}': {why}", wanted.path))
            })?;
        }
        let all = layout.protected.clone();
        layout.protected.retain(|target, protection| {
            !target.ancestors().skip(1).any(|outer| all.get(outer).is_some_and(|other| other >= protection))
        });
        Ok(Some(layout).filter(|layout| !layout.protected.is_empty()))
    }

    fn add(&mut self, path: &Path, protection: Protection) -> io::Result<()> {
        let target = resolve::trace(path, &mut self.routes, |name| !is_kernels(name))?
            .ok_or_else(|| io::Error::other("it leads into /dev, /proc or /sys"))?;
        if protection == Protection::Unreadable && target.parent().is_none() {
            return Err(io::Error::other("no command could run with all of / unreadable"));
        }
        if self.routes.len() > MAX_NAMES_ON_THE_WAY {
            let why = format!("over {MAX_NAMES_ON_THE_WAY} folders and links lead to the paths");
            return Err(io::Error::other(why));
        }
        let strictest = self.protected.entry(target).or_insert(protection);
        *strictest = protection.max(*strictest);
        Ok(())
    }

    /// Only what exists can be covered. The working directory could not be made later, if it is protected.
    fn make_missing(&self, workdir: &Path, user: &User) -> Result<()> {
        let is_needed = |name: &&PathBuf| {
            !self.is_protected(name) || self.protected.keys().any(|target| target.starts_with(name))
        };
        let mut names = self.routes.iter().filter(is_needed).cloned().collect();
        let unusable = |error| Fault::file(format_args!("workdir {}", workdir.display()), &error);
        let workdir = resolve::trace(workdir, &mut names, |name| !is_kernels(name)).map_err(unusable)?;
        let is_unreadable = |name: &&Path| self.protected.get(*name) == Some(&Protection::Unreadable);
        if let Some(target) = workdir.as_deref().and_then(|workdir| workdir.ancestors().find(is_unreadable)) {
            let why = format!("protected_paths: '{}' is unreadable, and has the workdir", target.display());
            return Err(Fault::invalid(why));
        }
        names.iter().filter(|name| name.symlink_metadata().is_err()).try_for_each(|name| {
            with_known_ids(|| fs::create_dir(name))
                .and_then(|()| chown(name, Some(user.uid), Some(user.gid)))
                .map_err(|error| Fault::file(name.display(), &error))
        })
    }

    fn is_protected(&self, name: &Path) -> bool {
        name.ancestors().any(|outer| self.protected.contains_key(outer))
    }

    /// Whether no command can put anything else at this name.
    fn is_fixed(&self, name: &Path) -> bool {
        !is_kernels(name) && (self.routes.contains(name) || self.is_protected(name))
    }
}

fn is_kernels(name: &Path) -> bool {
    KERNEL_FOLDERS.iter().any(|folder| name.starts_with(folder))
}

/// Has AppArmor confine the program that the caller executes next, and all that descends from it.
pub fn enter_profile(name: &str) -> Result<()> {
    let attribute = File::options().write(true).open("/proc/self/attr/apparmor/exec");
    attribute
        .and_then(|mut attribute| io::Write::write_all(&mut attribute, format!("exec {name}").as_bytes()))
        .map_err(|error| Fault::internal(format_args!("cannot enter the AppArmor profile {name}: {error}")))
}
