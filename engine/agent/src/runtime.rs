//! The agent's one thread of tasks.

use dsec_proto::{Fault, Result};
use tokio::task::LocalSet;

pub fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_io_events_per_tick(64).build();
    LocalSet::new().block_on(&runtime.map_err(Fault::internal)?, work)
}
