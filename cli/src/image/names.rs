//! `dsec image ls`, `tag`, `rm`, `prune` and `gc`, through a node or on a store itself.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use dsec_engine::{describe_image, describe_listed};
use dsec_image::Store;
use dsec_image::store::{Filter, REPORT_PERIOD};
use dsec_proto::message::{self, PruneImages};
use dsec_proto::project::DEFAULT as DEFAULT_PROJECT;
use dsec_sdk::{BUILD_CACHE_PREFIX, Client, ImageInfo, PruneArgs, Pruned, TEMPORARY_PREFIX};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::json;

use crate::options::{Labels, With, time};
use crate::output;

pub enum Target {
    Node(Client),
    Store(Store),
}

#[derive(Debug, clap::Args)]
pub struct Prune {
    /// Those that nothing has used for this long: seconds, or such as 90m or 24h
    #[arg(long, value_name = "TIME", value_parser = time)]
    unused_for: Option<Duration>,
    /// Those whose names begin with this
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prefix: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// All that nothing is using now
    #[arg(short, long, conflicts_with = "unused_for")]
    all: bool,
    /// Only say what would be removed
    #[arg(short = 'n', long)]
    dry_run: bool,
}

impl Target {
    async fn images(&self) -> Result<Vec<ImageInfo>> {
        Ok(match self {
            Self::Node(client) => client.images().await?,
            Self::Store(store) => {
                let all = store.list(DEFAULT_PROJECT, SystemTime::now())?;
                all.iter().map(|image| describe_listed(image).into()).collect()
            }
        })
    }

    pub async fn tag(&self, name: &str, new: &str) -> Result<ImageInfo> {
        Ok(match self {
            Self::Node(client) => client.tag_image(name, new).await?,
            Self::Store(store) => describe_image(&store.tag(DEFAULT_PROJECT, name, new, None)?).into(),
        })
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Node(client) => Ok(client.remove_image(name).await?),
            Self::Store(store) => Ok(store.remove(DEFAULT_PROJECT, name)?),
        }
    }

    async fn prune(&self, args: PruneArgs) -> Result<Pruned> {
        let store = match self {
            Self::Node(client) => return Ok(client.prune_images(args).await?),
            Self::Store(store) => store,
        };
        let PruneImages { unused_s, prefix, labels, is_dry_run } = args.into();
        let labels = labels.into_iter().flatten().map(|pair| (pair.name, pair.value)).collect();
        let filter = Filter { unused_for: unused_s.map(Duration::from_secs_f64), prefix, labels };
        // Nodes may be using the store, and have yet to report their newest sandboxes.
        tokio::time::sleep(2 * REPORT_PERIOD).await;
        let mut images = store.prunable(DEFAULT_PROJECT, &filter, SystemTime::now())?;
        let mut freed = message::Collected::default();
        if !is_dry_run {
            images = store.prune(DEFAULT_PROJECT, &images, &filter)?;
            let gone = store.freed_of(&images)?;
            freed = message::Collected { layers: gone.layers.into(), stored_bytes: gone.stored_bytes };
        }
        Ok(Pruned::new(images.iter().map(describe_listed).collect(), &freed))
    }
}

pub async fn prune(target: Target, Prune { unused_for, prefix, labels, all, dry_run }: Prune) -> Result<()> {
    let args = PruneArgs::new()
        .with(unused_for.or(all.then_some(Duration::ZERO)), PruneArgs::unused_for)
        .with(prefix, PruneArgs::prefix)
        .with(labels.pairs(), |args, (name, value)| args.label(name, value));
    let Pruned { images, freed, .. } = target.prune(args.dry_run(dry_run)).await?;
    let summary = if dry_run {
        format!("would remove {} images", images.len())
    } else {
        format!(
            "removed {} images and {} layers ({})",
            images.len(),
            freed.layers,
            HumanBytes(freed.stored_bytes)
        )
    };
    output::lines(images.into_iter().map(|image| image.name).chain([summary]))
}

pub async fn collect_garbage(target: Target, build_cache: bool) -> Result<()> {
    let (mut layers, mut stored_bytes) = match &target {
        Target::Node(client) => {
            client.collect_garbage().await.map(|gone| (gone.layers, gone.stored_bytes))?
        }
        Target::Store(store) => {
            store.collect_all_garbage().map(|gone| (gone.layers.into(), gone.stored_bytes))?
        }
    };
    // Second, since by then every node has let go of its idle layers.
    if build_cache {
        let Pruned { freed, .. } = target.prune(PruneArgs::new().prefix(BUILD_CACHE_PREFIX)).await?;
        layers += freed.layers;
        stored_bytes += freed.stored_bytes;
    }
    output::lines([format!("removed {layers} layers ({})", HumanBytes(stored_bytes))])
}

pub async fn list(target: Target, all: bool, labels: &Labels, as_json: bool) -> Result<()> {
    let (mut images, labels) = (target.images().await?, labels.pairs());
    images.retain(|image| {
        (all || ![BUILD_CACHE_PREFIX, TEMPORARY_PREFIX].iter().any(|own| image.name.starts_with(own)))
            && labels.iter().all(|(name, value)| image.labels.get(*name).is_some_and(|own| own == value))
    });
    if as_json {
        return output::json(images.iter().map(|image| {
            json!({
                "name": image.name,
                "layers": image.layers,
                "size_bytes": image.size_bytes,
                "stored_bytes": image.stored_bytes,
                "disk_bytes": image.disk_bytes,
                "labels": image.labels,
                "created_unix_s": output::since_epoch(image.created).as_secs(),
                "last_used_unix_s": image.last_used.map(|last| output::since_epoch(last).as_secs_f64()),
                "in_use": image.is_in_use,
                "ttl_s": image.ttl.as_ref().map(Duration::as_secs_f64),
                "shared": image.is_shared,
            })
        }));
    }
    let row = |image: ImageInfo| {
        let [size, stored] =
            [image.size_bytes, image.stored_bytes].map(|bytes| HumanBytes(bytes).to_string());
        let used = if image.is_in_use {
            "in use".into()
        } else {
            image.last_used.map_or("never".into(), output::ago)
        };
        let ttl = image.ttl.map_or("-".into(), |ttl| HumanDuration(ttl).to_string());
        [image.name, image.layers.len().to_string(), size, stored, output::ago(image.created), used, ttl]
    };
    output::table(["NAME", "LAYERS", "SIZE", "STORED", "CREATED", "USED", "TTL"], images.into_iter().map(row))
}
