//! The folder that `COPY` and `ADD` read. Links are resolved as if it were the root, so nothing outside is read.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dsec_archive::Extras;
use walkdir::WalkDir;

use super::bundle::{Attributes, Bundle, Content, unusable};
use super::extract;
use super::pattern::{Ignore, Pattern, clean, has_wildcard};

/// In one path, as in Linux.
const MAX_LINKS: usize = 40;

#[derive(Debug)]
pub struct Context {
    pub root: PathBuf,
    pub ignore: Ignore,
}

impl Context {
    /// Adds what `source` names: a file, a folder's contents or, with `extracts`, a tar's.
    /// Only a source that `may_be_absent` may match nothing.
    pub fn add(
        &self,
        source: &str,
        may_be_absent: bool,
        extracts: bool,
        bundle: &mut Bundle,
    ) -> io::Result<()> {
        let mut count = 0;
        for path in self.matches(&clean(source))? {
            let Some((real, metadata)) = self.resolve(&path)? else { continue };
            let on_disk = self.root.join(&real);
            if metadata.is_dir() {
                bundle.add_source(Path::new(""), attributes(&metadata), Content::Folder)?;
                let kept = self.add_contents(&real, bundle)?;
                count += usize::from(kept > 0 || !self.ignore.excludes(&real));
            } else if metadata.is_file() && !self.ignore.excludes(&real) {
                count += 1;
                if extracts
                    && bundle.takes(Path::new(path.file_name().unwrap_or_default()))
                    && let Some(tar) = extract::open(&on_disk)?
                {
                    extract::add_entries(tar, bundle).map_err(|error| naming(&path, &error))?;
                    continue;
                }
                let mut file = open(&on_disk)?;
                let content = file_content(&mut file, &metadata);
                bundle.add_source(
                    Path::new(path.file_name().unwrap_or_default()),
                    attributes(&metadata),
                    content,
                )?;
            }
        }
        if count == 0 && !may_be_absent {
            let is_ignored = self.ignore.excludes(&clean(source));
            let why = if is_ignored { "is excluded by .dockerignore" } else { "is not in the context" };
            return Err(unusable(format!("'{source:.256}' {why}")));
        }
        Ok(())
    }

    fn matches(&self, pattern: &Path) -> io::Result<Vec<PathBuf>> {
        let mut paths = vec![PathBuf::new()];
        for part in pattern {
            if !has_wildcard(part) {
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let wildcard = Pattern::new(&part.to_string_lossy()).map_err(unusable)?;
            for folder in std::mem::take(&mut paths) {
                let Some((real, _)) = self.resolve(&folder)?.filter(|found| found.1.is_dir()) else {
                    continue;
                };
                for entry in fs::read_dir(self.root.join(real))? {
                    let name = entry?.file_name();
                    paths.extend(wildcard.matches(&name).then(|| folder.join(name)));
                }
            }
        }
        paths.sort();
        Ok(paths)
    }

    /// Where `path` leads within the context, if anywhere.
    fn resolve(&self, path: &Path) -> io::Result<Option<(PathBuf, Metadata)>> {
        let backwards = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut real, mut pending, mut links) = (PathBuf::new(), backwards(path), 0);
        while let Some(part) = pending.pop() {
            real = clean(real.join(part));
            if self.ignore.excludes_all_of(&real) {
                return Ok(None);
            }
            match fs::read_link(self.root.join(&real)) {
                Ok(_) if self.ignore.excludes(&real) => return Ok(None),
                Ok(_) if links == MAX_LINKS => return Err(unusable(format!("{path:?} is a loop of links"))),
                Ok(target) => {
                    links += 1;
                    real.pop();
                    pending.extend(backwards(&target));
                }
                Err(error) => match error.kind() {
                    ErrorKind::InvalidInput => {}
                    ErrorKind::NotFound | ErrorKind::NotADirectory => return Ok(None),
                    _ => return Err(naming(path, &error)),
                },
            }
        }
        let metadata = self.root.join(&real).metadata()?;
        Ok(Some((real, metadata)))
    }

    /// Links below `folder` stay links. Gives the number of entries.
    fn add_contents(&self, folder: &Path, bundle: &mut Bundle) -> io::Result<usize> {
        let (top, mut count) = (self.root.join(folder), 0);
        let below = |path: &Path| path.strip_prefix(&top).unwrap_or(path).to_owned();
        let walk = WalkDir::new(&top).min_depth(1).sort_by_file_name().into_iter();
        for entry in
            walk.filter_entry(|entry| !self.ignore.excludes_all_of(&folder.join(below(entry.path()))))
        {
            let entry = entry?;
            let (path, metadata) = (below(entry.path()), entry.path().symlink_metadata()?);
            if !self.ignore.excludes(&folder.join(&path)) {
                count += usize::from(add_entry(bundle, &path, entry.path(), &metadata, (0, 0))?);
            }
        }
        Ok(count)
    }
}

/// Adds what is `on_disk` as `path`. Gives whether it is of a kind that can be copied.
pub fn add_entry(
    bundle: &mut Bundle,
    path: &Path,
    on_disk: &Path,
    metadata: &Metadata,
    owner: (u64, u64),
) -> io::Result<bool> {
    let mut file;
    let content = match metadata.file_type() {
        kind if kind.is_dir() => Content::Folder,
        kind if kind.is_symlink() => Content::Symlink(fs::read_link(on_disk)?),
        kind if kind.is_file() => {
            file = open(on_disk)?;
            file_content(&mut file, metadata)
        }
        _ => return Ok(false),
    };
    bundle.add(path, Attributes { owner, ..attributes(metadata) }, content).map(|()| true)
}

fn attributes(metadata: &Metadata) -> Attributes {
    Attributes {
        mode: metadata.mode(),
        owner: (0, 0),
        modified_unix_s: metadata.mtime().try_into().unwrap_or(0),
        extras: Extras::default(),
    }
}

fn file_content<'a>(data: &'a mut File, metadata: &Metadata) -> Content<'a> {
    let identity = (metadata.nlink() > 1).then(|| (metadata.dev(), metadata.ino()));
    Content::File { size_bytes: metadata.len(), data, identity }
}

fn open(path: &Path) -> io::Result<File> {
    File::open(path).map_err(|error| naming(path, &error))
}

fn naming(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
