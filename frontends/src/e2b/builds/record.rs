//! A build's status and log. Until it ends they are a file in a sandbox of their own, whose id is the build's. Then
//! that file goes to the [`shelf`]. So a build that is in neither place was cut short.

use std::str::FromStr;
use std::time::Duration;

use dsec_proto::SandboxId;
use dsec_proto::message::{Inspect, SandboxInfo};
use dsec_sdk::{Client, ErrorKind, Sandbox};
use serde::de::IntoDeserializer;
use serde::de::value::Error as NotALevel;
use serde::{Deserialize, Serialize};

use super::{lease, shelf};
use crate::e2b::error::{Error, Result};
use crate::e2b::json::{micros, now, timestamp};
use crate::e2b::template::uuid;
use crate::e2b::transfer::Reader;

/// The log has limits that keep it well below this.
const MAX_RECORD_BYTES: usize = 8 << 20;

const DRAFT_PATH: &str = "/draft";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub template: String,
    pub tags: Vec<String>,
    pub cpu_count: Option<u16>,
    pub memory_mb: Option<u32>,
    pub status: Status,
    pub log: Vec<Entry>,
    pub reason: Option<Reason>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    timestamp: String,
    pub level: Level,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reason {
    pub message: String,
    /// `base`, a number from 1, or `finalize`. Clients find the line of their program by it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

impl FromStr for Level {
    type Err = NotALevel;

    fn from_str(text: &str) -> std::result::Result<Self, NotALevel> {
        Self::deserialize(text.into_deserializer())
    }
}

impl Record {
    pub fn note(&mut self, level: Level, message: String) {
        self.log.push(Entry { timestamp: timestamp(micros(now().as_secs_f64())), level, message });
    }
}

pub struct Build {
    pub client: Client,
    pub holder: Sandbox,
}

impl Build {
    /// It is forgotten unless it is started in time.
    pub async fn open(client: &Client, record: &Record, time_s: u32) -> Result<Self> {
        let holder =
            lease::create_for(client, shelf::holder(None), Duration::from_secs(time_s.into())).await?;
        let build = Self { client: client.clone(), holder };
        build.write(record).await.map(|()| build)
    }

    pub fn with_id(client: &Client, id: &str) -> Result<Self> {
        let holder: SandboxId = id.replace('-', "").parse().map_err(|_| unknown(id))?;
        Ok(Self { client: client.clone(), holder: client.sandbox(holder.to_string()) })
    }

    pub fn id(&self) -> String {
        uuid(self.holder.id())
    }

    /// A reader gets the old record or the new, and never a part.
    pub async fn write(&self, record: &Record) -> Result<()> {
        let json = serde_json::to_vec(record).map_err(Error::of_platform)?;
        self.holder.write_file(DRAFT_PATH, &json, None).await?;
        Ok(self.holder.move_file(DRAFT_PATH, shelf::PATH).await?)
    }

    pub async fn close(&self, record: &Record) -> Result<()> {
        self.write(record).await?;
        shelf::keep(&self.holder, &shelf::record(&self.id())).await
    }

    pub async fn read(&self, template: &str) -> Result<Record> {
        // The holder goes only after the record is on the shelf, so it is asked first.
        let json = match self.read_holder().await {
            Ok(json) => json,
            Err(error) => match shelf::open(&self.client, &shelf::record(&self.id())).await? {
                Some((_holder, reader)) => reader.up_to(MAX_RECORD_BYTES).await?,
                None if error.is_gone => return Ok(cut_short()),
                None => return Err(error),
            },
        };
        let record = serde_json::from_slice::<Record>(&json).ok();
        record.filter(|record| record.template == template).ok_or_else(|| unknown(&self.id()))
    }

    async fn read_holder(&self) -> Result<Vec<u8>> {
        let info = match self.client.ask::<SandboxInfo>(Inspect { sandbox: self.holder.id().into() }).await {
            Err(error) if error.kind() == ErrorKind::SandboxLost => return Err(Error::gone(error)),
            info => info?,
        };
        if !info.labels.contains(&lease::label()) {
            return Err(unknown(&self.id()));
        }
        Reader::open(&self.client, &info.id, shelf::PATH).await?.up_to(MAX_RECORD_BYTES).await
    }
}

fn unknown(id: &str) -> Error {
    Error::not_found(format!("the template has no build '{id:.64}'"))
}

fn cut_short() -> Record {
    let message =
        "there is no record of this build: it was not started in time, or its server stopped. Build it again";
    Record {
        status: Status::Error,
        reason: Some(Reason { message: message.into(), step: None }),
        ..Record::default()
    }
}
