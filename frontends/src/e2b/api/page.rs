//! Lists, a page at a time. A token names the last item that was given, so a page holds whatever comes or goes.

use dsec_proto::limits::within;
use hyper::StatusCode;
use serde_json::Value;

use crate::e2b::error::{Error, Result};
use crate::e2b::json;
use crate::e2b::query::Query;
use crate::http::memory::Budgets;
use crate::http::reply::Reply;

const DEFAULT_ITEMS: usize = 100;
const MAX_ITEMS: usize = 1000;

pub struct Page {
    limit: usize,
    after: Option<String>,
    pub is_ascending: bool,
}

impl Page {
    /// The newest come first.
    pub fn of(query: &mut Query) -> Result<Self> {
        let limit = within("limit", query.take("limit")?.unwrap_or(DEFAULT_ITEMS), 1..=MAX_ITEMS)?;
        Ok(Self { limit, after: query.take("nextToken")?, is_ascending: false })
    }

    /// `place` gives an item's time, and a name that no other has.
    pub fn reply<T>(
        self,
        budgets: &Budgets,
        items: &[T],
        place: fn(&T) -> (u64, &str),
        describe: fn(&T) -> Value,
    ) -> Result<Reply> {
        let token = |(time, name): (u64, &str)| format!("{time:020}-{name}");
        let order =
            |one: &String, other: &String| if self.is_ascending { one.cmp(other) } else { other.cmp(one) };
        let mut items: Vec<_> = items.iter().map(|item| (token(place(item)), item)).collect();
        items.retain(|(token, _)| self.after.as_ref().is_none_or(|after| order(token, after).is_gt()));
        items.sort_unstable_by(|one, other| order(&one.0, &other.0));

        let page: Vec<_> = items.iter().take(self.limit).map(|(_, item)| describe(item)).collect();
        let mut reply = json::reply(budgets, StatusCode::OK, &page)?;
        if items.len() > self.limit {
            let next = items[self.limit - 1].0.as_str().try_into().map_err(Error::of_platform)?;
            reply.headers_mut().insert("x-next-token", next);
        }
        Ok(reply)
    }
}
