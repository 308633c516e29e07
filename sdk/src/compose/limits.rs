//! A service's keys about how much it may use. A limit of 0 or -1 is none, and then the node's default holds.

use dsec_proto::Result;
use dsec_proto::message::Create;

use super::field::Field;

const ONLY_CAPS: &str = "it is not in force: a node caps what a sandbox uses, and reserves nothing";
const USUAL_CPU_PERIOD_US: f64 = 100_000.0;

/// Gives whether it is one of them.
pub fn read(
    key: &str,
    field: &Field,
    service: &Field,
    options: &mut Create,
    warnings: &mut Vec<String>,
) -> Result<bool> {
    match key {
        "mem_limit" => options.memory_limit_mb = options.memory_limit_mb.or(megabytes(field)?),
        "cpus" | "cpu_count" => options.cpu_cores_limit = options.cpu_cores_limit.or(positive(field)?),
        "pids_limit" => options.pids_limit = options.pids_limit.or(positive(field)?),
        "cpu_period" => {}
        "cpu_quota" => {
            let period = service.get("cpu_period").map(|period| positive(&period)).transpose()?.flatten();
            let cores = positive(field)?.map(|quota: f64| quota / period.unwrap_or(USUAL_CPU_PERIOD_US));
            options.cpu_cores_limit = options.cpu_cores_limit.or(cores);
        }
        "storage_opt" => {
            for (key, option) in field.settings()? {
                let size = (key == "size").then(|| megabytes(&option));
                options.disk_limit_mb = size.ok_or_else(|| option.unread(key, key))??;
            }
        }
        "cpu_shares" | "mem_reservation" | "mem_swappiness" | "memswap_limit" | "oom_score_adj" => {
            warnings.push(field.about(ONLY_CAPS));
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Those of `deploy`, which go before the others.
pub fn read_resources(resources: &Field, options: &mut Create, warnings: &mut Vec<String>) -> Result<()> {
    for (kind, group) in resources.settings()? {
        for (key, field) in group.settings()? {
            match (kind, key) {
                ("limits", "memory") => options.memory_limit_mb = megabytes(&field)?,
                ("limits", "cpus") => options.cpu_cores_limit = positive(&field)?,
                ("limits", "pids") => options.pids_limit = positive(&field)?,
                ("reservations", "memory" | "cpus") => warnings.push(field.about(ONLY_CAPS)),
                ("reservations", "devices") if field.is_empty() => {}
                ("reservations", "devices") => {
                    return Err(field.refusal("a service gets no device of the node, such as a GPU"));
                }
                _ => return Err(field.unread(key, "generic_resources")),
            }
        }
    }
    Ok(())
}

fn megabytes(field: &Field) -> Result<Option<i64>> {
    let bytes = if field.text()? == "-1" { 0 } else { field.bytes()? };
    Ok(Some(bytes.div_ceil(1 << 20).cast_signed()).filter(|limit| *limit > 0))
}

fn positive<T: std::str::FromStr + PartialOrd + Default>(field: &Field) -> Result<Option<T>> {
    Ok(Some(field.number()?).filter(|limit| *limit > T::default()))
}
