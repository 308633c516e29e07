//! Sources that are tars: those that `ADD` extracts, and those that `COPY --from` downloads.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Component, Path, PathBuf};

use tempfile::NamedTempFile;

use super::bundle::{Bundle, Content, describe, unusable};
use super::pattern::{Pattern, clean, fixed_part};

const BLOCK_BYTES: usize = 512;

/// The tar that `path` holds, if it holds one. Its content decides, and not its name.
pub fn open(path: &Path) -> io::Result<Option<impl Read + use<>>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut plain: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    };
    let mut first = [0; BLOCK_BYTES];
    let is_tar = plain.read_exact(&mut first).is_ok()
        && tar::Archive::new(&first[..]).entries()?.raw(true).next().is_some_and(|entry| entry.is_ok());
    Ok(is_tar.then(|| io::Cursor::new(first).chain(plain)))
}

pub fn add_entries(mut tar: impl Read, bundle: &mut Bundle) -> io::Result<()> {
    let added = dsec_archive::for_each_entry(&mut tar, |path, entry| {
        if path.components().any(|component| component == Component::ParentDir) {
            return Err(unusable(format!("its entry {path:?} climbs out of the destination")));
        }
        match describe(entry)? {
            Some((attributes, content)) if clean(path) != Path::new("") => {
                bundle.append(&clean(path), attributes, content)
            }
            _ => Ok(()),
        }
    });
    // A compressor's checksum comes last.
    let checked = added.and_then(|()| io::copy(&mut tar.take(dsec_archive::MAX_BYTES), &mut io::sink()));
    checked
        .map(drop)
        .map_err(|error| if error.raw_os_error().is_some() { error } else { unusable(error.to_string()) })
}

/// A source in another stage. That may have no shell, so wildcards are matched here, in a download of
/// the path before the first of them.
#[derive(Debug)]
pub struct Selection {
    pub download: PathBuf,
    wildcards: Vec<Pattern>,
}

impl Selection {
    pub fn new(source: &str) -> Result<Self, String> {
        let (path, fixed) = (clean(source), fixed_part(&clean(source)));
        let wildcards =
            path.iter().skip(fixed.iter().count()).map(|part| Pattern::new(&part.to_string_lossy()));
        Ok(Self { wildcards: wildcards.collect::<Result<_, _>>()?, download: Path::new("/").join(fixed) })
    }

    pub fn add(&self, download: NamedTempFile, bundle: &mut Bundle) -> io::Result<()> {
        // The first name of a file need not be selected, so a later one is read from where that is.
        let (mut files, mut again) = (HashMap::new(), download.reopen()?);
        dsec_archive::for_each_entry(download.reopen()?, |path, entry| {
            let (path, position) = (clean(path), entry.raw_file_position());
            let (attributes, content) = match describe(entry)? {
                Some((attributes, Content::File { size_bytes, data, .. })) => {
                    files.insert(path.clone(), (position, size_bytes, attributes.clone()));
                    (attributes, Content::File { size_bytes, data, identity: Some((0, position)) })
                }
                Some((_, Content::HardLink(first))) => {
                    let (position, size_bytes, attributes) = files
                        .get(&first)
                        .cloned()
                        .ok_or_else(|| unusable(format!("{path:?} is a link to no file")))?;
                    again.seek(io::SeekFrom::Start(position))?;
                    (
                        attributes,
                        Content::File { size_bytes, data: &mut again, identity: Some((0, position)) },
                    )
                }
                Some(other) => other,
                None => return Ok(()),
            };
            let mut parts = path.iter().skip(1);
            if !self.wildcards.iter().all(|wildcard| parts.next().is_some_and(|part| wildcard.matches(part)))
            {
                return Ok(());
            }
            match parts.collect::<PathBuf>() {
                below if below != Path::new("") => bundle.add(&below, attributes, content),
                _ => bundle.add_source(Path::new(path.file_name().unwrap_or_default()), attributes, content),
            }
        })
    }
}
