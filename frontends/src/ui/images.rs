//! The store's images, each with how many live sandboxes use it.

use std::collections::HashMap;
use std::convert::identity;

use dsec_proto::message::{ImageInfo, List, ListImages, SandboxInfo};
use dsec_sdk::{BUILD_CACHE_PREFIX, Client, TEMPORARY_PREFIX};
use serde_json::{Value, json};

use super::describe;
use super::error::Result;

/// The newest so many.
const MAX_IMAGES: usize = 20_000;

pub async fn list(client: &Client) -> Result<Value> {
    let mut images: Vec<ImageInfo> = client.collect(ListImages {}, identity).await?;
    images.sort_by_key(|image| std::cmp::Reverse(image.created_unix_s));

    let images_of = |info: SandboxInfo| -> Vec<String> {
        [info.image].into_iter().chain(info.workspace).chain(info.toolkits.into_iter().flatten()).collect()
    };
    let used = client.collect(List::default(), images_of).await?;
    let mut users = HashMap::<&str, u64>::new();
    used.iter().flatten().for_each(|name| *users.entry(untagged(name)).or_default() += 1);

    let describe = |image: &ImageInfo| {
        let live_users = *users.get(untagged(&image.name)).unwrap_or(&0);
        json!({
            "name": image.name,
            "is_internal": is_internal(&image.name),
            "is_disk": image.disk_bytes.is_some(),
            "layers": image.layers.len(),
            "size_bytes": image.size_bytes,
            "stored_bytes": image.stored_bytes,
            "created": image.created_unix_s,
            "last_used": image.last_used_unix_s,
            // The store learns of another node's use up to a second later.
            "is_in_use": image.is_in_use || live_users > 0,
            "is_shared": image.is_shared,
            "ttl_s": image.ttl_s,
            "labels": describe::pairs(image.config.as_ref().map_or(&[], |config| &config.labels)),
            "live_users": live_users,
        })
    };
    let shown: Vec<_> = images.iter().take(MAX_IMAGES).map(describe).collect();
    Ok(json!({ "images": shown, "count": images.len() }))
}

fn is_internal(name: &str) -> bool {
    [BUILD_CACHE_PREFIX, TEMPORARY_PREFIX].iter().any(|own| name.starts_with(own))
}

fn untagged(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}
