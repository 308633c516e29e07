//! A build, from its start to its last record.

use std::time::Duration;

use dsec_proto::message::{Create, ImageInfo, TagImage};
use dsec_sdk::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::builder::Builder;
use super::lease::Lease;
use super::log::Log;
use super::record::{Build, Level, Reason, Record, Status};
use super::steps::{Base, Plan};
use crate::e2b::error::{Error, Result};
use crate::e2b::instance::until_ready;
use crate::e2b::network::Egress;
use crate::e2b::template::{Reference, Settings, Template};
use crate::upstream::Upstream;

const MAX_BUILD_TIME: Duration = Duration::from_secs(3600);

/// How often clients can see more of the log.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);

pub async fn to_its_end(upstream: &Upstream, build: Build, record: Record, plan: Plan) {
    let (sender, mut changes) = watch::channel(record.clone());
    let work = async {
        let mut log = Log::new(sender);
        let outcome = timeout(MAX_BUILD_TIME, carry_out(upstream, &build, &record, plan, &mut log)).await;
        let too_long = |_| Err(Error::invalid(format!("the build took more than {MAX_BUILD_TIME:?}")));
        let failure = outcome.unwrap_or_else(too_long).err();
        (
            failure.map(|error| Reason { message: error.to_string(), step: Some(log.step.clone()) }),
            log.finish(),
        )
    };
    // It is never cut off in a write, which could then land after the last.
    let show = async {
        while changes.changed().await.is_ok() {
            let record = changes.borrow_and_update().clone();
            let _ = build.write(&record).await;
            sleep(WRITE_INTERVAL).await;
        }
    };
    let ((reason, mut record), ()) = tokio::join!(work, show);
    if let Some(reason) = &reason {
        record.note(Level::Error, reason.message.clone());
    }
    let status = if reason.is_some() { Status::Error } else { Status::Ready };
    if let Err(error) = build.close(&Record { status, reason, ..record }).await {
        warn!(build = build.id(), %error, "cannot record the end of a build");
    }
}

async fn carry_out(
    upstream: &Upstream,
    build: &Build,
    asked: &Record,
    plan: Plan,
    log: &mut Log,
) -> Result<()> {
    let (client, id) = (&build.client, build.id());
    let (Base::Image(base) | Base::Template(base)) = &plan.base;
    log.begin("base", format!("FROM {base}"));
    let mut template = Template::find(upstream, base).await?;
    let (is_image, inherited) = (matches!(plan.base, Base::Image(_)), template.settings);
    template.settings = Settings {
        build_id: Some(id.clone()),
        snapshot_of: None,
        cpu_count: asked.cpu_count,
        memory_mb: asked.memory_mb,
        start_command: None,
        ready_command: None,
    };
    let mut builder = Builder::start(client, template, log).await?;
    if is_image {
        builder.provision().await?;
    }
    for (index, step) in plan.steps.iter().enumerate() {
        builder.log.begin(index + 1, step);
        builder.step(step).await?;
    }

    builder.log.begin("finalize", "saving the template");
    let inherited = if is_image { Settings::default() } else { inherited };
    builder.template.settings.start_command = plan.start_command.or(inherited.start_command);
    builder.template.settings.ready_command = plan.ready_command.or(inherited.ready_command);
    let name = |tag| Reference { name: &asked.template, tag: Some(tag) }.image();
    let template = builder.pack(name(&id)).await?;
    if let Err(error) = try_out(client, &template).await {
        let _ = client.remove_image(&template.image.name).await;
        return Err(error);
    }
    for tag in &asked.tags {
        client.ask::<ImageInfo>(TagImage { source: name(&id), name: name(tag), config: None }).await?;
    }
    Ok(())
}

/// A template that does not get ready fails its build, and not each create.
async fn try_out(client: &Client, template: &Template) -> Result<()> {
    let Some(command) = template.ready_command() else { return Ok(()) };
    let request = Create { network_rules: Egress::default().rules()?, ..template.create() };
    until_ready(&*Lease::create(client, request).await?, &command).await
}
