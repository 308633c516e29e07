//! `dsec image build`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use dsec_sdk::{BuildArgs, BuildEvent, Client, ImageInfo};
use tokio::signal::unix::{SignalKind, signal};

use crate::options::{NetworkRules, With, pair};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Give an ARG a value
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    build_arg: Vec<(String, String)>,
    /// For RUN --mount=type=secret: id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long, value_name = "SECRET", value_parser = secret)]
    secret: Vec<(String, Vec<u8>)>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step, even if the cache has it
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    network: NetworkRules,
    /// The folder that COPY and ADD read
    context: PathBuf,
    /// What to call the image. One that has this name is replaced
    name: String,
}

pub async fn run(client: &Client, args: Args) -> Result<ImageInfo> {
    let build = BuildArgs::new(args.context, args.name)
        .with(args.file, BuildArgs::dockerfile)
        .with(args.build_arg, |build, (name, value)| build.build_arg(name, value))
        .with(args.secret, |build, (id, value)| build.secret(id, value))
        .with(args.target, BuildArgs::target)
        .with(args.network.pairs(), |build, (target, allow)| build.network_rule(target, allow))
        .no_cache(args.no_cache);
    Ok(client.build_image(build, show, interruption()?).await?)
}

pub fn interruption() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// With only an id, that names the variable or else the file.
fn secret(text: &str) -> Result<(String, Vec<u8>)> {
    let (mut id, mut file, mut variable, mut is_variable) = (None, None, None, false);
    for field in text.split(',') {
        match field.split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => file = Some(value),
            Some(("env", value)) => variable = Some(value),
            Some(("type", kind @ ("file" | "env"))) => is_variable = kind == "env",
            _ => bail!("write id=ID,src=FILE or id=ID,env=VARIABLE"),
        }
    }
    let id = id.context("it needs an id")?;
    let is_variable = is_variable || variable.is_some() || (file.is_none() && std::env::var_os(id).is_some());
    let name = variable.or(file).unwrap_or(id);
    let value = match is_variable {
        true => std::env::var_os(name).with_context(|| format!("{name} is not set"))?.into_vec(),
        false => std::fs::read(name).map_err(|error| anyhow::anyhow!("cannot read {name}: {error}"))?,
    };
    Ok((id.to_owned(), value))
}

/// A build goes on even if nobody is reading.
pub fn show(event: BuildEvent) {
    let _ = match event {
        BuildEvent::Step { line, text } => writeln!(io::stderr(), "[line {line}] {text:.200}"),
        BuildEvent::Cached => writeln!(io::stderr(), "  cached"),
        BuildEvent::Output(bytes) => io::stderr().write_all(bytes),
        _ => Ok(()),
    };
}
