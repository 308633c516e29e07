//! A service's `build`.

use std::path::PathBuf;

use dsec_proto::{Fault, Result};

use super::field::Field;
use super::load::existing;
use super::mounts::declared_content;
use crate::build::{self, BuildArgs, units};

/// Those that nothing here has a way to honour.
const OTHER_KEYS: &str = "entitlements extra_hosts isolation no_cache_filter privileged shm_size ssh ulimits";

#[derive(Clone, Debug)]
pub struct Recipe<'a> {
    pub args: BuildArgs,
    pub has_network: bool,
    /// What these names stand for in `FROM` and `--from`.
    pub contexts: Vec<(&'a str, Context<'a>)>,
    /// Further names by which other services may know its image.
    pub tags: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Context<'a> {
    Service(&'a str),
    Image(&'a str),
    Folder(PathBuf),
}

impl<'a> Recipe<'a> {
    pub fn read(written: &Field<'a>, root: &Field<'a>, warnings: &mut Vec<String>) -> Result<Self> {
        let context =
            written.get("context").map_or_else(|| Ok(written.locate(".")), |field| folder(&field))?;
        let mut args = BuildArgs::named_by_content(&context);
        let (mut has_network, mut contexts, mut tags) = (true, Vec::new(), Vec::new());
        for (key, field) in written.settings()? {
            match key {
                "context" => {}
                "dockerfile" => args = args.dockerfile(context.join(field.text()?)),
                "dockerfile_inline" => args = args.dockerfile_text(field.text()?),
                "target" if field.is_empty() => {}
                "target" => args = args.target(field.text()?),
                "no_cache" => args = args.no_cache(field.flag()?),
                "args" => {
                    let given =
                        field.assignments()?.into_iter().filter_map(|(name, value)| Some((name, value?)));
                    args = given.fold(args, |args, (name, value)| args.build_arg(name, value));
                }
                "secrets" => {
                    args = field.items()?.iter().try_fold(args, |args, item| add_secret(args, item, root))?
                }
                "network" => {
                    has_network = field.only(&["default", "host", "none"]).and(field.text())? != "none"
                }
                "additional_contexts" => {
                    for (name, field) in field.entries()? {
                        let text = field.text()?;
                        let known = text.strip_prefix("service:").map(Context::Service);
                        let known = known.or(text.strip_prefix("docker-image://").map(Context::Image));
                        contexts.push((name, known.map_or_else(|| folder(&field).map(Context::Folder), Ok)?));
                    }
                }
                "platforms" => {
                    let is_ours =
                        field.strings()?.iter().any(|platform| units::check_platform(platform).is_ok());
                    is_ours
                        .then_some(())
                        .ok_or_else(|| field.refusal(format_args!("sandboxes are {}", units::PLATFORM)))?;
                }
                "tags" => tags = field.strings()?,
                "pull" if field.flag()? => {
                    warnings.push(field.about("it is not in force: a stored base is used as it is"))
                }
                // These change nothing about how the image runs.
                "pull" | "labels" | "cache_from" | "cache_to" | "provenance" | "sbom" => {}
                _ if field.is_empty() => {}
                _ => return Err(field.unread(key, OTHER_KEYS)),
            }
        }
        Ok(Self { args, has_network, contexts, tags })
    }

    /// Those whose images it needs.
    pub fn services(&self) -> impl Iterator<Item = &'a str> {
        self.contexts
            .iter()
            .filter_map(|(_, context)| if let Context::Service(name) = context { Some(*name) } else { None })
    }
}

fn folder(field: &Field) -> Result<PathBuf> {
    let text = field.text()?;
    if text.contains("://") || text.starts_with("git@") {
        return Err(field.refusal("a context must be a folder of this machine: fetch it first, or use ADD"));
    }
    existing(field)
}

fn add_secret(args: BuildArgs, item: &Field, root: &Field) -> Result<BuildArgs> {
    let name = item.text().or_else(|_| item.require("source")?.text())?;
    let id = item.get("target").map_or(Ok(name), |target| target.text())?;
    let value = match declared_content(&item.declaration(root, "secrets", name)?)? {
        Ok(path) => build::read(&path).map_err(|error| Fault::file(path.display(), &error).by_caller())?,
        Err(text) => text.into(),
    };
    Ok(args.secret(id, value))
}
