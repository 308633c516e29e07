//! `dsec image`.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use dsec_engine::{describe_image, image_config};
use dsec_image::{Location, Store};
use dsec_proto::message::{ImportImage, Pair};
use dsec_proto::project::DEFAULT as DEFAULT_PROJECT;
use dsec_sdk::{BUILD_CACHE_PREFIX, Client, ImageArgs, ImageInfo, TEMPORARY_PREFIX};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;

use crate::options::{Environment, With, default_root, no_node};
use crate::serve::store_in;
use crate::{build, embedded, examples, output};

/// A temporary name that is older than this was left by a client that was killed.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);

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
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images. Sandboxes that run on one carry on
    #[command(after_help = examples::IMAGE_RM)]
    Rm {
        /// As `dsec image ls` shows them
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Delete the layers that no image names and no node is using
    #[command(after_help = examples::IMAGE_GC)]
    Gc {
        /// Drop the build cache first
        #[arg(long)]
        build_cache: bool,
    },
}

enum Target {
    Node(Client),
    Store(Store),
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
        Action::Ls { all, json } => list(target(store).await?, all, json).await,
        Action::Rm { names } => {
            let target = target(store).await?;
            for name in &names {
                target.remove(name).await?;
            }
            Ok(())
        }
        Action::Gc { build_cache } => collect_garbage(target(store).await?, build_cache).await,
    }
}

impl Target {
    async fn images(&self) -> Result<Vec<ImageInfo>> {
        Ok(match self {
            Self::Node(client) => client.images().await?,
            Self::Store(store) => {
                store.images(DEFAULT_PROJECT)?.iter().map(|image| describe_image(image).into()).collect()
            }
        })
    }

    async fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Node(client) => Ok(client.remove_image(name).await?),
            Self::Store(store) => Ok(store.remove(DEFAULT_PROJECT, name)?),
        }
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

async fn collect_garbage(target: Target, build_cache: bool) -> Result<()> {
    for ImageInfo { name, .. } in target.images().await? {
        if is_abandoned(&name) || (build_cache && name.starts_with(BUILD_CACHE_PREFIX)) {
            target.remove(&name).await?;
        }
    }
    let (layers, stored_bytes) = match target {
        Target::Node(client) => {
            client.collect_garbage().await.map(|gone| (gone.layers, gone.stored_bytes))?
        }
        Target::Store(store) => {
            store.collect_garbage().map(|gone| (gone.layers.into(), gone.stored_bytes))?
        }
    };
    output::lines([format!("removed {layers} layers ({})", HumanBytes(stored_bytes))])
}

fn is_abandoned(name: &str) -> bool {
    let made_unix_s =
        name.strip_prefix(TEMPORARY_PREFIX).and_then(|rest| rest.split('-').next()?.parse().ok());
    let now = output::since_epoch(SystemTime::now());
    made_unix_s.is_some_and(|made| now.saturating_sub(Duration::from_secs(made)) > ABANDONED_AFTER)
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

async fn list(target: Target, all: bool, as_json: bool) -> Result<()> {
    let mut images = target.images().await?;
    images.retain(|image| {
        all || ![BUILD_CACHE_PREFIX, TEMPORARY_PREFIX].iter().any(|own| image.name.starts_with(own))
    });
    if as_json {
        return output::json(images.iter().map(|image| {
            json!({
                "name": image.name,
                "layers": image.layers,
                "size_bytes": image.size_bytes,
                "stored_bytes": image.stored_bytes,
                "disk_bytes": image.disk_bytes,
                "created_unix_s": output::since_epoch(image.created).as_secs(),
            })
        }));
    }
    let row = |image: ImageInfo| {
        let [size, stored] =
            [image.size_bytes, image.stored_bytes].map(|bytes| HumanBytes(bytes).to_string());
        [image.name, image.layers.len().to_string(), size, stored, output::ago(image.created)]
    };
    output::table(["NAME", "LAYERS", "SIZE", "STORED", "CREATED"], images.into_iter().map(row))
}
