//! A snapshot's manifest: what it can be restored on, and what its files must be.
//!
//! The manifest is a line with the format's version and a checksum, and then JSON. The state is checksummed
//! too. Memory and disk are read on demand, so they are known by their size and time of change.

use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use dsec_linux::{Context, Error, Result};
use rustix::fs::{Advice, SeekFrom, fadvise, seek};
use serde::{Deserialize, Serialize};

use crate::folder::{self, Kind, Parts};
use crate::spec::{Accelerator, Kernel, Launch, Shape};

/// It covers the state too: raise it when a machine's layout or saved state changes.
const VERSION: u32 = 1;
const MANIFEST: &str = "manifest";
const TITLE: &str = "dsec-snapshot";

/// What a restore must have in common with the VM that was saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub accelerator: Accelerator,
    pub kernel: String,
    pub cpu: String,
    pub shape: Shape,
}

impl Identity {
    pub fn of(launch: &Launch) -> Self {
        let Launch { accelerator, shape, .. } = *launch;
        Self { accelerator, kernel: launch.kernel.digest.clone(), cpu: cpu(), shape }
    }

    fn difference(&self, here: &Self) -> Option<String> {
        if self.accelerator != here.accelerator {
            Some(format!(
                "it is from another accelerator: {:?}, not {:?}",
                self.accelerator, here.accelerator
            ))
        } else if self.kernel != here.kernel {
            Some("it is from another guest kernel".to_owned())
        } else if self.cpu != here.cpu {
            Some(format!("it is from another CPU: {}, not {}", self.cpu, here.cpu))
        } else if self.shape != here.shape {
            Some(format!("it is from a VM of another shape: {:?}, not {:?}", self.shape, here.shape))
        } else {
            None
        }
    }
}

/// The model and the instruction sets, which a guest has come to rely on.
fn cpu() -> String {
    let [basic, structured, extended, state] = [1, 7, 0x8000_0001, 0xd].map(|leaf| __cpuid_count(leaf, 0));
    let words = [basic.eax, basic.ecx, basic.edx, structured.ebx, structured.ecx, extended.ecx, state.eax];
    words.map(|word| format!("{word:x}")).join("-")
}

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    identity: Identity,
    parts: Parts,
    files: BTreeMap<String, Stamp>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    bytes: u64,
    changed: (i64, i64),
    checksum: Option<String>,
}

impl Stamp {
    fn of(folder: &Path, name: &str, parts: &Parts) -> io::Result<Self> {
        let path = folder.join(name);
        let facts = fs::metadata(&path)?;
        let is_state = parts.state.is_some_and(|generation| Kind::State.name(generation) == name);
        let checksum = is_state.then(|| fs::read(&path).map(|state| blake3::hash(&state).to_string()));
        Ok(Self {
            bytes: facts.len(),
            changed: (facts.mtime(), facts.mtime_nsec()),
            checksum: checksum.transpose()?,
        })
    }
}

/// Makes a snapshot of the `parts` in a VM's folder. The manifest comes last, so half a snapshot is refused.
pub(crate) fn write(from: &Path, to: &Path, identity: Identity, parts: Parts) -> Result<()> {
    let write_manifest = |parts: Parts| -> io::Result<()> {
        let stamped = parts.names().map(|name| Stamp::of(to, &name, &parts).map(|stamp| (name, stamp)));
        let files = stamped.collect::<io::Result<_>>()?;
        let body = serde_json::to_string(&Manifest { identity, parts, files })?;
        fs::write(to.join(MANIFEST), format!("{TITLE} {VERSION} {}\n{body}", blake3::hash(body.as_bytes())))
    };
    folder::recreate(to)
        .and_then(|()| parts.link(from, to))
        .and_then(|()| write_manifest(parts).step("write a snapshot's manifest"))
        .inspect_err(|_| drop(fs::remove_dir_all(to)))
}

/// Refuses a snapshot that is damaged, or that such a VM on this host could not be restored from.
pub fn check_for(folder: &Path, accelerator: Accelerator, kernel: &Kernel, shape: Shape) -> Result<()> {
    check(folder, &Identity { accelerator, kernel: kernel.digest.clone(), cpu: cpu(), shape }).map(drop)
}

/// The same, for a VM like `here`.
pub(crate) fn check(folder: &Path, here: &Identity) -> Result<Parts> {
    let check = || {
        let Manifest { identity, parts, files } = read(folder)?;
        identity.difference(here).map_or(Ok(()), Err)?;
        for name in parts.names() {
            let stamp = Stamp::of(folder, &name, &parts).map_err(|error| damaged(&name, error))?;
            if files.get(&name) != Some(&stamp) {
                return Err(damaged(&name, "it has changed since it was written"));
            }
        }
        Ok(parts)
    };
    check().map_err(|reason| Error::new("restore the snapshot", reason))
}

fn read(folder: &Path) -> Result<Manifest, String> {
    let text = fs::read_to_string(folder.join(MANIFEST)).map_err(|error| damaged(MANIFEST, error))?;
    let (head, body) = text.split_once('\n').unwrap_or_default();
    match head.split(' ').collect::<Vec<_>>()[..] {
        [TITLE, version, ..] if version != VERSION.to_string() => {
            Err(format!("it is from another version of the format: {version:.10}, not {VERSION}"))
        }
        [TITLE, _, checksum] if checksum == blake3::hash(body.as_bytes()).to_string() => {
            serde_json::from_str(body).map_err(|error| damaged(MANIFEST, error))
        }
        _ => Err(damaged(MANIFEST, "its checksum is wrong")),
    }
}

fn damaged(name: &str, cause: impl std::fmt::Display) -> String {
    format!("it is damaged: {name}: {cause}")
}

/// Frees the host memory that caches a snapshot's files, but for those that another folder shares. For a pause,
/// once the VM has ended and its folder is removed.
pub fn evict(snapshot: &Path) -> Result<()> {
    let evict = |entry: io::Result<fs::DirEntry>| -> io::Result<()> {
        let file = File::open(entry?.path())?;
        if file.metadata()?.nlink() == 1 {
            file.sync_data()?;
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    };
    fs::read_dir(snapshot).and_then(|mut entries| entries.try_for_each(evict)).step("write a snapshot out")
}

/// Brings the memory of a snapshot that many VMs share into the host's cache.
///
/// KVM leaves a fault that must wait for the disk to a worker, which asks for the page as if to write to it. So each
/// guest that read such a page would get a copy of its own. That is so whether or not the guest knows of asynchronous
/// faults.
pub fn preload(snapshot: &Path) -> Result<()> {
    /// The kernel reads no more ahead at once, on some disks.
    const PIECE_BYTES: u64 = 128 << 10;
    let preload = |generation: &u32| -> io::Result<()> {
        let file = File::open(snapshot.join(Kind::Memory.name(*generation)))?;
        fadvise(&file, 0, None, Advice::Random)?;
        let (mut ends, mut end) = (Vec::new(), 0);
        while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
            end = seek(&file, SeekFrom::Hole(start))?.min(start + PIECE_BYTES);
            fadvise(&file, start, NonZero::new(end - start), Advice::WillNeed)?;
            ends.push(end);
        }
        ends.into_iter().try_for_each(|end| file.read_exact_at(&mut [0], end - 1))
    };
    let Manifest { parts, .. } = read(snapshot).map_err(|reason| Error::new("read a snapshot", reason))?;
    parts.memory.iter().try_for_each(preload).step("read a snapshot")
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;
    use crate::spec::LayersOn;

    fn identity() -> Identity {
        let shape = Shape {
            memory_bytes: 1 << 27,
            vcpus: 1,
            disk_bytes: 1 << 30,
            window_bytes: 1 << 28,
            layers_on: LayersOn::Pmem,
            reclaims: true,
            is_privileged: false,
        };
        Identity { accelerator: Accelerator::Kvm, kernel: "a".to_owned(), cpu: cpu(), shape }
    }

    fn snapshot() -> (tempfile::TempDir, PathBuf, Parts) {
        let root = tempfile::tempdir().unwrap();
        let (vm, to) = (root.path().join("vm"), root.path().join("snapshot"));
        let parts = Parts { disk: vec![0, 1], memory: vec![2], state: Some(2) };
        fs::create_dir(&vm).unwrap();
        for name in parts.names() {
            let mut file = File::create(vm.join(name)).unwrap();
            io::Write::write_all(&mut file, b"before").unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        write(&vm, &to, identity(), parts.clone()).unwrap();
        fs::remove_dir_all(vm).unwrap();
        (root, to, parts)
    }

    fn refusal(folder: &Path, here: &Identity) -> String {
        check(folder, here).unwrap_err().to_string()
    }

    #[test]
    fn a_snapshot_fits_only_its_own_kind_of_machine() {
        let (_root, folder, parts) = snapshot();
        assert_eq!(check(&folder, &identity()).unwrap(), parts);
        for (here, reason) in [
            (Identity { accelerator: Accelerator::Emulated, ..identity() }, "another accelerator"),
            (Identity { kernel: "b".to_owned(), ..identity() }, "another guest kernel"),
            (Identity { cpu: "b".to_owned(), ..identity() }, "another CPU"),
            (Identity { shape: Shape { vcpus: 2, ..identity().shape }, ..identity() }, "another shape"),
        ] {
            assert!(refusal(&folder, &here).contains(reason));
        }
    }

    #[test]
    fn the_latest_releases_manifest_is_understood() {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/upgrade/samples/snapshot");
        let Manifest { identity, parts, files } = read(&sample).unwrap();
        assert_eq!((identity.accelerator, identity.shape.vcpus), (Accelerator::Kvm, 1));
        assert!(parts.names().all(|name| files.contains_key(&name)));
        let state = &files[&Kind::State.name(parts.state.unwrap())];
        assert_eq!(state.checksum, Some(blake3::hash(&fs::read(sample.join("state")).unwrap()).to_string()));
    }

    #[test]
    fn a_changed_or_missing_file_is_named() {
        for name in ["disk.0", "disk.1", "memory.2", "state.2", MANIFEST] {
            let (_root, folder, _) = snapshot();
            fs::write(folder.join(name), b"behind").unwrap();
            assert!(refusal(&folder, &identity()).contains(&format!("damaged: {name}")));
            fs::remove_file(folder.join(name)).unwrap();
            assert!(refusal(&folder, &identity()).contains(&format!("damaged: {name}")));
        }
    }

    #[test]
    fn any_changed_byte_of_the_manifest_is_noticed() {
        let (_root, folder, _) = snapshot();
        let whole = fs::read(folder.join(MANIFEST)).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            fs::write(folder.join(MANIFEST), changed).unwrap();
            let reason = if at == TITLE.len() + 1 { "another version" } else { "it is " };
            assert!(refusal(&folder, &identity()).contains(reason));
        }
    }
}
