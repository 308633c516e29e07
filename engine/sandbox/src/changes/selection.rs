//! The paths that a caller wants packed.

use super::Limit;
use crate::rootfs;

const MAX_PATHS: usize = 4096;

/// Paths from the root, as lists of names. They are sorted, and none is inside another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection(pub(super) Vec<Vec<String>>);

impl Selection {
    /// Relative paths start at `workdir`. An error says what is wrong with which path.
    pub fn new(paths: &[String], workdir: &str) -> Result<Self, String> {
        if !(1..=MAX_PATHS).contains(&paths.len()) {
            return Err(format!("paths must have from 1 to {MAX_PATHS} items, not {}", paths.len()));
        }
        let parse = |path| names_of(path, workdir).map_err(|why| format!("cannot pack '{path:.256}': {why}"));
        let mut paths = paths.iter().map(String::as_str).map(parse).collect::<Result<Vec<_>, _>>()?;
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        Ok(Self(paths))
    }
}

/// No link is followed on the way to a selected path, so `..` can be resolved by the text alone.
fn names_of(path: &str, workdir: &str) -> Result<Vec<String>, String> {
    if path.is_empty() || path.contains('\0') {
        return Err("a path cannot be empty or hold a NUL byte".into());
    }
    let start = if path.starts_with('/') { "" } else { workdir };
    let mut names = Vec::new();
    for name in start.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => _ = names.pop().ok_or("it climbs out of the root")?,
            _ => names.push(name.to_owned()),
        }
    }
    let joined = names.join("/");
    let sizes = [
        (Limit::NameBytes, names.iter().map(String::len).max().unwrap_or(0)),
        (Limit::PathBytes, joined.len() + 1),
        (Limit::Depth, names.len()),
    ];
    match sizes.into_iter().find(|(limit, size)| *size as u64 > limit.max()) {
        Some((limit, _)) => Err(format!("it is over the limit of {limit}")),
        // Overlayfs merges the roots of layers even if one is marked opaque.
        None if names.is_empty() => {
            Err("a layer cannot replace the root; leave out paths to pack all".into())
        }
        None if rootfs::is_provided(joined.as_bytes()) => Err("the node provides it to every sandbox".into()),
        None => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(paths: &[&str]) -> Result<Vec<String>, String> {
        let paths: Vec<_> = paths.iter().map(ToString::to_string).collect();
        Ok(Selection::new(&paths, "/work")?.0.iter().map(|names| names.join("/")).collect())
    }

    #[test]
    fn a_path_inside_another_is_dropped() {
        let selected = select(&["/a/b", "/a-b", "//a/", "src/./x", "../work/src/x/y", "/a", "/device"]);
        assert_eq!(selected.unwrap(), ["a", "a-b", "device", "work/src/x"]);
    }

    #[test]
    fn what_no_layer_can_hold_is_refused() {
        for path in ["", "a\0", "/", "..", "../..", "/proc/1", "/dev", "/etc/hosts", &"a/".repeat(300)] {
            assert!(select(&[path]).is_err(), "{path}");
        }
        assert!(select(&[]).is_err());
    }
}
