//! Images that are disks.

use std::io::{Read, Write};

use super::draft::Draft;
use crate::archive::blame;
use crate::blob::BlobWriter;
use crate::disk::shared::LayerWriter;
use crate::disk::source::{self, Format};
use crate::disk::{qcow2, runs};
use crate::error::IoResultExt;
use crate::objects::Temp;
use crate::store::Store;
use crate::{Config, Error, Image, Layer, Limit};

impl Store {
    /// Makes an image of the disk `below`, under what [`Disk::export`](crate::disk::Disk::export) wrote of the
    /// layers over those. `changes` is not trusted.
    pub fn add_disk_layer(
        &self,
        project: &str,
        name: &str,
        below: &[Layer],
        changes: impl Read,
        config: Config,
    ) -> Result<Image, Error> {
        self.publish(project, name, true, |draft| {
            let Some(Layer { digest, disk_bytes: Some(disk_bytes), .. }) = below.last() else {
                return Err(Error::bad_disk("there is no disk beneath the changes"));
            };
            draft.keep(below)?;
            let (file, beneath) = (draft.temp("blob")?, self.open_blob(digest)?);
            let mut out = LayerWriter::new(BlobWriter::new(file.file(), file.path())?, Some(&beneath))?;
            runs::read(changes, *disk_bytes, |run| out.add(run))?;
            if out.is_empty() {
                return Ok((below.to_vec(), config));
            }
            let layer = out.finish(*disk_bytes)?;
            Ok(([below, &[draft.add(file, layer)?]].concat(), config))
        })
    }
}

impl Draft<'_> {
    /// `plain` comes from [`crate::archive::decompress`].
    pub(super) fn import_disk(&self, format: Format, plain: impl Read) -> Result<Layer, Error> {
        let file = self.temp("blob")?;
        let mut out = LayerWriter::new(BlobWriter::new(file.file(), file.path())?, None)?;
        let disk_bytes = match format {
            Format::Raw => source::read_raw(plain, |run| out.add(run))?,
            Format::Qcow2 => {
                let spool = self.spool(plain)?;
                qcow2::read(spool.file(), spool.path(), |run| out.add(run))?
            }
        };
        let layer = out.finish(disk_bytes)?;
        self.add(file, layer)
    }

    /// A qcow2's clusters lie in any order.
    fn spool(&self, mut plain: impl Read) -> Result<Temp, Error> {
        let (spool, mut buffer, mut bytes) = (self.temp("qcow2")?, vec![0; 1 << 20], 0_u64);
        while let length @ 1.. = plain.read(&mut buffer).map_err(blame)? {
            bytes += length as u64;
            Limit::TotalBytes.check(bytes)?;
            spool.file().write_all(&buffer[..length]).during("write", spool.path())?;
        }
        Ok(spool)
    }
}
