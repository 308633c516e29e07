//! Function calls: code that runs once, in a container that was made in advance and is never used again.
//!
//! ```text
//! get the input and image ─▶ quota ─▶ permit ─▶ take a container ─▶ load it ─▶ compile, run, fetch ─▶ answer
//! └───────────────────────── the queue's timeout ─────────────────────────┘
//! ```
//!
//! A call waits for its GPUs between its compile and its run, for what is left of that timeout.
//!
//! Permits are the whole node's, so no call waits while another shard is idle. A permit's number chooses the
//! shard, and low numbers are used first, so a light load needs one interpreter for each image.

mod backlog;
mod container;
mod deadline;
mod exchange;
mod plan;
mod pool;
mod spool;
mod wire;

use std::rc::Rc;

use dsec_image::Image;
use dsec_proto::link::{Call, Received};
use dsec_proto::message::{Done, FnCall};
use dsec_proto::shard::{self, Permit};
use dsec_proto::sheet::Sheet;
use dsec_proto::{Body, Result, project};
use futures_lite::future;

use self::backlog::Waiting;
use self::deadline::Deadline;
use self::exchange::Exchange;
use self::plan::Plan;
use self::pool::Pools;
use self::spool::{Caller, Spool};
use crate::admission::Permits;
use crate::cluster::quotas;
use crate::config::language::{self, Languages};
use crate::host::Host;
use crate::images::uses::InUse;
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
        let (timer, project) = (&self.host.timer, project::of(call));
        let (plan, deadline) = self.plan(call, request)?;
        let _in_use = InUse::wanted(project, [plan.request.image.as_str()]);
        let mut spool = Spool::new(call, timer, spool::PATIENCE);
        let input = async {
            let read = spool.read_ahead(backlog::size(&plan.request));
            deadline.wait(read, "its input was still on the way").await?;
            Waiting::begin(&plan.request)
        };
        // These come first, so that calls which wait for a slow caller, store or registry hold no permit.
        let (waiting, image) = future::try_zip(input, self.hold_image(call, &plan, &deadline)).await?;
        let room =
            call.unless_failed(quotas::charge(timer, project, plan.amount(), true, deadline.left())).await?;
        let share = self.host.gpus.admit_call(project, plan.request.gpus);
        let _share = deadline.wait(share, "other calls wait for several GPUs").await?;
        let granted = self.permits.for_call(project, plan.limits.cores(), plan.request.gpus > 0);
        let granted = deadline.wait(granted, "the node is busy with other calls").await?;
        drop(waiting);

        match u16::try_from(granted.permit.number / PERMITS_PER_SHARD % u32::from(self.host.settings.shards))
        {
            Ok(owner) if owner != self.shard => {
                let request = FnCall { queue_timeout_s: Some(deadline.left().as_secs_f64()), ..plan.request };
                call.unless_failed(self.run_on(owner, &mut spool, request, granted.permit.clone())).await?;
            }
            _ => self.run(&mut spool, &plan, &deadline, image, &granted.permit).await?,
        }
        drop((granted, room));
        spool.flush().await.map(|()| Done {}.into())
    }

    /// Answers a shard, which sends the permit that it holds.
    pub async fn answer_admitted(&self, call: &shard::Call, request: FnCall) -> Result<Done> {
        let permit = call.expect().await?;
        let (plan, deadline) = self.plan(call, request)?;
        let image = self.hold_image(call, &plan, &deadline).await?;
        let mut spool = Spool::new(call, &self.host.timer, spool::READ_TIMEOUT);
        self.run(&mut spool, &plan, &deadline, image, &permit).await?;
        spool.flush().await.map(|()| Done {})
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        let (pools, containers, spare) = self.pools.sizes();
        sheet.gauge("dsec_fncall_pools", "Pools of containers for function calls.").add(&[], pools as f64);
        let family = sheet.gauge("dsec_fncall_cells", "Containers in those pools.");
        family.add(&[("state", "spare")], spare as f64);
        family.add(&[("state", "busy")], containers.saturating_sub(spare) as f64);
    }

    fn plan<'a, S: Caller>(&'a self, call: &'a Call<S>, request: FnCall) -> Result<(Plan, Deadline<'a, S>)> {
        let plan = Plan::new(request, self.host.settings.fncall.defaults, &self.languages)?;
        self.host.gpus.check_count(plan.request.gpus)?;
        let deadline = Deadline::new(&self.host.timer, call, plan.limits.queue_timeout);
        Ok((plan, deadline))
    }

    async fn hold_image<S: Caller>(
        &self,
        call: &Call<S>,
        plan: &Plan,
        deadline: &Deadline<'_, S>,
    ) -> Result<(Image, Held)> {
        let image = self
            .host
            .hold_image(Requester::of(call), Parts { base: &plan.request.image, ..Parts::default() });
        deadline.wait(image, "the image was still being fetched").await
    }

    async fn run_on(
        &self,
        shard: u16,
        spool: &mut Spool<'_, Body>,
        request: FnCall,
        permit: Permit,
    ) -> Result<()> {
        let onward = self.permits.mesh.to(shard).call_for(spool.call.project.as_deref(), request).await?;
        onward.send(permit).await?;
        let mut has_more = true;
        while has_more {
            let body = onward.unless_failed(spool.receive()).await?;
            has_more = spool::is_input(&body);
            onward.send(shard::Body::try_from(body)?).await?;
        }
        while let Received::More(body) = onward.receive().await? {
            spool.send(body.try_into()?).await?;
        }
        Ok(())
    }

    async fn run<S: Caller>(
        &self,
        spool: &mut Spool<'_, S>,
        plan: &Plan,
        deadline: &Deadline<'_, S>,
        (image, layers): (Image, Held),
        permit: &Permit,
    ) -> Result<()> {
        let call = spool.call;
        let mut loan = self.pools.join(&image, layers, &plan.language, plan.request.gpus > 0);
        let limits = plan.limits.of_cgroup(plan.limits.run, &self.host.settings);
        deadline.wait(loan.take(limits), "its container was still being made").await?;
        let mut exchange = Exchange { host: &self.host, spool, plan, loan };
        deadline.wait(exchange.load(permit), "its input was still on the way").await?;
        let outcome = call.unless_failed(exchange.run(deadline.left())).await;
        exchange.loan.pool.check_layers().and(outcome)
    }
}
