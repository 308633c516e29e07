//! The `filters` of a list, a prune or the events.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde_json::Value;

use crate::failure::{Failure, Result};

#[derive(Debug)]
pub struct Filters(BTreeMap<String, Vec<String>>);

impl Filters {
    /// Each has a list of values or, from Go, a set of them.
    pub fn parse(given: BTreeMap<String, Value>, known: &[&str]) -> Result<Self> {
        let read = |(name, values): (String, Value)| {
            let values = match values {
                Value::Object(set) => Some(set.into_iter().map(|(value, _)| value).collect()),
                list => serde_json::from_value(list).ok(),
            };
            let values = values.filter(|_| known.contains(&name.as_str()));
            values
                .map(|values| (name.clone(), values))
                .ok_or_else(|| Failure::invalid(format!("invalid filter '{name:.64}'")))
        };
        given.into_iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub fn values(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether that filter is absent, or one of its values passes.
    pub fn any(&self, name: &str, passes: impl Fn(&str) -> bool) -> bool {
        self.values(name).is_empty() || self.values(name).iter().any(|value| passes(value))
    }

    pub fn is(&self, name: &str, own: &str) -> bool {
        self.any(name, |value| value == own)
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.values(name).first().map(|value| matches!(value.as_str(), "1" | "true" | "True"))
    }

    /// Those for names are regular expressions.
    pub fn patterns(&self, name: &str) -> impl Fn(&str) -> bool + use<> {
        let compile = |value: &String| (Regex::new(value).ok(), value.clone());
        let patterns: Vec<_> = self.values(name).iter().map(compile).collect();
        move |own| {
            let passes = |(regex, text): &(Option<Regex>, String)| {
                own == text || regex.as_ref().is_some_and(|it| it.is_match(own))
            };
            patterns.is_empty() || patterns.iter().any(passes)
        }
    }

    pub fn has_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        let has = |wanted: &String| match wanted.split_once('=') {
            Some((name, value)) => labels.get(name).is_some_and(|own| own == value),
            None => labels.contains_key(wanted),
        };
        self.values("label").iter().all(has) && !self.values("label!").iter().any(has)
    }

    /// For a prune.
    pub fn selects(&self, labels: &BTreeMap<String, String>, created_unix_s: f64) -> bool {
        self.has_labels(labels)
            && self
                .any("until", |value| crate::time::parse(value).is_some_and(|until| created_unix_s < until))
    }
}
