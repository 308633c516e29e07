//! A sandbox's users, as its own files have them now, and paths from their homes.

use std::collections::HashMap;

use dsec_sdk::{Client, ErrorKind};
use hyper::StatusCode;
use tokio::sync::OnceCell;

use super::error::{Error, Result};
use super::transfer::Reader;

/// The workload writes these files, so their size is not trusted.
const MAX_DATABASE_BYTES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 256;

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";

#[derive(Clone, Debug)]
pub struct User {
    client: Client,
    sandbox: String,
    /// A name or a number, perhaps with `:group`.
    pub spec: String,
    passwd: OnceCell<String>,
}

/// Of users and of groups, by their numbers.
pub struct Names {
    pub users: HashMap<u32, String>,
    pub groups: HashMap<u32, String>,
}

impl User {
    pub fn new(client: &Client, sandbox: &str, spec: &str) -> Self {
        Self { client: client.clone(), sandbox: sandbox.into(), spec: spec.into(), passwd: OnceCell::new() }
    }

    /// Fails if there is no such user. As for commands, root and numbers need no entry.
    pub async fn home(&self) -> Result<&str> {
        let user = self.spec.split(':').next().unwrap_or_default();
        let uid = if user == "root" { "0" } else { user };
        let entry =
            records(self.passwd().await?).find(|[name, _, own_uid, ..]| *name == user || *own_uid == uid);
        match entry {
            Some([_, _, _, _, _, home]) if home.starts_with('/') => Ok(home),
            None if uid == "0" => Ok("/root"),
            None if uid.parse::<u32>().is_err() => {
                Err(Error::new(StatusCode::UNAUTHORIZED, format!("the sandbox has no user '{user:.64}'")))
            }
            _ => Ok("/"),
        }
    }

    /// A relative path starts from the user's home, with or without a `~`.
    pub async fn resolve(&self, path: &str) -> Result<String> {
        match path.strip_prefix('~') {
            None if path.starts_with('/') => Ok(join("/", path)),
            None => Ok(join(self.home().await?, path)),
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                Ok(join(self.home().await?, &format!(".{rest}")))
            }
            Some(_) => Err(Error::invalid("a path cannot begin with another user's ~")),
        }
    }

    pub async fn names(&self) -> Result<Names> {
        let (passwd, group) = tokio::try_join!(self.passwd(), self.read(GROUP))?;
        Ok(Names { users: by_number(passwd), groups: by_number(&group) })
    }

    async fn passwd(&self) -> Result<&str> {
        Ok(self.passwd.get_or_try_init(|| self.read(PASSWD)).await?)
    }

    /// A file that cannot be read has no entries.
    async fn read(&self, path: &str) -> Result<String> {
        match Reader::open(&self.client, &self.sandbox, path).await {
            Err(error) if error.kind() == ErrorKind::File => Ok(String::new()),
            reader => Ok(String::from_utf8_lossy(&reader?.up_to(MAX_DATABASE_BYTES).await?).into()),
        }
    }
}

/// An absolute path with no `.` and no `..` in it.
pub fn join(folder: &str, path: &str) -> String {
    let (start, mut parts) = (if path.starts_with('/') { "" } else { folder }, Vec::new());
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/"))
}

/// The first fields of each line, with missing ones empty.
fn records(database: &str) -> impl DoubleEndedIterator<Item = [&str; 6]> {
    database.lines().filter(|line| !line.is_empty()).map(|line| {
        let mut fields = line.trim().split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// Of two names for a number, the first counts.
fn by_number(database: &str) -> HashMap<u32, String> {
    let entries = records(database).rev().filter(|[name, ..]| name.len() <= MAX_NAME_BYTES);
    entries.filter_map(|[name, _, number, ..]| Some((number.parse().ok()?, name.to_owned()))).collect()
}
