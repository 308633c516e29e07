//! A sandbox's processes, as the host sees them.

use std::fmt;
use std::fs;
use std::path::PathBuf;

use dsec_linux::thread::Status;
use rustix::process::Pid;

#[derive(Debug)]
pub struct Process {
    pub pid: Pid,
    /// Its number in the sandbox.
    pub inside: i32,
    name: String,
}

impl Process {
    /// `first` and all that descend from it, parents first. None may be running.
    pub fn tree(first: Pid) -> Vec<Self> {
        let (mut all, mut pending) = (Vec::new(), vec![first]);
        while let Some(pid) = pending.pop() {
            let Some(status) = Status::of(pid) else { continue };
            let process =
                Self { pid, inside: status.number_inside().unwrap_or(0), name: status.name().into() };
            for thread in process.threads() {
                let children = fs::read_to_string(process.path(format_args!("task/{thread}/children")));
                pending.extend(children.unwrap_or_default().split_whitespace().filter_map(parse));
            }
            all.push(process);
        }
        all
    }

    pub fn threads(&self) -> Vec<Pid> {
        let names =
            self.path("task").read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| parse(name.to_str()?)).collect()
    }

    /// Each with what it leads to.
    pub fn descriptors(&self) -> impl Iterator<Item = (i32, String)> {
        self.path("fd").read_dir().into_iter().flatten().flatten().filter_map(|entry| {
            Some((
                entry.file_name().to_str()?.parse().ok()?,
                entry.path().read_link().ok()?.to_string_lossy().into(),
            ))
        })
    }

    /// Those that it has open or mapped.
    pub fn deleted_files(&self) -> impl Iterator<Item = PathBuf> {
        let mapped = self.path("map_files").read_dir().into_iter().flatten().flatten();
        let mapped =
            mapped.filter_map(|entry| Some(entry.path().read_link().ok()?.to_string_lossy().into_owned()));
        self.descriptors()
            .map(|(_, path)| path)
            .chain(mapped)
            .filter_map(|path| Some(path.strip_suffix(" (deleted)")?.into()))
    }

    /// A zombie is in none but those of its user and its pid.
    pub fn namespace(&self, kind: &str) -> Option<PathBuf> {
        self.path(format_args!("ns/{kind}")).read_link().ok()
    }

    pub fn program(&self) -> Option<String> {
        Some(self.path("exe").read_link().ok()?.to_string_lossy().into())
    }

    pub fn is_zombie(&self) -> bool {
        self.namespace("mnt").is_none()
    }

    pub fn path(&self, file: impl fmt::Display) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.inside, self.name)
    }
}

fn parse(number: &str) -> Option<Pid> {
    Pid::from_raw(number.parse().ok()?)
}
