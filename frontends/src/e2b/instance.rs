//! A sandbox as E2B has it.
//!
//! ```text
//!            pause, or the timeout with autoPause
//! running ─────────────────────────────────────────▶ paused
//!    │    ◀─────────────────────────────────────────
//!    │       connect, or a request with autoResume
//!    └── kill, or the timeout ──▶ gone
//! ```
//!
//! In dsec any work wakes a paused sandbox. So work begins with [`Instance::awake`].

use std::collections::BTreeMap;
use std::time::Duration;

use dsec_proto::Body;
use dsec_proto::limits::{MAX_SECONDS, within};
use dsec_proto::message::{Annotate, Inspect, List, Pair, SandboxInfo, SetDeadline};
use dsec_sdk::{Client, Command, ErrorKind, Sandbox};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::error::{Error, Result};
use super::network::Egress;

/// Of the label that lists go by, and of the annotation.
const NAME: &str = "e2b";

pub const DEFAULT_TIMEOUT_S: u32 = 300;

/// For a template's ready command to succeed.
pub const READY_TIMEOUT_S: u32 = 120;
const READY_INTERVAL: Duration = Duration::from_millis(100);

/// How much of a failed command's output its error has.
pub const TAIL_BYTES: usize = 2048;

/// What the node keeps for us with each sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    /// These three are the template's.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub ready_command: Option<Vec<String>>,
    /// As it was first given.
    pub timeout_s: u32,
    pub auto_pause: bool,
    pub auto_resume: bool,
    pub egress: Egress,
    /// Its ports need a token even where the server does not.
    pub has_private_ports: bool,
    pub mask_request_host: Option<String>,
}

impl Record {
    pub fn label() -> Pair {
        Pair::new(NAME, "sandbox")
    }

    /// The calls that complete a new sandbox. Its timeout does not count the wait until it is ready.
    pub fn first_calls(&self, sandbox: &str) -> Vec<Body> {
        let timeout_s = if self.ready_command.is_some() { 2 * READY_TIMEOUT_S } else { self.timeout_s };
        vec![self.deadline(sandbox, timeout_s).into(), self.annotation(sandbox).into()]
    }

    pub fn annotation(&self, sandbox: &str) -> Annotate {
        let json = serde_json::to_string(self).expect("it has only texts, numbers and switches");
        Annotate { sandbox: sandbox.into(), annotations: vec![Pair::new(NAME, json)] }
    }

    fn deadline(&self, sandbox: &str, timeout_s: u32) -> SetDeadline {
        SetDeadline {
            sandbox: sandbox.into(),
            in_s: Some(timeout_s.into()),
            pauses: self.auto_pause,
            unix_s: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Instance {
    pub client: Client,
    pub info: SandboxInfo,
    pub record: Record,
}

impl Instance {
    pub fn new(client: &Client, mut info: SandboxInfo) -> Result<Self> {
        let annotation = info.annotations.take().into_iter().flatten().find(|pair| pair.name == NAME);
        match annotation.and_then(|pair| serde_json::from_str(&pair.value).ok()) {
            Some(record) => Ok(Self { client: client.clone(), info, record }),
            None => Err(Error::gone(format!("the sandbox {} was not made through E2B's API", info.id))),
        }
    }

    pub async fn find(client: &Client, id: &str) -> Result<Self> {
        Self::new(client, inspect(client, id).await?)
    }

    /// For the calls that ask only whether it is there. To any other, a lost sandbox is a fault of the platform.
    pub async fn find_unless_lost(client: &Client, id: &str) -> Result<Self> {
        match inspect(client, id).await {
            Err(error) if error.kind() == ErrorKind::SandboxLost => Err(Error::gone(error)),
            found => Self::new(client, found?),
        }
    }

    pub async fn all(client: &Client) -> Result<Vec<Self>> {
        let found =
            client.collect::<SandboxInfo, _>(List { labels: vec![Record::label()] }, |info| info).await?;
        Ok(found.into_iter().filter_map(|info| Self::new(client, info).ok()).collect())
    }

    pub fn id(&self) -> &str {
        &self.info.id
    }

    pub fn sandbox(&self) -> Sandbox {
        self.client.sandbox(self.id())
    }

    /// A deadline that pauses is used up just before the pause.
    pub fn is_paused(&self) -> bool {
        self.info.state == "paused" || self.info.deadline_unix_s.is_none()
    }

    pub fn require_running(self, status: StatusCode) -> Result<Self> {
        if self.is_paused() {
            return Err(Error::new(
                status,
                format!("the sandbox {} is paused: connect to it first", self.id()),
            ));
        }
        Ok(self)
    }

    /// For a request to the sandbox's own address.
    pub async fn awake(mut self) -> Result<Self> {
        if self.is_paused() && self.record.auto_resume {
            self.resume(self.record.timeout_s.max(DEFAULT_TIMEOUT_S)).await?;
        } else if self.is_paused() && self.info.state != "paused" {
            // Work that came in the moment of its timeout may have woken it.
            self.sandbox().pause().await?;
        }
        self.require_running(StatusCode::NOT_FOUND).map_err(Error::gone)
    }

    /// The deadline comes first, since the old one may have passed.
    pub async fn resume(&mut self, timeout_s: u32) -> Result<()> {
        self.set_timeout(timeout_s).await?;
        self.sandbox().resume().await?;
        self.info.state = "running".into();
        Ok(())
    }

    pub async fn set_timeout(&mut self, timeout_s: u32) -> Result<()> {
        self.info = self.client.ask(self.record.deadline(self.id(), check_timeout(timeout_s)?)).await?;
        Ok(())
    }
}

/// Fails if it has ended.
async fn inspect(client: &Client, id: &str) -> dsec_sdk::Result<SandboxInfo> {
    let info: SandboxInfo = client.ask(Inspect { sandbox: id.into() }).await?;
    if info.state == "stopping" {
        // Its info does not say whether it was stopped or lost, but the refusal of this call does.
        client.sandbox(id).resume().await?;
    }
    Ok(info)
}

pub fn check_timeout(timeout_s: u32) -> Result<u32> {
    within("the timeout in seconds", f64::from(timeout_s), 0.0..=MAX_SECONDS)?;
    Ok(timeout_s)
}

/// Repeats a template's ready command until it succeeds, unless the start command fails first.
pub async fn until_ready(sandbox: &Sandbox, ready_command: &[String]) -> Result<()> {
    let failed = |why: String| Error::new(StatusCode::UNPROCESSABLE_ENTITY, why);
    let repeat = async {
        loop {
            let is_ready = sandbox.run(Command::new(ready_command)).await?.exit.succeeded();
            if let Some(code) = sandbox.info().await?.main_exit_code.filter(|code| *code != 0) {
                let output = tail(&sandbox.logs().await?);
                return Err(failed(format!("the template's start command exited with {code}: {output}")));
            }
            if is_ready {
                return Ok(());
            }
            sleep(READY_INTERVAL).await;
        }
    };
    let outcome = timeout(Duration::from_secs(READY_TIMEOUT_S.into()), repeat).await;
    outcome
        .map_err(|_| failed(format!("the template's ready command did not succeed in {READY_TIMEOUT_S} s")))?
}

pub fn tail(output: &[u8]) -> String {
    String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL_BYTES)..]).trim().into()
}
