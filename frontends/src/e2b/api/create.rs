//! New sandboxes, from a template or from another sandbox.

use std::collections::BTreeMap;

use dsec_proto::limits::within;
use dsec_proto::message::{Create, Pair, SandboxInfo};
use futures_util::future::try_join_all;
use hyper::header::HeaderValue;
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::describe;
use super::sandboxes::{KEEPS_MEMORY, refuse_egress_proxy};
use crate::cleanup::Cleanup;
use crate::e2b::context::Caller;
use crate::e2b::error::{Error, Result};
use crate::e2b::input::header;
use crate::e2b::instance::{Instance, Record, check_timeout, until_ready};
use crate::e2b::json::{self, require_empty};
use crate::e2b::network::Egress;
use crate::e2b::template::{BASE, Template};
use crate::http::reply::Reply;

/// slime names no template, and gives its image in the metadata.
const IMAGE_KEY: &str = "image";

/// Every request to the sandbox reads them.
const MAX_METADATA_BYTES: usize = 32 * 1024;
const MAX_METADATA_KEYS: usize = 256;
const MAX_HOST_BYTES: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    iam: Value,
    volume_mounts: Value,
    /// Every sandbox has an access token, and a client that gets one uses it.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The client itself starts the gateway for these.
    #[serde(rename = "mcp")]
    _mcp: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Network {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    rules: Value,
    egress_proxy: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<usize>,
}

pub async fn create(
    caller: &Caller<'_>,
    headers: &HeaderMap,
    mut asked: NewSandbox,
    default_timeout_s: u32,
) -> Result<Reply> {
    let env = asked.env_vars.take().into_iter().flatten().map(|(name, value)| Pair { name, value }).collect();
    let record = asked.into_record(default_timeout_s, caller.context.access.is_open())?;
    let network_rules = record.egress.rules()?;
    let template = Template::find(&caller.upstream, &record.template).await?;
    let (user, workdir) = (template.config.user.clone(), template.config.workdir.clone());
    let record = Record { user, workdir, ready_command: template.ready_command(), ..record };

    let key = header(headers, "idempotency-key").map(|key| format!("e2b-{}", blake3::hash(key.as_bytes())));
    let request = Create { env, network_rules, key, labels: vec![Record::label()], ..template.create() };
    let made = caller.client.create_then(request, |id| record.first_calls(id)).await?;
    let ready = when_ready(caller, vec![made]).await?;
    json::reply(caller.context.budgets, StatusCode::CREATED, &describe::detail(caller, headers, &ready[0]))
}

pub async fn fork(
    caller: &Caller<'_>,
    headers: &HeaderMap,
    id: &str,
    asked: Fork,
    default_timeout_s: u32,
) -> Result<Reply> {
    let original = Instance::find(&caller.client, id).await?.require_running(StatusCode::CONFLICT)?;
    let record =
        Record { timeout_s: check_timeout(asked.timeout.unwrap_or(default_timeout_s))?, ..original.record };
    let made =
        caller.client.fork_then(id, asked.count.unwrap_or(1), false, |id| record.first_calls(id)).await?;
    let result = |copy| json!({ "sandbox": describe::detail(caller, headers, copy) });
    let copies = when_ready(caller, made).await?;
    json::reply(caller.context.budgets, StatusCode::CREATED, &copies.iter().map(result).collect::<Vec<_>>())
}

/// If one does not get ready, or the client hangs up, none is left.
async fn when_ready(caller: &Caller<'_>, made: Vec<SandboxInfo>) -> Result<Vec<Instance>> {
    let stop_on_drop = |info: &SandboxInfo| {
        let sandbox = caller.client.sandbox(&info.id);
        Cleanup::new(async move { sandbox.stop().await })
    };
    let cleanups: Vec<_> = made.iter().map(stop_on_drop).collect();
    let wait = |info| async move {
        let mut instance = Instance::new(&caller.client, info)?;
        if let Some(command) = &instance.record.ready_command {
            until_ready(&instance.sandbox(), command).await?;
            instance.set_timeout(instance.record.timeout_s).await?;
        }
        Ok::<_, Error>(instance)
    };
    let ready = try_join_all(made.into_iter().map(wait)).await?;
    cleanups.into_iter().for_each(Cleanup::cancel);
    Ok(ready)
}

impl NewSandbox {
    fn into_record(self, default_timeout_s: u32, may_be_public: bool) -> Result<Record> {
        let Network { allow_out, deny_out, allow_public_traffic, mask_request_host, rules, egress_proxy } =
            self.network.unwrap_or_default();
        refuse_egress_proxy(&rules, &egress_proxy)?;
        require_empty("iam", &self.iam, "sandboxes have no identity to offer")?;
        require_empty("volumeMounts", &self.volume_mounts, "there are no volumes")?;
        if self.auto_pause_memory == Some(false) {
            return Err(Error::unsupported("autoPauseMemory", KEEPS_MEMORY));
        }
        if allow_public_traffic == Some(true) && !may_be_public {
            return Err(Error::unsupported(
                "allowPublicTraffic",
                "on this server every request needs a token",
            ));
        }
        if mask_request_host
            .as_ref()
            .is_some_and(|host| host.len() > MAX_HOST_BYTES || HeaderValue::from_str(host).is_err())
        {
            return Err(Error::invalid("maskRequestHost is not a host"));
        }
        let metadata = self.metadata.unwrap_or_default();
        within("the number of keys in metadata", metadata.len(), 0..=MAX_METADATA_KEYS)?;
        let metadata_bytes = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
        within("the size of metadata in bytes", metadata_bytes, 0..=MAX_METADATA_BYTES)?;
        Ok(Record {
            template: metadata
                .get(IMAGE_KEY)
                .filter(|_| self.template == BASE)
                .cloned()
                .unwrap_or(self.template),
            metadata,
            timeout_s: check_timeout(self.timeout.unwrap_or(default_timeout_s))?,
            auto_pause: self.auto_pause == Some(true),
            auto_resume: self.auto_resume.is_some_and(|auto_resume| auto_resume.enabled),
            egress: Egress { allow_internet_access: self.allow_internet_access, allow_out, deny_out },
            has_private_ports: allow_public_traffic == Some(false),
            mask_request_host,
            ..Record::default()
        })
    }
}
