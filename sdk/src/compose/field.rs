//! Reading a value as what its key calls for. Each error names the file, the line and the key.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use dsec_proto::{Code, Fault, Result};

use super::node::{Merge, Node, Value, Variables};
use crate::build::units;

#[derive(Clone, Debug)]
pub struct Field<'a> {
    pub node: &'a Node,
    /// Such as `services.web.image`.
    path: String,
}

impl<'a> Field<'a> {
    pub fn new(node: &'a Node, path: &str) -> Self {
        Self { node, path: path.into() }
    }

    pub fn about(&self, what: impl Display) -> String {
        let path = if self.path.is_empty() { "the file" } else { &self.path };
        format!("{}: {path}: {what}", self.node.place)
    }

    pub fn error(&self, why: impl Display) -> Fault {
        Fault::invalid(self.about(why))
    }

    pub fn refusal(&self, why: impl Display) -> Fault {
        Fault::new(Code::Unsupported, self.about(why))
    }

    /// For a key that no reader took. `known` has those that the specification allows there.
    pub fn unread(&self, key: &str, known: &str) -> Fault {
        if known.split(' ').any(|other| other == key) {
            self.refusal("dsec cannot honour this key")
        } else {
            self.error("Compose has no such key here")
        }
    }

    /// For a key that can be honoured with only some of its values.
    pub fn only(&self, values: &[&str]) -> Result<()> {
        let text = self.text()?;
        let refusal = || {
            self.refusal(format_args!("dsec cannot honour '{text:.64}', only '{}'", values.join("' or '")))
        };
        values.contains(&text).then_some(()).ok_or_else(refusal)
    }

    pub fn variables(&self) -> &'a Variables {
        &self.node.place.source.variables
    }

    /// Whether it asks for nothing.
    pub fn is_empty(&self) -> bool {
        match &self.node.value {
            Value::Null => true,
            Value::Text(text) => text.is_empty() || text == "false",
            Value::Number(_) => false,
            Value::List(items) => items.is_empty(),
            Value::Map(entries) => entries.is_empty(),
        }
    }

    pub fn text(&self) -> Result<&'a str> {
        self.node.text().ok_or_else(|| self.error("it must be text"))
    }

    pub fn string(&self) -> Result<String> {
        self.text().map(str::to_owned)
    }

    pub fn flag(&self) -> Result<bool> {
        match self.node.text().unwrap_or_default().to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Ok(true),
            "false" | "no" | "n" | "off" => Ok(false),
            _ => Err(self.error("it must be true or false")),
        }
    }

    /// `kind` is what an error calls a `T`.
    pub fn parse<T: FromStr>(&self, kind: &str) -> Result<T> {
        let text = self.node.text().unwrap_or_default();
        text.parse().map_err(|_| self.error(format_args!("'{text:.64}' is not {kind}")))
    }

    pub fn number<T: FromStr>(&self) -> Result<T> {
        self.parse("a number that fits here")
    }

    pub fn bytes(&self) -> Result<u64> {
        units::bytes(self.text()?).map_err(|why| self.error(why))
    }

    pub fn nanoseconds(&self) -> Result<u64> {
        units::nanoseconds(self.text()?).map_err(|why| self.error(why))
    }

    /// Text is in octal.
    pub fn mode(&self) -> Result<u32> {
        let mode = match &self.node.value {
            Value::Number(number) => number.parse().ok().filter(|mode| *mode <= 0o7777),
            _ => units::octal(self.text()?.trim_start_matches("0o")),
        };
        mode.ok_or_else(|| self.error("it must be a mode such as 0440"))
    }

    /// On this machine.
    pub fn path(&self) -> Result<PathBuf> {
        self.text().map(|text| self.locate(text))
    }

    pub fn locate(&self, path: &str) -> PathBuf {
        let below_home = path.strip_prefix("~/").or((path == "~").then_some(""));
        let at_home = below_home.zip(std::env::home_dir()).map(|(below, home)| home.join(below));
        at_home.unwrap_or_else(|| self.node.place.source.folder.join(path)).components().collect()
    }

    pub fn get(&self, key: &str) -> Option<Self> {
        self.node.get(key).map(|node| self.child(key, node))
    }

    pub fn require(&self, key: &str) -> Result<Self> {
        self.get(key).ok_or_else(|| self.error(format_args!("it needs the key {key}")))
    }

    pub fn items(&self) -> Result<Vec<Self>> {
        let Value::List(items) = &self.node.value else { return Err(self.error("it must be a list")) };
        let kept = items.iter().filter(|node| node.merge != Merge::Reset);
        Ok(kept.map(|node| Self::new(node, &self.path)).collect())
    }

    pub fn strings(&self) -> Result<Vec<String>> {
        self.items()?.iter().map(Self::string).collect()
    }

    /// Of a mapping whose keys are the user's own names.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        match &self.node.value {
            Value::Null => Ok(Vec::new()),
            Value::Map(entries) => {
                let kept = entries.iter().filter(|(_, node)| node.merge != Merge::Reset);
                Ok(kept.map(|(key, node)| (key.as_str(), self.child(key, node))).collect())
            }
            _ => Err(self.error("it must be a mapping")),
        }
    }

    /// Of a mapping whose keys are Compose's: those that have a value, and are no extensions.
    pub fn settings(&self) -> Result<Vec<(&'a str, Self)>> {
        let mut entries = self.entries()?;
        entries.retain(|(key, field)| !key.starts_with("x-") && field.node.value != Value::Null);
        Ok(entries)
    }

    /// Each name with its value. A name alone has the variable of that name, if there is one.
    pub fn assignments(&self) -> Result<Vec<(&'a str, Option<&'a str>)>> {
        let value = |name, field: Self| match field.node.value {
            Value::Null => Ok(field.variables().get(name).map(String::as_str)),
            _ => field.text().map(Some),
        };
        self.entries()?.into_iter().map(|(name, field)| Ok((name, value(name, field)?))).collect()
    }

    /// The top-level network, volume, config or secret that this field names.
    pub fn declaration(&self, root: &Self, kind: &str, name: &str) -> Result<Self> {
        let all = root.get(kind);
        let found = all.as_ref().and_then(|all| match &all.node.value {
            Value::Map(entries) => {
                Some(all.child(name, entries.get(name).filter(|node| node.merge != Merge::Reset)?))
            }
            _ => None,
        });
        found.ok_or_else(|| self.error(format_args!("'{name:.64}' is not among the top-level {kind}")))
    }

    fn child(&self, key: &str, node: &'a Node) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { node, path: format!("{}{dot}{key:.64}", self.path) }
    }
}
