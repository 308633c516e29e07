//! A sandbox's JSON.

use hyper::HeaderMap;
use serde_json::{Value, json};

use crate::e2b::context::Caller;
use crate::e2b::grant::Purpose;
use crate::e2b::instance::Instance;
use crate::e2b::json::{micros, now, timestamp};
use crate::http::access::{authority, names_loopback};

/// The SDKs take it to say which features they may use.
const ENVD_VERSION: &str = "0.6.4";

pub fn state(instance: &Instance) -> &'static str {
    if instance.is_paused() { "paused" } else { "running" }
}

/// As a list has it.
pub fn summary(instance: &Instance) -> Value {
    let Instance { info, record, .. } = instance;
    json!({
        "sandboxID": info.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "",
        "envdVersion": ENVD_VERSION,
        "state": state(instance),
        "startedAt": timestamp(micros(info.created_unix_s)),
        "endAt": timestamp(micros(info.deadline_unix_s.unwrap_or_else(|| now().as_secs_f64()))),
        "cpuCount": cpu_count(instance),
        "memoryMB": info.memory_limit_mb,
        "diskSizeMB": info.disk_limit_mb,
        "metadata": record.metadata,
    })
}

/// With its options, and the way to it.
pub fn detail(caller: &Caller, headers: &HeaderMap, instance: &Instance) -> Value {
    let (mut detail, record, sandbox) = (summary(instance), &instance.record, instance.id());
    let is_public = caller.context.access.is_open() && !record.has_private_ports;
    detail["domain"] = domain(headers).into();
    detail["envdAccessToken"] = caller.grant(Purpose::Envd { sandbox }).into();
    detail["trafficAccessToken"] = (!is_public).then(|| caller.grant(Purpose::Traffic { sandbox })).into();
    detail["allowInternetAccess"] = record.egress.allow_internet_access.into();
    let on_timeout = if record.auto_pause { "pause" } else { "kill" };
    detail["lifecycle"] = json!({ "onTimeout": on_timeout, "autoResume": record.auto_resume });
    detail["network"] = json!({
        "allowPublicTraffic": is_public,
        "allowOut": record.egress.allow_out,
        "denyOut": record.egress.deny_out,
    });
    if let Some(mask) = &record.mask_request_host {
        detail["network"]["maskRequestHost"] = mask.as_str().into();
    }
    detail
}

pub fn cpu_count(instance: &Instance) -> u32 {
    dsec_proto::message::cpu_millis(instance.info.cpu_cores_limit).div_ceil(1000)
}

/// What follows `PORT-ID.` in the hosts of its ports. Without one, the SDKs would use E2B's own.
fn domain(headers: &HeaderMap) -> String {
    match authority(headers) {
        Some(authority) if !names_loopback(&authority) => authority.to_string(),
        local => {
            local.and_then(|it| it.port_u16()).map_or("localhost".into(), |port| format!("localhost:{port}"))
        }
    }
}
