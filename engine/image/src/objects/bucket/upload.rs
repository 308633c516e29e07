//! Puts a file of any size in the bucket.

use std::io;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use object_store::multipart::MultipartStore;
use object_store::{MultipartId, ObjectStoreExt, PutMode};

use super::client::{Client, if_found};
use crate::error::IoResultExt;
use crate::objects::Temp;
use crate::{Error, parallel};

const PART_BYTES: u64 = 8 << 20;
/// S3's limit.
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

impl Client {
    /// `key` must be used only once.
    pub fn upload(&self, key: &str, file: &Temp) -> Result<(), Error> {
        let size_bytes = file.file().metadata().during("inspect", file.path())?.len();
        if size_bytes <= PART_BYTES {
            return self.put(key, read(file, 0, size_bytes)?, PutMode::Overwrite).map(drop);
        }
        let id = self.repeat("write", key, async || self.s3.create_multipart(&self.path(key)?).await)?;
        self.upload_parts(key, &id, file, size_bytes).inspect_err(|_| {
            let abort = async || self.s3.abort_multipart(&self.path(key)?, &id).await;
            let _ = self.repeat_for(std::time::Duration::ZERO, abort);
        })
    }

    fn upload_parts(&self, key: &str, id: &MultipartId, file: &Temp, size_bytes: u64) -> Result<(), Error> {
        let part_bytes = PART_BYTES.max(size_bytes.div_ceil(MAX_PARTS));
        let starts = (0..size_bytes.div_ceil(part_bytes)).map(|part| part * part_bytes).enumerate();
        let parts = parallel::try_map(PARTS_AT_ONCE, starts, |(number, start)| {
            let part = read(file, start, part_bytes.min(size_bytes - start))?;
            self.repeat("write", key, async || {
                self.s3.put_part(&self.path(key)?, id, number, part.clone().into()).await
            })
        })?;
        let stored_bytes = self.repeat("write", key, async || {
            let path = self.path(key)?;
            let completed = self.s3.complete_multipart(&path, id, parts.clone()).await;
            // If an earlier try got through, the upload is unknown by now and the object is there.
            match if_found(self.s3.head(&path).await)? {
                Some(object) => Ok(object.size),
                None => completed.map(|_| 0),
            }
        })?;
        let short = || io::Error::other(format!("the server kept {stored_bytes} of {size_bytes} bytes"));
        (stored_bytes == size_bytes).then_some(()).ok_or_else(short).during("write", &self.locate(key))
    }
}

fn read(file: &Temp, offset: u64, length: u64) -> Result<Bytes, Error> {
    let mut bytes = vec![0; usize::try_from(length).expect("addresses have 64 bits")];
    file.file().read_exact_at(&mut bytes, offset).during("read", file.path())?;
    Ok(bytes.into())
}
