//! The files of a VM and of a snapshot.
//!
//! ```text
//!                a VM   a snapshot
//! disk.<n>        x         x       the disk's sealed layers, and in a VM the top
//! memory.<n>      x         x       the pages that generation n was the last to change
//! state.<n>       x         x       vCPUs, devices, and which file has each page
//! manifest                  x
//! control         x                 the monitor's socket
//! console         x                 a ring of the guest's last output
//! ending          x                 the monitor's standard error
//! ```
//!
//! Each snapshot starts a generation, and never changes the files of earlier ones. Folders share those as hard
//! links, so any folder can be removed at any time, and the kernel counts the references.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use dsec_linux::{Context, Result};
use serde::{Deserialize, Serialize};

pub const CONTROL: &str = "control";
pub const CONSOLE: &str = "console";
pub const ENDING: &str = "ending";

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Memory,
    State,
    Disk,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Memory, Self::State, Self::Disk];

    pub fn name(self, generation: u32) -> String {
        match self {
            Self::Memory => format!("memory.{generation}"),
            Self::State => format!("state.{generation}"),
            Self::Disk => format!("disk.{generation}"),
        }
    }

    pub fn create(self, folder: &Path, generation: u32) -> Result<File> {
        let path = folder.join(self.name(generation));
        File::create_new(&path).step(format_args!("create {path:?}"))
    }

    pub fn open(self, folder: &Path, generation: u32) -> Result<File> {
        let path = folder.join(self.name(generation));
        File::open(&path).step(format_args!("open {path:?}"))
    }
}

/// The generations of the files that no longer change, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts {
    pub disk: Vec<u32>,
    pub memory: Vec<u32>,
    /// A VM that has only booted has none.
    pub state: Option<u32>,
}

impl Parts {
    pub fn for_boot(blank_disk: &Path, folder: &Path) -> Result<Self> {
        link(blank_disk, &folder.join(Kind::Disk.name(0)))?;
        Ok(Self { disk: vec![0], ..Self::default() })
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        let kinds =
            [(Kind::Disk, &*self.disk), (Kind::Memory, &self.memory), (Kind::State, self.state.as_slice())];
        kinds.into_iter().flat_map(|(kind, generations)| generations.iter().map(move |at| kind.name(*at)))
    }

    pub fn link(&self, from: &Path, to: &Path) -> Result<()> {
        self.names().try_for_each(|name| link(&from.join(&name), &to.join(&name)))
    }

    /// Removes what a VM no longer uses, and what failed snapshots have left.
    pub fn remove_others(&self, folder: &Path, top: u32) -> Result<()> {
        let used = self.names().chain([Kind::Disk.name(top)]).collect::<Vec<_>>();
        let mut others = numbered_files(folder)?.into_iter().filter(|(name, _)| !used.contains(name));
        others
            .try_for_each(|(name, _)| fs::remove_file(folder.join(name)))
            .step(format_args!("tidy {folder:?}"))
    }
}

pub fn next_generation(folder: &Path) -> Result<u32> {
    Ok(numbered_files(folder)?.iter().map(|(_, generation)| generation.saturating_add(1)).max().unwrap_or(0))
}

fn numbered_files(folder: &Path) -> Result<Vec<(String, u32)>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let names = entries.step(format_args!("list {folder:?}"))?.into_iter().map(|entry| entry.file_name());
    let numbered = |name: String| name.split_once('.')?.1.parse().ok().map(|generation| (name, generation));
    Ok(names.filter_map(|name| numbered(name.into_string().ok()?)).collect())
}

fn link(from: &Path, to: &Path) -> Result<()> {
    fs::hard_link(from, to).step(format_args!("link {from:?} as {to:?}"))
}

pub fn recreate(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => DirBuilder::new().recursive(true).mode(0o700).create(folder),
    }
    .step(format_args!("make the folder {folder:?}"))
}
