//! What a node finds out about a bucket before it relies on it.

use std::io;
use std::time::Duration;

use object_store::{ObjectStoreExt, PutMode, UpdateVersion};

use super::client::{Client, Reply, describe, if_found, is_bucket_missing};
use crate::Error;
use crate::error::IoResultExt;
use crate::objects::nonce;

/// Somebody is waiting to hear what is wrong.
const PATIENCE: Duration = Duration::from_secs(5);

const NO_CONDITIONS: &str = "the server lacks conditional writes (If-None-Match and If-Match), without which nodes \
                             could delete each other's layers";

impl Client {
    /// Makes one of each kind of request, in `folder`. It reads first, since some servers make a missing bucket.
    pub fn check(&self, folder: &str) -> Result<(), Error> {
        let key = || format!("{folder}/{}", nonce());
        let fail = |why: String| Err(io::Error::other(why)).during("use", &self.locate(""));

        let read = async || if_found(self.s3.get(&self.path(&key())?).await).map(drop);
        let write = async || {
            let key = key();
            self.put_once(&key, "".into(), PutMode::Overwrite).await?;
            self.s3.delete(&self.path(&key)?).await
        };
        if let Err(error) = self.repeat_for(PATIENCE, read).and_then(|()| self.repeat_for(PATIENCE, write)) {
            return fail(self.explain(&error));
        }
        let try_conditions = async || {
            let key = key();
            let hold = self.do_conditions_hold(&key).await;
            if_found(self.s3.delete(&self.path(&key)?).await).and(hold)
        };
        match self.repeat_for(PATIENCE, try_conditions) {
            Ok(true) => self.list(folder, "").map(drop),
            Ok(false) => fail(NO_CONDITIONS.into()),
            Err(error) => {
                fail(format!("a conditional write failed. Perhaps {NO_CONDITIONS}: {}", describe(&error)))
            }
        }
    }

    async fn do_conditions_hold(&self, key: &str) -> Reply<bool> {
        let put = async |content: &'static str, mode| self.put_once(key, content.into(), mode).await;
        if !put("first", PutMode::Create).await? || put("second", PutMode::Create).await? {
            return Ok(false);
        }
        let e_tag = self.s3.head(&self.path(key)?).await?.e_tag;
        let if_first = || PutMode::Update(UpdateVersion { e_tag: e_tag.clone(), version: None });
        if !put("third", if_first()).await? || put("fourth", if_first()).await? {
            return Ok(false);
        }
        self.s3.delete(&self.path(key)?).await?;
        Ok(!put("fifth", if_first()).await?)
    }

    fn explain(&self, error: &object_store::Error) -> String {
        use object_store::Error::{PermissionDenied, Unauthenticated};
        let cause = describe(error);
        match error {
            _ if is_bucket_missing(error) => format!("the bucket {:?} does not exist", self.name.bucket),
            _ if !self.has_key => format!(
                "{cause}. AWS_ACCESS_KEY_ID is not set, so the credentials are those of the host's or the pod's role. \
                 sudo passes variables on only with -E, and ~/.aws is not read"
            ),
            PermissionDenied { .. } | Unauthenticated { .. } => format!(
                "the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are wrong, or may not get, put, delete \
                 and list there: {cause}"
            ),
            _ => format!("{cause}. Check AWS_ENDPOINT_URL and AWS_REGION"),
        }
    }
}
