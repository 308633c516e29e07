//! `dsec image`.

mod names;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dsec_engine::{describe_image, image_config};
use dsec_image::Location;
use dsec_proto::message::{ImportImage, Pair};
use dsec_proto::project::DEFAULT as DEFAULT_PROJECT;
use dsec_sdk::{Client, ImageArgs, ImageInfo};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use self::names::Target;
use crate::options::{Environment, Labels, With, default_root, no_node};
use crate::serve::store_in;
use crate::{build, embedded, examples, output};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Work on this folder or s3://BUCKET/PREFIX itself, with no node [default: the node's, or with no node the default root's]
    #[arg(long, global = true, value_name = "STORE")]
    store: Option<Location>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Make an image from a root file system, a saved image or a disk. The options are its commands' defaults
    #[command(after_help = examples::IMAGE_IMPORT)]
    Import {
        #[command(flatten)]
        environment: Environment,
        /// A root file system, a `docker save` archive or an OCI layout: as a tar (plain, gzip or zstd), a folder, or - for standard input. Or a raw or qcow2 disk, for full VMs
        source: PathBuf,
        /// What to call the image. One that has this name is replaced
        name: String,
    },
    /// Fetch an image from its registry, even if the store has one of that name
    #[command(after_help = examples::IMAGE_PULL)]
    Pull {
        /// [HOST[:PORT]/]PATH[:TAG][@DIGEST]
        reference: String,
    },
    /// Build an image from a Dockerfile. RUN reaches only what --allow names
    #[command(after_help = examples::IMAGE_BUILD)]
    Build(build::Args),
    /// Write a tar of the agent and its systemd service, to unpack in the root of a Linux disk
    #[command(after_help = examples::IMAGE_AGENT)]
    Agent,
    /// List images
    #[command(after_help = examples::IMAGE_LS)]
    Ls {
        /// Show the build cache and temporary images too
        #[arg(short, long)]
        all: bool,
        #[command(flatten)]
        labels: Labels,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give an image another name, which has no time to live
    #[command(after_help = examples::IMAGE_TAG)]
    Tag {
        /// As `dsec image ls` shows it
        name: String,
        /// An image that has this name is replaced
        new: String,
    },
    /// Remove images. Sandboxes that run on one carry on
    #[command(after_help = examples::IMAGE_RM)]
    Rm {
        /// As `dsec image ls` shows them
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Remove the images that pass every filter and that no sandbox is using. With no filter, those that have expired
    #[command(after_help = examples::IMAGE_PRUNE)]
    Prune(names::Prune),
    /// Delete the layers that no image names and no node is using
    #[command(after_help = examples::IMAGE_GC)]
    Gc {
        /// Drop the build cache too
        #[arg(long)]
        build_cache: bool,
    },
}

pub async fn run(Args { store, action }: Args) -> Result<()> {
    match action {
        Action::Import { environment, source, name } => {
            report("imported", &import(target(store).await?, &source, name, environment).await?)
        }
        Action::Pull { reference } => {
            let (_node, client) = node(store).await?;
            report("pulled", &client.pull_image(&reference).await?)
        }
        Action::Build(args) => {
            let (_node, client) = node(store).await?;
            report("built", &build::run(&client, args).await?)
        }
        Action::Agent => crate::fullvm::write_agent_tar(),
        Action::Ls { all, labels, json } => names::list(target(store).await?, all, &labels, json).await,
        Action::Tag { name, new } => report("tagged", &target(store).await?.tag(&name, &new).await?),
        Action::Prune(args) => names::prune(target(store).await?, args).await,
        Action::Rm { names } => {
            let target = target(store).await?;
            for name in &names {
                target.remove(name).await?;
            }
            Ok(())
        }
        Action::Gc { build_cache } => names::collect_garbage(target(store).await?, build_cache).await,
    }
}

async fn target(store: Option<Location>) -> Result<Target> {
    Ok(match store.or_else(|| no_node().then(|| store_in(&default_root()))) {
        Some(location) => Target::Store(crate::store::open(&location)?),
        None => Target::Node(Client::from_env().await?),
    })
}

/// For what only a node can do. If none is running, one is started for as long as it takes.
async fn node(store: Option<Location>) -> Result<(Option<embedded::Node>, Client)> {
    if store.is_some() {
        bail!("this needs a node: leave out --store, and set DSEC_ENDPOINT to a node that uses the store");
    }
    if no_node() {
        return embedded::Node::start().await.map(|(node, client)| (Some(node), client));
    }
    Ok((None, Client::from_env().await?))
}

fn report(verb: &str, image: &ImageInfo) -> Result<()> {
    output::lines([format!("{verb} {} ({})", image.name, HumanBytes(image.size_bytes))])
}

async fn import(target: Target, source: &Path, name: String, environment: Environment) -> Result<ImageInfo> {
    let source = Source::open(source).with_context(|| format!("cannot read {source:?}"))?;
    let Environment { env, workdir, user } = environment;
    match target {
        Target::Node(client) => {
            let args = ImageArgs::new(name).with(env, |args, (name, value)| args.env(name, value));
            let args = args.with(workdir, ImageArgs::workdir).with(user, ImageArgs::user);
            Ok(client.import_image(args, |out| source.write_to(out)).await?)
        }
        Target::Store(store) => {
            let env = env.into_iter().map(|(name, value)| Pair::new(name, value)).collect();
            let request = ImportImage { name, env, workdir, user };
            let config = image_config(&request)?;
            let (tar, mut out) = io::pipe()?;
            let reading = std::thread::spawn(move || source.write_to(&mut out));
            let image = store.import(DEFAULT_PROJECT, &request.name, tar, config);
            // A source that failed looks like a truncated tar, and its own error says more.
            match reading.join().expect("it does not panic") {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                    Err(error).context("cannot read the source")
                }
                _ => Ok(describe_image(&image?).into()),
            }
        }
    }
}

enum Source {
    Folder(PathBuf),
    Tar(File),
}

impl Source {
    fn open(path: &Path) -> io::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::Tar(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?.into()));
        }
        if path.is_dir() { Ok(Self::Folder(path.into())) } else { File::open(path).map(Self::Tar) }
    }

    /// Shows progress, if standard error is a terminal.
    fn write_to(self, out: &mut dyn Write) -> io::Result<()> {
        let size_bytes = if let Self::Tar(file) = &self { file.metadata()?.len() } else { 0 };
        let template = match size_bytes {
            0 => "{spinner} {bytes}  {bytes_per_sec}",
            _ => "{wide_bar} {bytes} of {total_bytes}  {bytes_per_sec}  {eta} left",
        };
        let bar = ProgressBar::new(size_bytes)
            .with_style(ProgressStyle::with_template(template).map_err(io::Error::other)?);
        let mut out = io::BufWriter::with_capacity(dsec_proto::limits::CHUNK_BYTES, bar.wrap_write(out));
        match self {
            Self::Folder(folder) => dsec_image::pack_folder(&folder, &mut out).map_err(as_io_error)?,
            Self::Tar(mut file) => drop(io::copy(&mut file, &mut out)?),
        }
        out.flush()
    }
}

/// Keeps the kind of the cause, so that a closed pipe can be told from an unreadable file.
fn as_io_error(error: dsec_image::Error) -> io::Error {
    let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<io::Error>());
    io::Error::new(cause.map_or(io::ErrorKind::Other, io::Error::kind), error.to_string())
}
