//! The options that select among live and ended sandboxes.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use chrono::DateTime;
use dsec_sdk::{Client, Search};

use crate::options::{Labels, With, pair};
use crate::sandboxes::complete;

#[derive(Debug, clap::Args)]
pub struct Filters {
    #[command(flatten)]
    pub labels: Labels,
    /// Only those with this label, id, image, state, outcome, blame, parent or group, or that were alive since or until
    /// a time, such as 2h or 2030-01-31T12:00:00Z
    #[arg(short, long = "filter", value_name = "NAME=VALUE", value_parser = pair)]
    filters: Vec<(String, String)>,
    /// Only so many of the newest
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,
}

impl Filters {
    pub fn are_only_labels(&self) -> bool {
        self.filters.is_empty() && self.last.is_none()
    }

    /// As in Docker, these look beyond the live ones by themselves.
    pub fn imply_ended(&self) -> bool {
        self.last.is_some() || self.filters.iter().any(|(name, _)| name == "state" || name == "status")
    }

    /// It also takes Docker's names for an image and a state.
    pub async fn to_search(&self, client: &Client) -> Result<Search> {
        let mut search =
            Search::new().with(self.labels.pairs(), |search, (name, value)| search.label(name, value));
        let mut given = Vec::new();
        for (name, value) in &self.filters {
            let name = match name.as_str() {
                "ancestor" => "image",
                "status" => "state",
                name => name,
            };
            if given.contains(&name) && !["label", "state", "outcome"].contains(&name) {
                bail!("the filter {name} can be given only once");
            }
            given.push(name);
            search = match name {
                "label" => {
                    pair(value).map(|(name, value)| search.label(name, value)).context("the filter label")?
                }
                "id" => search.id_prefix(value),
                "image" => search.image(value),
                "state" if value == "exited" => search.state("stopped").state("lost"),
                "state" => search.state(value),
                "outcome" => search.outcome(value),
                "blame" => search.blame(value),
                "parent" => search.parent(complete(client, value).await?),
                "group" => search.group(value.parse::<dsec_proto::SandboxId>()?.to_string()),
                "since" => search.since(time(value)?),
                "until" => search.until(time(value)?),
                _ => bail!(
                    "a filter is one of label, id, image, state, outcome, blame, parent, group, since and until, not '{name}'"
                ),
            };
        }
        Ok(search.with(self.last, Search::limit))
    }
}

fn time(text: &str) -> Result<SystemTime> {
    let ago = dsec_sdk::wire::parse_nanoseconds(text).ok().map(Duration::from_nanos);
    let ago = ago.and_then(|ago| SystemTime::now().checked_sub(ago));
    ago.or_else(|| DateTime::parse_from_rfc3339(text).ok().map(SystemTime::from))
        .with_context(|| format!("a time is like 90s, 2h or 2030-01-31T12:00:00Z, and not '{text}'"))
}
