//! `dsec export`.

use anyhow::{Result, ensure};
use dsec_sdk::{Client, ErrorKind, Sandbox, Summary};
use serde_json::Value;

use crate::filters::Filters;
use crate::output::{self, json_text};
use crate::{log, ps};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    filters: Filters,
}

pub async fn run(args: Args) -> Result<()> {
    let client = Client::from_env().await?;
    let (found, mut forgotten) = (client.search(args.filters.to_search(&client).await?).await?, 0);
    for summary in found.into_iter().rev().take_while(|_| !output::has_lost_its_reader()) {
        match print_line(&client.sandbox(&summary.info.id), summary).await? {
            Err(error) if error.is_retryable() || error.kind() == ErrorKind::Unauthenticated => {
                return Err(error.into());
            }
            Err(_) => forgotten += 1,
            Ok(()) => {}
        }
    }
    ensure!(
        forgotten == 0,
        "{forgotten} trajectories could not be read to their ends, and their lines have an `error`"
    );
    Ok(())
}

/// A trajectory may be larger than memory, so its line is written a step at a time. It is closed whatever happens.
async fn print_line(sandbox: &Sandbox, summary: Summary) -> Result<dsec_sdk::Result<()>> {
    let head = json_text(&ps::summary_to_json(summary));
    output::print(&format!(r#"{},"steps":["#, head.strip_suffix('}').expect("it is an object")))?;
    let (mut trajectory, mut separator) = (sandbox.trajectory(), "");
    let marks = loop {
        match trajectory.next_step().await {
            Ok(Some(step)) => output::print(&format!("{separator}{}", json_text(&log::to_json(&step))))?,
            Ok(None) => break sandbox.marks().await,
            Err(error) => break Err(error),
        }
        separator = ",";
    };
    let error = json_text(&marks.as_ref().err().map(ps::error_to_json).into());
    let listed = json_text(&marks.iter().flatten().map(log::mark_to_json).collect::<Value>());
    output::lines([format!(r#"],"marks":{listed},"error":{error}}}"#)])?;
    Ok(marks.map(drop))
}
