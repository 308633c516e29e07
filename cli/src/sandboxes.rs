//! `dsec cp` and `dsec stop`, and how commands name sandboxes.

use std::path::Path;

use anyhow::{Result, bail};
use dsec_proto::SandboxId;
use dsec_sdk::{Client, Sandbox, Search};

use crate::options::Labels;
use crate::output;

#[derive(Debug, clap::Args)]
pub struct CpArgs {
    /// A local path, or ID:PATH
    source: String,
    /// ID:PATH, or a local path. If it is a folder, the copy goes inside
    destination: String,
}

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// Sandboxes' ids, or the start of each
    #[arg(required_unless_present = "labels", conflicts_with = "labels")]
    ids: Vec<String>,
    #[command(flatten)]
    labels: Labels,
}

pub async fn cp(args: CpArgs) -> Result<()> {
    let client = Client::from_env().await?;
    match (in_sandbox(&args.source), in_sandbox(&args.destination)) {
        // `folder/.` means the folder's contents, as it does to `cp`.
        (None, Some((id, path))) if args.source == "." || args.source.ends_with("/.") => {
            find(&client, id).await?.upload(Path::new(&args.source), path).await?;
        }
        (None, Some((id, path))) => {
            find(&client, id).await?.upload_into(Path::new(&args.source), path).await?
        }
        (Some((id, path)), None) => {
            // The name comes from the user, never from the sandbox.
            let local = Path::new(&args.destination);
            let name = Path::new(path).file_name().filter(|_| local.is_dir() && !path.ends_with("/."));
            find(&client, id)
                .await?
                .download(path, &name.map_or(local.to_owned(), |name| local.join(name)))
                .await?;
        }
        _ => bail!("exactly one of the two paths must be ID:PATH; write a local one with a colon as ./a:b"),
    }
    Ok(())
}

fn in_sandbox(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(id, _)| !id.contains('/'))
}

pub async fn stop(selection: Selection) -> Result<()> {
    let client = Client::from_env().await?;
    match selection.labels() {
        Some(labels) => output::lines([format!("stopped {}", client.stop(&labels).await?)]),
        None => {
            selection.for_each_id(&client, async |id, sandbox| sandbox.stop().await.map(|()| id.into())).await
        }
    }
}

impl Selection {
    /// `None` if it is by ids.
    pub fn labels(&self) -> Option<Vec<(&str, &str)>> {
        self.ids.is_empty().then(|| self.labels.pairs())
    }

    /// Prints the line that `act` gives for each. One that has gone already does not hold up the others.
    pub async fn for_each_id(
        &self,
        client: &Client,
        mut act: impl AsyncFnMut(&str, Sandbox) -> dsec_sdk::Result<String>,
    ) -> Result<()> {
        let mut failures = Vec::new();
        for id in &self.ids {
            match async { anyhow::Ok(act(id, find(client, id).await?).await?) }.await {
                Ok(line) => output::lines([line])?,
                Err(error) => failures.push(error.to_string()),
            }
        }
        if failures.is_empty() { Ok(()) } else { bail!(failures.join("; ")) }
    }
}

/// The live sandbox whose id is, or begins with, `id`.
pub async fn find(client: &Client, id: &str) -> Result<Sandbox> {
    Ok(client.attach(&complete(client, id).await?).await?)
}

pub async fn find_even_if_ended(client: &Client, id: &str) -> Result<Sandbox> {
    Ok(client.sandbox(complete(client, id).await?))
}

/// Live sandboxes come first, so that a short prefix stays good as ended ones pile up.
pub async fn complete(client: &Client, id: &str) -> Result<String> {
    if id.parse::<SandboxId>().is_ok() {
        return Ok(id.to_owned());
    }
    let search = Search::new().id_prefix(id).limit(2).skip_unreachable_nodes();
    for search in [search.clone().live(), search].into_iter().filter(|_| !id.is_empty()) {
        match &client.search(search).await?[..] {
            [] => {}
            [only] => return Ok(only.info.id.clone()),
            _ => bail!("the ids of several sandboxes begin with '{id}'"),
        }
    }
    bail!("no sandbox's id begins with '{id}'")
}
