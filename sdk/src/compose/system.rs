//! A service's keys about its container: what it may do, and what it is called.

use dsec_proto::Result;
use dsec_proto::message::{Pair, ResourceLimit, SystemOptions};
use dsec_proto::process::CAPABILITIES;

use super::field::Field;

const UNSAFE: &str = "it is unsafe in a container, which shares the node's kernel";

/// Gives whether it is one of them.
pub fn read(key: &str, field: &Field, system: &mut SystemOptions) -> Result<bool> {
    match key {
        "hostname" => system.hostname = Some(field.string()?).filter(|name| !name.is_empty()),
        "extra_hosts" => system.extra_hosts = Some(field.items()?.iter().map(host).collect::<Result<_>>()?),
        "shm_size" => system.shm_size_bytes = Some(field.bytes()?).filter(|bytes| *bytes > 0),
        "read_only" => system.read_only = field.flag()?,
        "group_add" => system.extra_groups = Some(field.strings()?),
        "ulimits" => system.ulimits = Some(field.entries()?.iter().map(ulimit).collect::<Result<_>>()?),
        "sysctls" => {
            let setting = |(name, value): (&str, Field)| match name.starts_with("net.") {
                true => Ok(Pair::new(name, value.text()?)),
                false => Err(value.refusal("only the settings below net are a sandbox's own")),
            };
            system.sysctls = Some(field.entries()?.into_iter().map(setting).collect::<Result<_>>()?);
        }
        "security_opt" => field.items()?.iter().try_for_each(|option| security_option(option, system))?,
        // They are read together.
        "cap_add" | "cap_drop" => {}
        "cgroup" => field.only(&["private"])?,
        "ipc" if field.text()? != "host" => field.only(&["private", "shareable"])?,
        "isolation" => field.only(&["default"])?,
        "runtime" => field.only(&["runc"])?,
        "privileged" | "use_api_socket" if !field.flag()? => {}
        "privileged" => {
            return Err(field.refusal(format_args!("{UNSAFE}. Run Docker Compose in a privileged microVM")));
        }
        "use_api_socket"
        | "devices"
        | "device_cgroup_rules"
        | "gpus"
        | "ipc"
        | "pid"
        | "uts"
        | "userns_mode" => {
            field.is_empty().then_some(()).ok_or_else(|| field.refusal(UNSAFE))?;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Of those that root holds in a sandbox, by `cap_drop` and then `cap_add`.
pub fn dropped_capabilities(service: &Field) -> Result<Option<Vec<String>>> {
    let names = |key| {
        let items = service.get(key).map(|list| list.items()).transpose()?.into_iter().flatten();
        items
            .map(|item| Ok((item.text()?.to_ascii_uppercase().replacen("CAP_", "", 1), item)))
            .collect::<Result<Vec<_>>>()
    };
    let (added, dropped) = (names("cap_add")?, names("cap_drop")?);
    if let Some((name, item)) = added.iter().find(|(name, _)| !CAPABILITIES.contains(&name.as_str())) {
        return Err(item.refusal(format_args!("{name:.64}: {UNSAFE}")));
    }
    let has = |list: &[(String, Field)], own: &str| list.iter().any(|(name, _)| name == own || name == "ALL");
    let lost = CAPABILITIES.iter().filter(|own| has(&dropped, own) && !has(&added, own));
    Ok(Some(lost.map(|&own| own.to_owned()).collect::<Vec<_>>()).filter(|lost| !lost.is_empty()))
}

fn host(line: &Field) -> Result<Pair> {
    let text = line.text()?;
    let parts = text.split_once('=').or(text.split_once(':'));
    let (name, address) = parts.ok_or_else(|| line.error("write NAME=ADDRESS"))?;
    Ok(Pair::new(name, address.trim_matches(['[', ']'])))
}

fn ulimit((name, field): &(&str, Field)) -> Result<ResourceLimit> {
    let [soft, hard] = ["soft", "hard"].map(|key| match field.node.text() {
        Some(_) => field.number(),
        None => field.require(key)?.number(),
    });
    Ok(ResourceLimit { name: (*name).into(), soft: soft?, hard: hard? })
}

fn security_option(option: &Field, system: &mut SystemOptions) -> Result<()> {
    let text = option.text()?;
    match text.split_once([':', '=']).unwrap_or((text, "true")) {
        ("no-new-privileges", value) => system.no_new_privileges = value.starts_with(['t', 'T', '1']),
        // A sandbox has no label and no profile of either kind.
        ("label", "disable") | ("apparmor", "unconfined") => {}
        ("seccomp", "unconfined") => {
            return Err(
                option.refusal(format_args!("{text}: {UNSAFE}. For a browser, set x-dsec.allow_namespaces"))
            );
        }
        _ => return Err(option.refusal(format_args!("dsec cannot honour '{text:.64}'"))),
    }
    Ok(())
}
