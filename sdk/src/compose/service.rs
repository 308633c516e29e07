//! One service's keys. Each is honoured, or named in a warning if it is only a hint, or else refused.

use dsec_proto::Result;
use dsec_proto::limits::MAX_MOUNTS;
use dsec_proto::message::{Condition, Create, Pair, ProtectedPath, Protection, Pull};

use super::build::Recipe;
use super::field::Field;
use super::load::{existing, read_text};
use super::mounts::{self, Mount};
use super::node::Variables;
use super::{env_file, limits, process, system};
use crate::build::units;

/// Those that nothing here has a way to honour.
const OTHER_KEYS: &str = "blkio_config cgroup_parent cpu_percent cpu_rt_period cpu_rt_runtime cpuset credential_spec dns \
                          dns_opt dns_search domainname external_links mac_address models oom_kill_disable post_start \
                          pre_start pre_stop provider";

#[derive(Clone, Debug)]
pub struct Service<'a> {
    pub name: String,
    pub field: Field<'a>,
    pub image: Option<&'a str>,
    /// If the file says so. It then comes before a build.
    pub pull: Option<Pull>,
    pub recipe: Option<Recipe<'a>>,
    /// All but its image and its mounts.
    pub options: Create,
    pub mounts: Vec<Mount>,
    pub needs: Vec<Need<'a>>,
    pub replicas: usize,
}

/// Another service, which must come first.
#[derive(Clone, Debug)]
pub struct Need<'a> {
    pub service: &'a str,
    pub field: Field<'a>,
    pub reason: Reason<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason<'a> {
    Dependency { condition: Condition, is_required: bool },
    Link { alias: &'a str },
    Network,
    Volumes { read_only: bool },
    Image,
}

impl<'a> Service<'a> {
    pub fn read(
        name: &str,
        service: &Field<'a>,
        root: &Field<'a>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut own = Self {
            name: name.into(),
            field: service.clone(),
            image: None,
            pull: None,
            recipe: None,
            options: Create { env: environment(service)?, labels: labels(service)?, ..Create::default() },
            mounts: Vec::new(),
            needs: Vec::new(),
            replicas: 1,
        };
        own.options.main.get_or_insert_default().command = Some(Vec::new());
        for (key, field) in service.settings()? {
            let is_read = own.read_key(key, &field, root, warnings)?
                || process::read(key, &field, own.options.main.get_or_insert_default(), warnings)?
                || system::read(key, &field, own.options.system.get_or_insert_default())?
                || limits::read(key, &field, service, &mut own.options, warnings)?;
            let asks_for_nothing = field.is_empty() && OTHER_KEYS.split(' ').any(|known| known == key);
            if !is_read && !asks_for_nothing {
                return Err(field.unread(key, OTHER_KEYS));
            }
        }
        service.get("x-dsec").map(|extension| own.read_extension(&extension)).transpose()?;
        if own.image.is_none() && own.recipe.is_none() {
            return Err(service.error("it needs an image or a build"));
        }
        Ok(own)
    }

    /// Gives whether it is one of the keys that are read here.
    fn read_key(
        &mut self,
        key: &str,
        field: &Field<'a>,
        root: &Field<'a>,
        warnings: &mut Vec<String>,
    ) -> Result<bool> {
        let text = || Ok(Some(field.text()?).filter(|text| !text.is_empty())) as Result<_>;
        match key {
            "image" => self.image = text()?,
            "pull_policy" => {
                self.pull = match field.text()? {
                    "always" => Some(Pull::Always),
                    "never" => Some(Pull::Never),
                    "build" => None,
                    _ => Some(Pull::IfMissing),
                }
            }
            "platform" => {
                units::check_platform(text()?.unwrap_or(units::PLATFORM)).map_err(|why| field.refusal(why))?
            }
            "build" => {
                let recipe = self.recipe.insert(Recipe::read(field, root, warnings)?);
                let need = |service| Need { service, field: field.clone(), reason: Reason::Image };
                self.needs.extend(recipe.services().map(need));
            }
            "user" => self.options.user = text()?.map(str::to_owned),
            "working_dir" => self.options.workdir = text()?.map(str::to_owned),
            "volumes" | "tmpfs" | "configs" | "secrets" => {
                for item in field.items()? {
                    mounts::add(&mut self.mounts, mounts::read(key, &item, root)?);
                    if self.mounts.len() > MAX_MOUNTS {
                        return Err(
                            item.error(format_args!("a service may have at most {MAX_MOUNTS} mounts"))
                        );
                    }
                }
            }
            "depends_on" => {
                for (service, field) in field.entries()? {
                    self.needs.push(Need { service, reason: dependency(&field)?, field });
                }
            }
            "links" | "volumes_from" => {
                for field in field.items()? {
                    let text = field.text()?;
                    let (service, reason) = match (key, text.split_once(':').unwrap_or((text, ""))) {
                        ("links", _)
                            if self.field.get("network_mode").is_some_and(|mode| !mode.is_empty()) =>
                        {
                            return Err(field.refusal("dsec links only services that share a network"));
                        }
                        ("links", (service, alias)) => (service, Reason::Link { alias }),
                        (_, ("container", _)) => {
                            return Err(field.refusal("a group reaches no container outside it"));
                        }
                        (_, (service, mode)) => (service, Reason::Volumes { read_only: mode == "ro" }),
                    };
                    self.needs.push(Need { service, field, reason });
                }
            }
            "network_mode" => match field.text()?.strip_prefix("service:") {
                Some(service) => {
                    self.needs.push(Need { service, field: field.clone(), reason: Reason::Network })
                }
                None if field.text()? == "host" => {
                    return Err(field.refusal("the node's own network is unsafe to share"));
                }
                None => field.only(&["none", "bridge", "default", "service:NAME", ""])?,
            },
            "scale" => self.replicas = field.number()?,
            "deploy" => self.read_deploy(field, warnings)?,
            "ports" => {
                let is_fixed = |port: &Field| match port.node.text() {
                    Some(short) => short.rsplit(':').nth(1).is_some_and(|host| !host.is_empty()),
                    None => port.get("published").is_some(),
                };
                let why =
                    "no port of the node is opened, as many groups share it: use forward() to reach this one";
                warnings
                    .extend(field.items()?.iter().find(|port| is_fixed(port)).map(|port| port.about(why)));
            }
            "logging" => warnings.push(field.about("it is not in force: logs() has the output")),
            // Others read these.
            "environment" | "env_file" | "labels" | "label_file" | "networks" | "container_name"
            | "profiles" => {}
            // These change nothing about how it runs. A sandbox always has an init.
            "annotations" | "attach" | "develop" | "expose" | "init" | "pull_refresh_after" => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn read_deploy(&mut self, deploy: &Field, warnings: &mut Vec<String>) -> Result<()> {
        for (key, field) in deploy.settings()? {
            match key {
                "replicas" => self.replicas = field.number()?,
                "resources" => limits::read_resources(&field, &mut self.options, warnings)?,
                "restart_policy" => {
                    self.options.main.get_or_insert_default().restart = Some(process::restart_policy(&field)?)
                }
                // Only a swarm heeds these.
                "mode" | "endpoint_mode" | "labels" | "placement" | "rollback_config" | "update_config" => {}
                _ => return Err(field.unread(key, "")),
            }
        }
        Ok(())
    }

    /// The options that Compose has no key for.
    fn read_extension(&mut self, extension: &Field) -> Result<()> {
        let options = &mut self.options;
        for (key, field) in extension.settings()? {
            match key {
                "allow_namespaces" => {
                    options.system.get_or_insert_default().allow_namespaces = field.flag()?
                }
                "latency_sensitive" => options.latency_sensitive = field.flag()?,
                "disk_limit_mb" => options.disk_limit_mb = Some(field.number()?),
                "workspace" => options.workspace = Some(field.string()?),
                "toolkits" => options.toolkits = Some(field.strings()?).filter(|names| !names.is_empty()),
                "protected_paths" => {
                    for (path, kind) in field.entries()? {
                        kind.only(&["read_only", "unreadable"])?;
                        let protection = if kind.text()? == "read_only" {
                            Protection::ReadOnly
                        } else {
                            Protection::Unreadable
                        };
                        options
                            .protected_paths
                            .get_or_insert_default()
                            .push(ProtectedPath { path: path.into(), protection });
                    }
                }
                _ => return Err(field.error("x-dsec has no such key")),
            }
        }
        Ok(())
    }
}

fn dependency<'a>(entry: &Field) -> Result<Reason<'a>> {
    let (mut condition, mut is_required) = (Condition::Started, true);
    for (key, field) in entry.settings()? {
        match (key, field.node.text()) {
            ("condition", Some("service_started")) => {}
            ("condition", Some("service_healthy")) => condition = Condition::Healthy,
            ("condition", Some("service_completed_successfully")) => condition = Condition::Completed,
            ("condition", _) => {
                return Err(field
                    .error("it must be service_started, service_healthy or service_completed_successfully"));
            }
            ("required", _) => is_required = field.flag()?,
            // It is about `docker compose restart`.
            ("restart", _) => {}
            _ => return Err(field.unread(key, "")),
        }
    }
    Ok(Reason::Dependency { condition, is_required })
}

fn environment(service: &Field) -> Result<Vec<Pair>> {
    let own = service.get("environment").map(|own| own.assignments()).transpose()?.unwrap_or_default();
    let visible = own.iter().filter_map(|&(name, value)| Some((name.to_owned(), value?.to_owned())));
    let mut variables = from_files(service.get("env_file"), &visible.collect())?;
    for (name, value) in own {
        match value {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(name),
        };
    }
    Ok(variables.into_iter().map(|(name, value)| Pair { name, value }).collect())
}

/// An extension that is one word, such as Inspect's `x-default`, is a label too.
fn labels(service: &Field) -> Result<Vec<Pair>> {
    let mut labels = from_files(service.get("label_file"), &Variables::new())?;
    let own = service.get("labels").map(|own| own.entries()).transpose()?.into_iter().flatten();
    let is_word = |field: &Field| field.node.text().is_some_and(|text| text.len() <= 64);
    let extensions =
        service.entries()?.into_iter().filter(|(key, field)| key.starts_with("x-") && is_word(field));
    labels.extend(
        own.chain(extensions).map(|(name, field)| (name.into(), field.node.text().unwrap_or("").into())),
    );
    Ok(labels.into_iter().map(|(name, value)| Pair { name, value }).collect())
}

/// Their values may name the project's variables, or else those that are `visible`.
fn from_files(list: Option<Field>, visible: &Variables) -> Result<Variables> {
    let mut found = Variables::new();
    for entry in list.map(|list| list.items()).transpose()?.into_iter().flatten() {
        let (mut is_required, mut is_raw) = (true, false);
        let file = if entry.node.text().is_some() { entry.clone() } else { entry.require("path")? };
        for (key, field) in entry.settings().unwrap_or_default() {
            match key {
                "path" => {}
                "required" => is_required = field.flag()?,
                "format" => is_raw = field.only(&["raw"]).map(|()| true)?,
                _ => return Err(field.unread(key, "")),
            }
        }
        if is_required || file.path()?.exists() {
            let path = existing(&file)?;
            let outer: Variables = visible.clone().into_iter().chain(file.variables().clone()).collect();
            env_file::parse(&path.to_string_lossy(), &read_text(&path)?, is_raw, &outer, &mut found)?;
        }
    }
    Ok(found)
}
