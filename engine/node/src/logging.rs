//! Logs go to standard error: as text to a terminal, and otherwise as JSON lines.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::fmt::MakeWriter;

const MAX_UNWRITTEN_LINES: usize = 16_384;

/// `DSEC_LOG` names the lowest level that is written.
pub fn init(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let level =
        std::env::var("DSEC_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(writer);
    if std::io::stderr().is_terminal() { logs.init() } else { logs.json().flatten_event(true).init() }
}

/// Drops lines while the reader stalls, so that no request waits for it. Dropping the guard writes the rest.
pub fn init_lossy() -> WorkerGuard {
    let (log, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_UNWRITTEN_LINES).finish(std::io::stderr());
    init(log);
    guard
}
