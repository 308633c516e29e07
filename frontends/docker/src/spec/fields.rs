//! A JSON object whose every field must be accounted for.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::failure::{Failure, Result};

#[derive(Debug)]
pub struct Fields {
    /// Such as `HostConfig.`, for errors.
    prefix: String,
    left: Map<String, Value>,
}

impl Fields {
    pub fn new(prefix: impl Into<String>, object: Map<String, Value>) -> Self {
        Self { prefix: prefix.into(), left: object }
    }

    /// As in Go, the case of a name does not matter, and null stands for zero.
    pub fn take<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        match self.remove(name) {
            Value::Null => Ok(T::default()),
            value => serde_json::from_value(value)
                .map_err(|error| Failure::invalid(format!("{}{name}: {error}", self.prefix))),
        }
    }

    /// Unless it is empty.
    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        Ok(Some(self.take::<String>(name)?).filter(|text| !text.is_empty()))
    }

    /// Unless it is zero or less, which both mean no limit.
    pub fn positive(&mut self, name: &str) -> Result<Option<i64>> {
        Ok(Some(self.take(name)?).filter(|number| *number > 0))
    }

    /// A list, or one word.
    pub fn words(&mut self, name: &str) -> Result<Option<Vec<String>>> {
        match self.take(name)? {
            Value::String(word) => Ok(Some(vec![word])),
            other => serde_json::from_value(other)
                .map_err(|error| Failure::invalid(format!("{}{name}: {error}", self.prefix))),
        }
    }

    pub fn inner(&mut self, name: &str) -> Result<Self> {
        Ok(Self::new(format!("{}{name}.", self.prefix), self.take(name)?))
    }

    pub fn list(&mut self, name: &str) -> Result<Vec<Self>> {
        let items: Vec<Map<_, _>> = self.take(name)?;
        Ok(items.into_iter().map(|item| Self::new(format!("{}{name}.", self.prefix), item)).collect())
    }

    /// For those that change nothing here.
    pub fn skip(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.remove(name)));
    }

    pub fn is_set(&mut self, name: &str) -> bool {
        !is_zero(&self.remove(name))
    }

    /// It may be empty, or one of `allowed`.
    pub fn only(&mut self, name: &str, allowed: &[&str], why: &str) -> Result<()> {
        match self.text(name)? {
            Some(value) if !allowed.contains(&value.as_str()) => {
                Err(self.refusal(&format!("{name}={value:.64}"), why))
            }
            _ => Ok(()),
        }
    }

    pub fn forbid(&mut self, names: &[&str], why: &str) -> Result<()> {
        names.iter().find(|name| self.is_set(name)).map_or(Ok(()), |name| Err(self.refusal(name, why)))
    }

    pub fn refusal(&self, what: &str, why: &str) -> Failure {
        Failure::refused(format_args!("{}{what}", self.prefix), why)
    }

    /// Go's clients send every field that they know, so only one that is set is refused.
    pub fn finish(self) -> Result<()> {
        let set = self.left.iter().find(|(_, value)| !is_zero(value));
        set.map_or(Ok(()), |(name, _)| Err(self.refusal(&format!("{name:.64}"), "it is not supported")))
    }

    fn remove(&mut self, name: &str) -> Value {
        let own = self.left.keys().find(|own| own.eq_ignore_ascii_case(name)).cloned();
        own.and_then(|own| self.left.remove(&own)).unwrap_or_default()
    }
}

fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_zero),
    }
}
