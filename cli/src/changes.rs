//! `dsec diff` and `dsec commit`.

use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use dsec_sdk::{ChangedFile, Client};
use serde_json::json;

use crate::{output, sandboxes};

#[derive(Debug, clap::Args)]
pub struct DiffArgs {
    /// Print JSON Lines: one path on each
    #[arg(long)]
    json: bool,
    /// A sandbox's id, or the start of it
    id: String,
}

#[derive(Debug, clap::Args)]
pub struct CommitArgs {
    /// Save only this file or folder, for use as a workspace
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<String>,
    /// A sandbox's id, or the start of it
    id: String,
    /// The name of the new image
    name: String,
}

pub async fn diff(args: DiffArgs) -> Result<()> {
    let client = Client::from_env().await?;
    let changes = sandboxes::find_even_if_ended(&client, &args.id).await?.changes().await?;
    for ChangedFile { path, difference, mode, size_bytes, is_abridged, .. } in changes.files {
        if args.json {
            let path = path.to_string_lossy();
            output::json_line(&json!({
                "path": path, "difference": difference, "mode": mode, "size_bytes": size_bytes, "abridged": is_abridged,
            }))?;
            continue;
        }
        // Docker's letters.
        let letter = match difference.as_str() {
            "added" => 'A',
            "deleted" => 'D',
            _ => 'C',
        };
        let rest = if is_abridged { "/..." } else { "" };
        output::lines([format!("{letter} {}{rest}", output::escaped(path.as_os_str().as_bytes()))])?;
    }
    if changes.is_abridged {
        eprintln!(
            "dsec: it has changed too many files to list, so the contents of some folders are left out"
        );
    }
    Ok(())
}

pub async fn commit(args: CommitArgs) -> Result<()> {
    let sandbox = sandboxes::find(&Client::from_env().await?, &args.id).await?;
    let paths: Vec<_> = args.paths.iter().map(String::as_str).collect();
    output::lines([sandbox.pack_diff(&args.name, Some(&paths[..]).filter(|paths| !paths.is_empty())).await?])
}
