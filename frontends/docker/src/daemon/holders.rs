//! Empty sandboxes, each of which holds a network's bridge or a volume's files.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use dsec_proto::message::{Create, Pair, SandboxInfo, SystemOptions};
use dsec_sdk::Client;
use serde::Serialize;
use tokio::sync::{Mutex, MutexGuard};

use super::record;
use crate::failure::Result;

/// In a cluster, it puts a sandbox on the node of another.
pub const NEAR_LABEL: &str = "dsec.near";

const PROJECT_LABEL: &str = "com.docker.compose.project";

type Labels = BTreeMap<String, String>;

#[derive(Debug)]
pub struct Holders {
    pub client: Client,
    daemon: String,
    /// Compose's projects, with the ids of their holders. All that a container uses must be on its node.
    projects: RefCell<BTreeSet<(String, String)>>,
    changing: Mutex<()>,
}

impl Holders {
    pub fn new(client: &Client, daemon: &str) -> Self {
        Self {
            client: client.clone(),
            daemon: daemon.into(),
            projects: RefCell::default(),
            changing: Mutex::default(),
        }
    }

    /// One is made at a time, so that each sees the names, subnets and nodes of those before it.
    pub async fn turn(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().await
    }

    /// It goes to the node of `near`, or else to that of the project in `labels`.
    pub async fn make(
        &self,
        (kind, content): (&str, &impl Serialize),
        labels: &Labels,
        near: Option<String>,
        disk_limit_mb: Option<i64>,
    ) -> Result<SandboxInfo> {
        let near = near.or_else(|| self.sibling(labels.get(PROJECT_LABEL)?));
        let request = Create {
            image: "scratch".into(),
            labels: near.map(|id| Pair::new(NEAR_LABEL, id)).into_iter().collect(),
            memory_limit_mb: Some(64),
            cpu_cores_limit: Some(if disk_limit_mb.is_some() { 0.01 } else { 1.0 }),
            disk_limit_mb,
            system: Some(SystemOptions::default().into()),
            ..Create::default()
        };
        let annotate = |sandbox: &str| vec![record::annotation(kind, sandbox, content).into()];
        Ok(self.client.create_then(record::lasting(&self.daemon, request), annotate).await?)
    }

    pub fn note(&self, id: &str, labels: &Labels) {
        self.projects
            .borrow_mut()
            .extend(labels.get(PROJECT_LABEL).map(|project| (project.clone(), id.into())));
    }

    pub async fn remove(&self, id: &str, labels: &Labels) -> Result<()> {
        self.client.sandbox(id).stop().await?;
        if let Some(project) = labels.get(PROJECT_LABEL) {
            self.projects.borrow_mut().remove(&(project.clone(), id.into()));
        }
        Ok(())
    }

    fn sibling(&self, project: &str) -> Option<String> {
        let projects = self.projects.borrow();
        let (own, id) = projects.range((project.to_owned(), String::new())..).next()?;
        (own == project).then(|| id.clone())
    }
}
