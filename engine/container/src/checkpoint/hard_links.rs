//! A checkpoint in the store has a container's files as lower layers, where a write to one name of a file parts it from
//! the others. So its state lists the files that have several, and a restore copies those up and links them again.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Paths, each ended by a NUL. An empty one ends those of a file.
pub const LIST: &str = "hard-links";

/// `upper` is in a snapshot, so nothing changes meanwhile.
pub fn list(upper: &Path, state: &Path) -> io::Result<()> {
    let (mut files, mut folders) = (BTreeMap::<_, Vec<_>>::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in upper.join(&folder).read_dir()? {
            let entry = entry?;
            match (entry.metadata()?, folder.join(entry.file_name())) {
                (about, path) if about.is_dir() => folders.push(path),
                (about, path) if about.is_file() && about.nlink() > 1 => {
                    files.entry(about.ino()).or_default().push(path)
                }
                _ => {}
            }
        }
    }
    let line = |path: PathBuf| [b"/", path.as_os_str().as_bytes(), b"\0"].concat();
    let list: Vec<_> =
        files.into_values().flat_map(|paths| paths.into_iter().flat_map(line).chain([0])).collect();
    if list.is_empty() { Ok(()) } else { fs::write(state.join(LIST), list) }
}

/// Runs as the sandbox's root, inside it.
pub fn restore(list: &File) -> io::Result<()> {
    let mut first = None;
    for path in BufReader::new(list).split(0) {
        let path = PathBuf::from(OsStr::from_bytes(&path?));
        match &first {
            _ if path.as_os_str().is_empty() => first = None,
            None => first = Some(path),
            Some(first) => match relink(first, &path) {
                // No command can write to a protected path either.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::CrossesDevices
                            | ErrorKind::ReadOnlyFilesystem
                            | ErrorKind::ResourceBusy
                            | ErrorKind::NotFound
                            | ErrorKind::PermissionDenied
                    ) => {}
                outcome => outcome?,
            },
        }
    }
    Ok(())
}

fn relink(first: &Path, other: &Path) -> io::Result<()> {
    let folder = other.parent().unwrap_or(other);
    let (temporary, modified) = (folder.join(".dsec-link"), folder.metadata()?.modified()?);
    fs::hard_link(first, &temporary)?;
    fs::rename(&temporary, other).inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    File::open(folder)?.set_times(FileTimes::new().set_modified(modified))
}
