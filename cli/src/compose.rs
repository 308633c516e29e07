//! `dsec compose`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use dsec_sdk::{Client, ComposeArgs};

use crate::options::{Labels, NetworkRules, With, pair, seconds};
use crate::{build, output};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only read the files and their Dockerfiles, and say what dsec would refuse. It needs no node
    #[arg(long)]
    check: bool,
    /// Set a variable for the files
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Also start the services of this profile
    #[arg(long = "profile", value_name = "NAME")]
    profiles: Vec<String>,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    network: NetworkRules,
    /// Give up if the services are not healthy this many seconds after their images are there [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// A repeat with this key prints the same id
    #[arg(long)]
    key: Option<String>,
    /// Compose files, of which later ones go over earlier ones, or a folder that has one
    #[arg(default_value = ".")]
    files: Vec<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let compose = ComposeArgs::new()
        .with(args.files, ComposeArgs::file)
        .with(args.env, |compose, (name, value)| compose.env(name, value))
        .with(args.profiles, ComposeArgs::profile)
        .with(args.labels.pairs(), |compose, (name, value)| compose.label(name, value))
        .with(args.network.pairs(), |compose, (target, allow)| compose.network_rule(target, allow))
        .with(args.timeout, ComposeArgs::timeout)
        .with(args.key, ComposeArgs::key);
    let warn =
        |warnings: &[String]| warnings.iter().for_each(|warning| eprintln!("dsec: warning: {warning}"));
    if args.check {
        warn(&compose.check()?);
        return Ok(());
    }
    let group = Client::from_env().await?.run_compose(compose, build::show, build::interruption()?).await?;
    warn(group.warnings());
    for (name, service) in group.services() {
        eprintln!("{}  {name}", service.id());
    }
    output::lines([group.id()])
}
