//! The list of sandboxes, and its filters.

use chrono::{DateTime, FixedOffset};
use percent_encoding::percent_decode_str;

use super::describe;
use super::page::Page;
use crate::e2b::context::Caller;
use crate::e2b::error::{Error, Result};
use crate::e2b::instance::Instance;
use crate::e2b::json::micros;
use crate::e2b::query::Query;
use crate::e2b::template::Reference;
use crate::http::reply::Reply;

struct Filter {
    metadata: Vec<(String, String)>,
    states: Vec<String>,
    template: Option<String>,
    started_after: Option<DateTime<FixedOffset>>,
}

pub async fn sandboxes(caller: &Caller<'_>, mut query: Query) -> Result<Reply> {
    let (filter, mut page) = (Filter::of(&mut query)?, Page::of(&mut query)?);
    page.is_ascending = match query.take::<String>("order")?.as_deref() {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(_) => return Err(Error::invalid("`order` is asc or desc")),
    };
    query.finish()?;
    let mut instances = Instance::all(&caller.client).await?;
    instances.retain(|instance| filter.admits(instance));
    let budgets = caller.context.budgets;
    page.reply(
        budgets,
        &instances,
        |it| (micros(it.info.created_unix_s).cast_unsigned(), it.id()),
        describe::summary,
    )
}

impl Filter {
    fn of(query: &mut Query) -> Result<Self> {
        let lists = query.take_all("state");
        let states: Vec<_> = lists.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
        if states.iter().any(|state| state != "running" && state != "paused") {
            return Err(Error::invalid("`state` is running or paused"));
        }
        // It is a query of its own, whose keys and values are escaped once more.
        let metadata: String = query.take("metadata")?.unwrap_or_default();
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let metadata =
            form_urlencoded::parse(metadata.as_bytes()).map(|(key, value)| (decode(&key), decode(&value)));
        let (template, started_after) = (query.take("template")?, query.take("startedAfter")?);
        Ok(Self { metadata: metadata.collect(), states, template, started_after })
    }

    fn admits(&self, instance: &Instance) -> bool {
        let Instance { info, record, .. } = instance;
        let is_template = |name: &String| {
            *name == record.template || Reference::parse(&record.template).is_ok_and(|own| own.name == name)
        };
        self.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && (self.states.is_empty() || self.states.iter().any(|state| state == describe::state(instance)))
            && self.template.as_ref().is_none_or(is_template)
            && self.started_after.is_none_or(|time| micros(info.created_unix_s) >= time.timestamp_micros())
    }
}
