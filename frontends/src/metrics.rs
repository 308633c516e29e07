//! `GET /metrics`, in Prometheus's text exposition format.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use dsec_sdk::{Metric, MetricKind, Sample};
use hyper::StatusCode;
use tokio::time::timeout;

use crate::http::memory::Budgets;
use crate::http::reply::{self, Refusal, Reply};
use crate::upstream::Upstream;

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Within the ten seconds that Prometheus waits by default, so that it hears why.
const TIMEOUT: Duration = Duration::from_secs(8);

pub async fn answer(budgets: &Budgets, upstream: &Upstream) -> Result<Reply, Refusal> {
    let metrics = timeout(TIMEOUT, async { upstream.client().await?.metrics().await }).await;
    let metrics = metrics
        .map_err(|_| Refusal::try_again(format!("the engine gave no metrics within {TIMEOUT:?}")))??;
    let text = Exposition(&metrics).to_string();
    Ok(reply::of_type(CONTENT_TYPE, StatusCode::OK, budgets.replies.hold(text.into_bytes())?))
}

struct Exposition<'a>(&'a [Metric]);

impl Display for Exposition<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for Metric { name, help, kind, samples, .. } in self.0 {
            let kind = match kind {
                MetricKind::Gauge => "gauge",
                MetricKind::Counter => "counter",
                MetricKind::Histogram => "histogram",
                _ => "untyped",
            };
            writeln!(out, "# HELP {name} {}\n# TYPE {name} {kind}", escape(help))?;
            samples.iter().try_for_each(|sample| write_sample(out, name, sample))?;
        }
        Ok(())
    }
}

fn write_sample(out: &mut Formatter<'_>, name: &str, sample: &Sample) -> fmt::Result {
    let Sample { suffix, labels, value, .. } = sample;
    let labels: Vec<_> = labels
        .iter()
        .map(|(name, value)| format!("{name}=\"{}\"", escape(value).replace('"', "\\\"")))
        .collect();
    if labels.is_empty() {
        writeln!(out, "{name}{suffix} {value}")
    } else {
        writeln!(out, "{name}{suffix}{{{}}} {value}", labels.join(","))
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}
