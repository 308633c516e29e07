//! Follows a path as the kernel does, but one name at a time. The tree is that of the working directory.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// The kernel's own limit.
const MAX_LINKS: u32 = 40;

#[derive(Debug)]
pub enum End {
    /// The path, with no link left in it. It need not exist.
    Reached(PathBuf),
    /// What the path had become by then, after so many links.
    Stopped { rest: PathBuf, links: u32 },
}

/// Asks `may_pass` before it looks at a name, by that name's whole path.
pub fn follow(path: &Path, mut may_pass: impl FnMut(&Path) -> bool) -> io::Result<End> {
    let backwards = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let (mut here, mut ahead, mut links) = (PathBuf::from("/"), backwards(path), 0);
    while let Some(name) = ahead.pop() {
        match name.as_encoded_bytes() {
            b"/" => here = name.into(),
            b"." => {}
            b".." => _ = here.pop(),
            _ => {
                here.push(name);
                if !may_pass(&here) {
                    here.extend(ahead.iter().rev());
                    return Ok(End::Stopped { rest: here, links });
                }
                match std::fs::read_link(relative(&here)) {
                    Ok(_) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                    Ok(target) => {
                        here.pop();
                        ahead.extend(backwards(&target));
                        links += 1;
                    }
                    Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
    Ok(End::Reached(here))
}

/// As [`follow`], and adds the names that it passes to `passed`. Gives the end, if it gets there.
pub fn trace(
    path: &Path,
    passed: &mut BTreeSet<PathBuf>,
    may_pass: impl Fn(&Path) -> bool,
) -> io::Result<Option<PathBuf>> {
    let end = follow(path, |name| may_pass(name).then(|| passed.insert(name.to_owned())).is_some())?;
    Ok(if let End::Reached(end) = end { Some(end) } else { None })
}

/// An absolute path, as it is from the root of a view.
pub fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}
