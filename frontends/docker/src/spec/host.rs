//! Docker's `HostConfig`: a container's limits and rights.

use std::collections::BTreeMap;

use dsec_proto::message::{Create, Pair, ResourceLimit, SystemOptions};
use dsec_proto::process::{CAPABILITIES, Restart};
use serde::{Deserialize, Serialize};

use super::mounts::{self, Wanted};
use super::{Fields, ports};
use crate::failure::{Failure, Result};

const UNSAFE: &str = "it is unsafe in a container, which shares the node's kernel";
const OWN_NAMESPACES: &str = "a container shares no namespace with its node or with another container";
const USUAL_CPU_PERIOD_US: i64 = 100_000;

/// They matter only on a machine that is short, and a node shares itself out in its own way.
const HINTS: [&str; 5] = ["CpuShares", "BlkioWeight", "MemoryReservation", "OomScoreAdj", "CgroupParent"];

#[derive(Debug)]
pub struct Host {
    /// With its limits and its `system`.
    pub request: Create,
    pub mounts: Vec<Wanted>,
    pub volumes_from: Vec<String>,
    pub network_mode: String,
    pub behaviour: Behaviour,
    pub warnings: Vec<String>,
}

/// What the daemon itself does about a container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Behaviour {
    pub auto_remove: bool,
    /// There is always one, but without this a container that only waits acts as if there were none.
    pub has_init: bool,
    /// As [`Restart::parse`] takes it.
    pub restart: String,
    pub has_logs: bool,
    pub ports: Vec<ports::Binding>,
    pub publishes_all: bool,
    /// Rows and columns.
    pub console_size: [u16; 2],
}

impl Host {
    pub fn read(mut fields: Fields) -> Result<Self> {
        fields.forbid(
            &["Privileged", "Devices", "DeviceCgroupRules", "DeviceRequests", "CpuRealtimeRuntime"],
            UNSAFE,
        )?;
        fields.forbid(&["Dns", "DnsOptions", "DnsSearch"], "the node looks names up")?;
        fields.forbid(&["Links"], "put both containers on a network")?;
        fields.forbid(&["PidMode", "UTSMode", "UsernsMode", "Cgroup"], OWN_NAMESPACES)?;
        fields.only("IpcMode", &["private", "shareable"], OWN_NAMESPACES)?;
        fields.only("CgroupnsMode", &["private"], OWN_NAMESPACES)?;
        fields.only("Isolation", &["default"], "it is for Windows")?;
        fields.only("Runtime", &["runc"], "a node has one runtime")?;
        // The file is the client's own business.
        fields.skip(&["ContainerIDFile"]);

        let mut warnings = hints(&mut fields)?;
        let behaviour = Behaviour {
            auto_remove: fields.take("AutoRemove")?,
            has_init: fields.take("Init")?,
            restart: restart_policy(fields.inner("RestartPolicy")?)?,
            has_logs: has_logs(fields.inner("LogConfig")?)?,
            ports: ports::read(&mut fields)?,
            publishes_all: fields.take("PublishAllPorts")?,
            console_size: fields.take("ConsoleSize")?,
        };
        if behaviour.auto_remove && behaviour.restart != "no" {
            return Err(Failure::invalid("can't create 'AutoRemove' container with restart policy"));
        }
        let host = Self {
            request: Create {
                system: Some(system(&mut fields)?.into()),
                ..limits(&mut fields, &mut warnings)?
            },
            mounts: mounts::read(&mut fields)?,
            volumes_from: fields.take("VolumesFrom")?,
            network_mode: fields
                .text("NetworkMode")?
                .filter(|mode| mode != "default")
                .unwrap_or_else(|| "bridge".into()),
            behaviour,
            warnings,
        };
        fields.finish().map(|()| host)
    }
}

/// Takes them, and gives a warning for each.
pub fn hints(fields: &mut Fields) -> Result<Vec<String>> {
    let swappiness = fields
        .take::<Option<i64>>("MemorySwappiness")?
        .filter(|value| *value >= 0)
        .map(|_| "MemorySwappiness");
    Ok(HINTS.into_iter().filter(|name| fields.is_set(name)).chain(swappiness).map(not_in_force).collect())
}

fn not_in_force(name: &str) -> String {
    format!("HostConfig.{name} is not in force: a node caps what a container uses, and reserves nothing")
}

/// What is not limited takes the node's default.
fn limits(fields: &mut Fields, warnings: &mut Vec<String>) -> Result<Create> {
    let megabytes = |bytes: u64| bytes.div_ceil(1 << 20).cast_signed();
    let (memory, with_swap) = (fields.positive("Memory")?, fields.take::<i64>("MemorySwap")?);
    if with_swap != 0 && Some(with_swap) != memory {
        warnings.push("HostConfig.MemorySwap is not in force: a container that runs has no swap".into());
    }
    let period = fields.positive("CpuPeriod")?.unwrap_or(USUAL_CPU_PERIOD_US);
    let cpuset = fields.text("CpusetCpus")?.map(|list| count_cores(&list)).transpose()?;
    if cpuset.is_some() {
        warnings.push("HostConfig.CpusetCpus limits the number of cores, and the node chooses which".into());
    }
    let quota = fields.positive("CpuQuota")?.map(|quota| quota as f64 / period as f64);
    let cores = [fields.positive("NanoCpus")?.map(|nanos| nanos as f64 / 1e9), quota, cpuset];
    let mut storage = fields.inner("StorageOpt")?;
    let disk = storage
        .text("size")?
        .map(|size| dsec_sdk::wire::parse_bytes(&size))
        .transpose()
        .map_err(Failure::invalid)?;
    storage.finish()?;
    Ok(Create {
        memory_limit_mb: memory.map(|bytes| megabytes(bytes.cast_unsigned())),
        cpu_cores_limit: cores.into_iter().flatten().reduce(f64::min),
        pids_limit: fields.positive("PidsLimit")?,
        disk_limit_mb: disk.map(megabytes),
        ..Create::default()
    })
}

/// In a list such as `0-3,8`.
fn count_cores(list: &str) -> Result<f64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(f64::from(last.trim().parse::<u16>().ok()?.checked_sub(first.trim().parse().ok()?)?) + 1.0)
    };
    list.split(',')
        .map(count)
        .sum::<Option<_>>()
        .ok_or_else(|| Failure::invalid(format!("invalid CpusetCpus: {list:.64}")))
}

fn system(fields: &mut Fields) -> Result<SystemOptions> {
    let ulimit = |mut limit: Fields| {
        Ok(ResourceLimit { name: limit.take("Name")?, soft: limit.take("Soft")?, hard: limit.take("Hard")? })
    };
    let sysctls: BTreeMap<String, String> = fields.take("Sysctls")?;
    let mut system = SystemOptions {
        extra_hosts: Some(
            fields
                .take::<Vec<String>>("ExtraHosts")?
                .iter()
                .map(|line| extra_host(line))
                .collect::<Result<_>>()?,
        ),
        shm_size_bytes: fields.positive("ShmSize")?.map(i64::cast_unsigned),
        read_only: fields.take("ReadonlyRootfs")?,
        ulimits: Some(fields.list("Ulimits")?.into_iter().map(ulimit).collect::<Result<_>>()?),
        sysctls: Some(sysctls.into_iter().map(|(name, value)| Pair { name, value }).collect()),
        extra_groups: fields.take("GroupAdd")?,
        has_name_server: true,
        ..SystemOptions::default()
    };
    let mut capabilities = |name| {
        let plain = |name: String| name.to_ascii_uppercase().replacen("CAP_", "", 1);
        Ok::<Vec<_>, Failure>(fields.words(name)?.into_iter().flatten().map(plain).collect())
    };
    let (added, dropped) = (capabilities("CapAdd")?, capabilities("CapDrop")?);
    for name in added.iter().filter(|name| !CAPABILITIES.contains(&name.as_str())) {
        // Harnesses ask for it so that browsers can make user namespaces.
        (name == "SYS_ADMIN")
            .then_some(())
            .ok_or_else(|| fields.refusal(&format!("CapAdd={name:.64}"), UNSAFE))?;
        system.allow_namespaces = true;
    }
    let has = |list: &[String], own: &str| list.iter().any(|name| name == own || name == "ALL");
    let lost = CAPABILITIES.iter().filter(|own| has(&dropped, own) && !has(&added, own));
    system.dropped_capabilities = Some(lost.map(|&own| own.to_owned()).collect());
    for option in fields.take::<Vec<String>>("SecurityOpt")? {
        match option.split_once([':', '=']).unwrap_or((&option, "true")) {
            ("no-new-privileges", value) => system.no_new_privileges = value.starts_with(['t', 'T', '1']),
            // A sandbox has no label and no profile of either kind.
            ("label", "disable") | ("apparmor", "unconfined") => {}
            _ => {
                return Err(fields
                    .refusal(&format!("SecurityOpt={option:.64}"), "a container has the node's own filter"));
            }
        }
    }
    Ok(system)
}

/// `NAME:ADDRESS`
pub fn extra_host(line: &str) -> Result<Pair> {
    match line.split_once('=').or(line.split_once(':')) {
        Some((_, "host-gateway")) => {
            Err(Failure::refused("ExtraHosts=host-gateway", "no container reaches this machine that way"))
        }
        Some((name, address)) => Ok(Pair::new(name, address.trim_matches(['[', ']']))),
        None => Err(Failure::invalid(format!("invalid extra host: {line:.256}"))),
    }
}

pub fn restart_policy(mut fields: Fields) -> Result<String> {
    let policy = match (fields.text("Name")?, fields.positive("MaximumRetryCount")?) {
        (None, _) => "no".into(),
        (Some(name), None) => name,
        (Some(name), Some(count)) => format!("{name}:{count}"),
    };
    Restart::parse(&policy)
        .map(|_| policy)
        .map_err(|why| Failure::invalid(format!("invalid restart policy: {why}")))
}

/// Its options say how to rotate files, and there are none.
fn has_logs(mut fields: Fields) -> Result<bool> {
    match fields.text("Type")?.as_deref() {
        None | Some("json-file" | "local") => Ok(true),
        Some("none") => Ok(false),
        Some(other) => {
            Err(Failure::invalid(format!("logger: no log driver named '{other:.64}' is registered")))
        }
    }
}
