//! Function calls: code that runs once, in a container that was made in advance and is never used again.
//!
//! ```text
//! fetch the image ─▶ wait for a permit ─▶ take a container ─▶ send the input ─▶ compile ─▶ run ─▶ fetch files
//! └──────────────────────────── the queue's timeout ───────────────────────┘
//! ```
//!
//! Permits are the whole node's, so no call waits while another shard is idle. A permit's number chooses the
//! shard, and low numbers are used first, so a light load needs one interpreter for each image.

mod backlog;
mod container;
mod deadline;
mod exchange;
mod plan;
mod pool;
mod wire;

use std::rc::Rc;

use dsec_image::Image;
use dsec_proto::link::Call;
use dsec_proto::message::{Done, FnCall};
use dsec_proto::shard::{self, Permit};
use dsec_proto::sheet::Sheet;
use dsec_proto::{Body, Result, project};

use self::backlog::Waiting;
use self::deadline::Deadline;
use self::exchange::{Caller, Exchange};
use self::plan::Plan;
use self::pool::Pools;
use crate::admission::Permits;
use crate::config::language::{self, Languages};
use crate::host::Host;
use crate::images::{Parts, Requester};
use crate::layers::Held;

/// As many as one interpreter forks for without becoming their bottleneck.
const PERMITS_PER_SHARD: u32 = 8;

/// A shard's part.
#[derive(Debug)]
pub struct FnCalls {
    shard: u16,
    host: Rc<Host>,
    permits: Permits,
    languages: Languages,
    pools: Rc<Pools>,
}

impl FnCalls {
    pub fn new(shard: u16, host: Rc<Host>, permits: Permits) -> Result<Self> {
        let (languages, pools) =
            (language::table(&host.settings.fncall.languages)?, Pools::new(host.clone(), permits.clone()));
        Ok(Self { shard, host, permits, languages, pools })
    }

    /// Answers a client.
    pub async fn answer(&self, call: &Call<Body>, request: FnCall) -> Result<Body> {
        let waiting = Waiting::begin(&request)?;
        // The image comes first, so that calls which wait for a slow store or registry hold no permit.
        let (plan, deadline, image) = self.prepare(call, request).await?;
        let granted = self.permits.for_call(project::of(call), plan.limits.cores());
        let granted = deadline.wait(granted, "the node is busy with other calls").await?;
        drop(waiting);

        match u16::try_from(granted.permit.number / PERMITS_PER_SHARD % u32::from(self.host.settings.shards))
        {
            Ok(owner) if owner != self.shard => {
                let request = FnCall { queue_timeout_s: Some(deadline.left().as_secs_f64()), ..plan.request };
                let link = self.permits.mesh.to(owner);
                let onward = call.unless_failed(link.call_for(call.project.as_deref(), request)).await?;
                onward.send(granted.permit.clone()).await?;
                call.relay(&onward).await
            }
            _ => self.run(call, &plan, &deadline, image, &granted.permit).await.map(Body::from),
        }
    }

    /// Answers a shard, which sends the permit that it holds.
    pub async fn answer_admitted(&self, call: &shard::Call, request: FnCall) -> Result<Done> {
        let permit = call.expect().await?;
        let (plan, deadline, image) = self.prepare(call, request).await?;
        self.run(call, &plan, &deadline, image, &permit).await
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        let (pools, containers, spare) = self.pools.sizes();
        sheet.gauge("dsec_fncall_pools", "Pools of containers for function calls.").add(&[], pools as f64);
        let family = sheet.gauge("dsec_fncall_cells", "Containers in those pools.");
        family.add(&[("state", "spare")], spare as f64);
        family.add(&[("state", "busy")], containers.saturating_sub(spare) as f64);
    }

    async fn prepare<'a, S: Caller>(
        &'a self,
        call: &'a Call<S>,
        request: FnCall,
    ) -> Result<(Plan, Deadline<'a, S>, (Image, Held))> {
        let plan = Plan::new(request, self.host.settings.fncall.defaults, &self.languages)?;
        let deadline = Deadline::new(&self.host.timer, call, plan.limits.queue_timeout);
        let image = self
            .host
            .hold_image(Requester::of(call), Parts { base: &plan.request.image, ..Parts::default() });
        let image = deadline.wait(image, "the image was still being fetched").await?;
        Ok((plan, deadline, image))
    }

    async fn run<S: Caller>(
        &self,
        call: &Call<S>,
        plan: &Plan,
        deadline: &Deadline<'_, S>,
        (image, layers): (Image, Held),
        permit: &Permit,
    ) -> Result<Done> {
        let mut loan = self.pools.join(&image, layers, &plan.language);
        let limits = plan.limits.of_cgroup(plan.limits.run, &self.host.settings);
        deadline.wait(loan.take(limits), "its container was still being made").await?;
        let mut exchange = Exchange { host: &self.host, call, plan, loan };
        deadline.wait(exchange.load(permit), "its input was still on the way").await?;
        let outcome = call.unless_failed(exchange.run()).await;
        exchange.loan.pool.check_layers().and(outcome)
    }
}
