//! `dsec store`.

use anyhow::{Context, Result, ensure};
use dsec_image::{Location, Store};
use indicatif::HumanBytes;

use crate::{examples, output};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Copy every image and checkpoint to another store. Nodes may be using both, and a second run adds what is new
    #[command(after_help = examples::STORE)]
    Copy {
        /// A folder, or s3://BUCKET/PREFIX
        from: Location,
        /// Likewise. Of two images with one name, it keeps the newer
        to: Location,
    },
}

pub fn run(Command::Copy { from, to }: Command) -> Result<()> {
    let source = Store::existing(from.objects(&std::env::temp_dir())?)?;
    let copied = source.copy_to(&open(&to)?)?;
    let (records, layers, bytes) = (copied.records, copied.layers, HumanBytes(copied.stored_bytes));
    let kept = copied.kept.iter().map(|key| format!("kept {key}, which is newer in {to}"));
    output::lines(kept.chain([format!("copied {records} records and {layers} layers ({bytes})")]))?;
    for (key, error) in &copied.damaged {
        eprintln!("dsec: {key}: {error}");
    }
    ensure!(copied.damaged.is_empty(), "{} damaged records were not copied", copied.damaged.len());
    Ok(())
}

/// Makes the store if need be.
pub fn open(location: &Location) -> Result<Store> {
    if let Location::Folder(path) = location {
        dsec_engine::supervisor::private_directory(path)
            .context("with no node to ask, this needs root or --store")?;
    }
    Ok(Store::on(location.objects(&std::env::temp_dir())?)?)
}
