//! The calls on one sandbox.

use dsec_proto::message::{SandboxInfo, SetNetworkRules};
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::describe;
use crate::e2b::context::Caller;
use crate::e2b::error::{Error, Result};
use crate::e2b::instance::{DEFAULT_TIMEOUT_S, Instance};
use crate::e2b::json::{self, no_content, require_empty};
use crate::e2b::network::Egress;
use crate::http::reply::Reply;

pub const KEEPS_MEMORY: &str = "a pause always keeps the sandbox's processes";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NetworkUpdate {
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    rules: Value,
    egress_proxy: Value,
}

pub async fn get(caller: &Caller<'_>, headers: &HeaderMap, id: &str) -> Result<Reply> {
    let instance = Instance::find(&caller.client, id).await?;
    json::reply(caller.context.budgets, StatusCode::OK, &describe::detail(caller, headers, &instance))
}

pub async fn kill(caller: &Caller<'_>, id: &str) -> Result<Reply> {
    Instance::find_unless_lost(&caller.client, id).await?.sandbox().stop().await?;
    Ok(no_content())
}

/// It never shortens the life of one that runs.
pub async fn connect(caller: &Caller<'_>, headers: &HeaderMap, id: &str, asked: Connect) -> Result<Reply> {
    require_memory(asked.memory)?;
    let mut instance = Instance::find(&caller.client, id).await?;
    let (timeout_s, was_paused) = (asked.timeout.unwrap_or(DEFAULT_TIMEOUT_S), instance.is_paused());
    if was_paused {
        instance.resume(timeout_s).await?;
    } else if instance.info.deadline_unix_s < Some(json::now().as_secs_f64() + f64::from(timeout_s)) {
        instance.set_timeout(timeout_s).await?;
    }
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    json::reply(caller.context.budgets, status, &describe::detail(caller, headers, &instance))
}

pub async fn pause(caller: &Caller<'_>, id: &str, asked: Pause) -> Result<Reply> {
    require_memory(asked.memory)?;
    Instance::find(&caller.client, id)
        .await?
        .require_running(StatusCode::CONFLICT)?
        .sandbox()
        .pause()
        .await?;
    Ok(no_content())
}

pub async fn set_timeout(caller: &Caller<'_>, id: &str, asked: Timeout) -> Result<Reply> {
    let mut instance = Instance::find(&caller.client, id).await?.require_running(StatusCode::NOT_FOUND)?;
    instance.set_timeout(asked.timeout).await.map(|()| no_content())
}

pub async fn set_network(caller: &Caller<'_>, id: &str, asked: NetworkUpdate) -> Result<Reply> {
    let NetworkUpdate { allow_internet_access, allow_out, deny_out, rules, egress_proxy } = asked;
    refuse_egress_proxy(&rules, &egress_proxy)?;
    let Instance { client, mut record, .. } = Instance::find(&caller.client, id).await?;
    record.egress = Egress { allow_internet_access, allow_out, deny_out };
    let rules = record.egress.rules()?;
    client.ask::<SandboxInfo>(SetNetworkRules { sandbox: id.into(), rules, address: None }).await?;
    client.ask::<SandboxInfo>(record.annotation(id)).await?;
    Ok(no_content())
}

pub fn refuse_egress_proxy(rules: &Value, egress_proxy: &Value) -> Result<()> {
    require_empty("rules", rules, "a sandbox's requests are neither read nor changed")?;
    require_empty("egressProxy", egress_proxy, "a sandbox's traffic leaves straight from its node")
}

fn require_memory(memory: Option<bool>) -> Result<()> {
    if memory == Some(false) { Err(Error::unsupported("memory", KEEPS_MEMORY)) } else { Ok(()) }
}
