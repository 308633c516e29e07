//! A Compose file as a tree, in which every value knows where it was written.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use dsec_proto::Fault;
use indexmap::IndexMap;

pub type Variables = BTreeMap<String, String>;

/// A file, with what its values are read against.
#[derive(Debug, Default)]
pub struct Source {
    pub name: String,
    /// Where its relative paths start.
    pub folder: PathBuf,
    pub variables: Arc<Variables>,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub source: Arc<Source>,
    /// Both count from 1.
    pub line: u64,
    pub column: u64,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    /// In a mapping, that of its key.
    pub place: Place,
    pub merge: Merge,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Text(String),
    /// One that was written without quotes, in decimal.
    Number(String),
    List(Vec<Node>),
    Map(IndexMap<String, Node>),
}

/// What a value does to one that an earlier file has in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Combine,
    Override,
    /// Both count as absent.
    Reset,
}

impl Place {
    pub fn error(&self, why: impl fmt::Display) -> Fault {
        Fault::invalid(format!("{self}: {why}"))
    }

    pub fn node(&self, value: Value) -> Node {
        Node { value, place: self.clone(), merge: Merge::Combine }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}:{}", self.source.name, self.line, self.column)
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        let (Value::Text(text) | Value::Number(text)) = &self.value else { return None };
        Some(text)
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Map(entries) = &self.value else { return None };
        entries.get(key).filter(|found| found.merge != Merge::Reset && found.value != Value::Null)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.entries_mut()?.get_mut(key)
    }

    pub fn entries_mut(&mut self) -> Option<&mut IndexMap<String, Self>> {
        let Value::Map(entries) = &mut self.value else { return None };
        Some(entries)
    }

    pub fn children_mut(&mut self) -> Vec<&mut Self> {
        match &mut self.value {
            Value::List(items) => items.iter_mut().collect(),
            Value::Map(entries) => entries.values_mut().collect(),
            _ => Vec::new(),
        }
    }

    /// About how many bytes a copy takes, and how deep it is nested.
    pub fn measure(&self) -> (usize, usize) {
        let own = (size_of::<Self>() + self.text().map_or(0, str::len), 1);
        let add = |(bytes, depth): (usize, usize), (key_bytes, child): (usize, &Self)| {
            let below = child.measure();
            (bytes + key_bytes + below.0, depth.max(1 + below.1))
        };
        match &self.value {
            Value::List(items) => items.iter().map(|item| (0, item)).fold(own, add),
            Value::Map(entries) => entries.iter().map(|(key, child)| (key.len(), child)).fold(own, add),
            _ => own,
        }
    }
}

/// Of all that one project's files grow to, by their aliases, variables, `extends` and `include`.
const MAX_EXPANDED_BYTES: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct Budget {
    spent_bytes: usize,
}

impl Budget {
    pub fn spend(&mut self, bytes: usize, place: &Place) -> Result<(), Fault> {
        self.spent_bytes += bytes;
        if self.spent_bytes > MAX_EXPANDED_BYTES {
            return Err(
                place.error(format_args!("the files expand to over the limit of {MAX_EXPANDED_BYTES} bytes"))
            );
        }
        Ok(())
    }
}
