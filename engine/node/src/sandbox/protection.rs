//! A sandbox's `protected_paths`. Its agent enforces them, and knows what they lead to in the image.

use std::path::{Component, Path};

use dsec_container::apparmor::{self, Rule};
use dsec_proto::message::{Create, ProtectedPath, Protection};
use dsec_proto::{Code, Fault, Result};

use super::Sandbox;
use super::plan::within;
use crate::runtime::offload;
use crate::shard::Shard;

const MAX_PATHS: usize = 256;
const MAX_PATH_BYTES: usize = 1024;

/// Each path once, in order, with the strictest protection that it was given. Nothing, if there are none.
pub fn distinct(request: &Create) -> Option<Vec<ProtectedPath>> {
    let mut paths = request.protected_paths.clone().filter(|paths| !paths.is_empty())?;
    paths.sort_by(|a, b| a.path.cmp(&b.path).then(b.protection.cmp(&a.protection)));
    paths.dedup_by(|later, earlier| later.path == earlier.path);
    Some(paths)
}

pub fn check(paths: &[ProtectedPath]) -> Result<()> {
    within("the number of protected_paths", paths.len(), 0..=MAX_PATHS)?;
    for ProtectedPath { path, protection } in paths {
        if protection.variant_name().is_none() {
            return Err(Fault::new(Code::Unsupported, format!("unknown protection {}", protection.0)));
        }
        within("the length of a path in protected_paths", path.len(), 1..=MAX_PATH_BYTES)?;
        let climbs = Path::new(path).components().any(|part| part == Component::ParentDir);
        if !path.starts_with('/') || path.contains('\0') || climbs {
            return Err(Fault::invalid(format!(
                "protected_paths must be absolute, with no '..' and no NUL byte, not '{:.256}'",
                path.escape_debug().to_string()
            )));
        }
    }
    Ok(())
}

/// Gives the name of the AppArmor profile of a container's commands, if they have one.
/// It is removed with the container.
pub async fn load_profile(shard: &Shard, sandbox: &Sandbox) -> Result<Option<String>> {
    let rule = |wanted: &ProtectedPath| Rule {
        path: wanted.path.clone(),
        is_readable: wanted.protection == Protection::ReadOnly,
    };
    let rules: Vec<_> = sandbox.description.protected_paths.iter().flatten().map(rule).collect();
    if rules.is_empty() || sandbox.machine.is_some() || !apparmor::is_present() {
        return Ok(None);
    }
    let (settings, id) = (shard.settings.clone(), sandbox.id.to_string());
    let loaded = offload(move || settings.site.load_profile(&id, &rules)).await;
    if let Some(epitaph) = sandbox.epitaph.get() {
        // Its removal may have come too soon for the profile.
        let (settings, id) = (shard.settings.clone(), sandbox.id.to_string());
        offload(move || settings.site.remove_profile(&id)).await.map_err(Fault::internal)?;
        return Err(epitaph.clone());
    }
    loaded.map_err(|error| Fault::new(Code::Unavailable, format!("protected_paths: {error}")))
}
