//! Looks each key up in a stack of TOML texts, and remembers where its value was from.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::Serialize;
use toml::de::{DeTable, DeValue};

use super::units::Unit;
use crate::spread::{P99_DEVIATIONS, Spread};
use crate::{Error, Result};

const MARKS: [&str; 4] = ["quoted", "measured", "assumed", "fitted"];
/// How many standard deviations each percentile is above the median.
const TAILS: [(&str, f64); 2] = [("p90", 1.281_552), ("p99", P99_DEVIATIONS)];
/// Beyond this a log-normal's mean comes from draws too rare to simulate.
const MAX_SIGMA: f64 = 3.0;

#[derive(Clone, Debug, Serialize)]
pub struct Parameter {
    pub key: String,
    pub value: String,
    /// `quoted`, `measured`, `assumed` or `fitted`.
    pub source: &'static str,
}

#[derive(Clone, Debug)]
struct Entry {
    text: String,
    /// As `FILE, line 3`.
    place: String,
    source: Option<&'static str>,
}

#[derive(Clone, Debug, Default)]
pub struct Layer {
    entries: BTreeMap<String, Entry>,
    /// With those that are empty.
    tables: BTreeMap<String, String>,
}

impl Layer {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let table = DeTable::parse(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..=span.start)).unwrap_or_default();
            let is_at_a_number = before.ends_with(|last: char| last.is_ascii_digit());
            let hint = if is_at_a_number {
                "\nhint: a figure with a unit needs quotes, as in \"1.5 TB\""
            } else {
                ""
            };
            Error::Scenario(format!("{name}: {}{hint}", error.to_string().trim_end()))
        })?;
        let mut layer = Self::default();
        layer.flatten(name, text, "", table.get_ref()).map(|()| layer)
    }

    /// From `KEY=VALUE`, where the value needs no quotes.
    pub fn of_setting(setting: &str) -> Result<Self> {
        let (key, value) = setting
            .split_once('=')
            .ok_or_else(|| Error::Scenario(format!("--set {setting}: expected KEY=VALUE")))?;
        let value = value.trim();
        let value =
            if value.starts_with(['{', '"']) { value.into() } else { toml::Value::from(value).to_string() };
        let mut layer = Self::parse("--set", &format!("{key} = {value}"))?;
        layer.entries.values_mut().for_each(|entry| entry.place = "--set".into());
        Ok(layer)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &str> {
        self.tables
            .keys()
            .filter_map(|table| table.strip_prefix("workload."))
            .filter(|name| !name.contains('.'))
    }

    /// Leaves out all that is beneath a table.
    pub fn without(mut self, table: &str) -> Self {
        self.entries.retain(|key, _| !key.starts_with(table));
        self.tables.retain(|key, _| !key.starts_with(table));
        self
    }

    fn flatten(&mut self, name: &str, text: &str, prefix: &str, table: &DeTable) -> Result<()> {
        for (key, value) in table {
            let (path, span) = (format!("{prefix}{}", key.get_ref()), value.span());
            let place = format!("{name}, line {}", 1 + text[..key.span().start].matches('\n').count());
            let written = match value.get_ref() {
                DeValue::Table(inner) => {
                    self.flatten(name, text, &format!("{path}."), inner)?;
                    self.tables.insert(path, place);
                    continue;
                }
                DeValue::Array(_) => {
                    return Err(Error::Scenario(format!(
                        "{place}: {path} cannot be a list; a workload is [workload.NAME]"
                    )));
                }
                DeValue::String(string) => string.as_ref(),
                _ => &text[span.clone()],
            };
            let comment = text[span.end..]
                .lines()
                .next()
                .and_then(|rest| rest.split_once('#'))
                .map_or("", |(_, comment)| comment);
            let source = MARKS.into_iter().find(|mark| comment.trim_start().starts_with(mark));
            self.entries.insert(path, Entry { text: written.into(), place, source });
        }
        Ok(())
    }

    fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key) || self.tables.contains_key(key)
    }
}

#[derive(Debug)]
pub struct Reader {
    /// The first that has a key wins.
    layers: Vec<Layer>,
    /// The last resort, whose unused keys are no mistake.
    defaults: Layer,
    known: BTreeSet<String>,
    pub parameters: Vec<Parameter>,
}

impl Reader {
    pub fn new(layers: Vec<Layer>, defaults: Layer) -> Self {
        Self { layers, defaults, known: BTreeSet::new(), parameters: Vec::new() }
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.layers.iter().any(|layer| layer.has(key))
    }

    pub fn text(&mut self, key: &str) -> Result<String> {
        self.entry(key, "").map(|entry| entry.text)
    }

    pub fn choice(&mut self, key: &str, choices: [&str; 2]) -> Result<bool> {
        match self.text(key)?.trim().to_lowercase() {
            text if choices.contains(&&*text) => Ok(text == choices[0]),
            text => Err(self.refusal(key, format!("it is {} or {}, not {text:?}", choices[0], choices[1]))),
        }
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        self.choice(key, ["true", "false"])
    }

    pub fn figure(&mut self, key: &str, unit: Unit, range: RangeInclusive<f64>) -> Result<f64> {
        self.part(key, "", unit, &range)
    }

    pub fn count(&mut self, key: &str, range: RangeInclusive<u32>) -> Result<u32> {
        self.figure(key, Unit::Count, f64::from(*range.start())..=f64::from(*range.end()))
            .map(|count| count as u32)
    }

    pub fn spread(&mut self, key: &str, unit: Unit, range: RangeInclusive<f64>) -> Result<Spread> {
        self.known.extend([".mean", ".median", ".p90", ".p99"].map(|part| format!("{key}{part}")));
        let (layer, found) = self.find(key);
        let has = |part: &str| layer.entries.contains_key(&format!("{found}.{part}"));
        match (
            layer.entries.contains_key(&found),
            has("mean"),
            has("median"),
            &TAILS.iter().filter(|(name, _)| has(name)).collect::<Vec<_>>()[..],
        ) {
            (true, ..) => self.figure(key, unit, range).map(Spread::constant),
            (_, true, false, []) => Ok(Spread::Exponential { mean: self.part(key, ".mean", unit, &range)? }),
            (_, false, true, [(name, deviations)]) => {
                let median = self.part(key, ".median", unit, &range)?;
                let sigma = (self.part(key, &format!(".{name}"), unit, &range)? / median).ln() / deviations;
                let most = (MAX_SIGMA * deviations).exp();
                let problem =
                    || self.refusal(key, format!("its {name} must be from 1 to {most:.0} times its median"));
                (0.0..=MAX_SIGMA)
                    .contains(&sigma)
                    .then_some(Spread::LogNormal { median, sigma })
                    .ok_or_else(problem)
            }
            _ => {
                Err(self.refusal(key, "give one value, or { mean }, or { median, p90 }, or { median, p99 }"))
            }
        }
    }

    /// For a value that was read, with its line.
    pub fn refusal(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        let (layer, found) = self.find(key);
        let place = layer.entries.get(&found).map(|entry| &entry.place).or(layer.tables.get(&found));
        Error::Scenario(format!("{}: {key}: {problem}", place.map_or("the scenario", |place| place)))
    }

    /// Refuses the first key that was never asked for.
    pub fn check_all_are_known(&self) -> Result<()> {
        let mut given = self.layers.iter().flat_map(|layer| &layer.entries);
        let Some((key, entry)) = given.find(|(key, _)| !self.known.contains(*key)) else { return Ok(()) };
        let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
        let distance = |other: &&String| {
            strsim::damerau_levenshtein(key, other)
                + 3 * strsim::damerau_levenshtein(&last(key), &last(other))
        };
        let nearest = self.known.iter().min_by_key(distance).map_or("", |nearest| nearest);
        let hint = format!("did you mean {nearest}? `dsec sim show` prints every key");
        Err(Error::Scenario(format!("{}: there is no key {key}; {hint}", entry.place)))
    }

    fn part(&mut self, key: &str, part: &str, unit: Unit, range: &RangeInclusive<f64>) -> Result<f64> {
        let text = self.entry(key, part)?.text;
        let value = unit.parse(&text).map_err(|problem| self.refusal(key, problem))?;
        let [least, most] = [range.start(), range.end()].map(|bound| unit.show(*bound));
        range
            .contains(&value)
            .then_some(value)
            .ok_or_else(|| self.refusal(key, format!("it must be from {least} to {most}, not {text}")))
    }

    fn entry(&mut self, key: &str, part: &str) -> Result<Entry> {
        let (layer, found) = self.find(key);
        let entry = layer.entries.get(&format!("{found}{part}")).cloned();
        let entry = entry.ok_or_else(|| self.refusal(key, "it takes one value, and not a table"))?;
        // A mark that was left beside a changed value no longer holds, unless it is of a new measurement.
        let original = self.defaults.entries.get(&format!("{}{part}", self.default_key(key)));
        let is_stale =
            entry.source == Some("quoted") && original.is_some_and(|original| original.text != entry.text);
        let source = entry.source.filter(|_| !is_stale).unwrap_or("assumed");
        self.known.insert(key.into());
        self.parameters.push(Parameter { key: format!("{key}{part}"), value: entry.text.clone(), source });
        Ok(entry)
    }

    fn find(&self, key: &str) -> (&Layer, String) {
        let given = self.layers.iter().find(|layer| layer.has(key));
        given.map_or_else(|| (&self.defaults, self.default_key(key)), |layer| (layer, key.into()))
    }

    fn default_key(&self, key: &str) -> String {
        match key.strip_prefix("workload.").and_then(|rest| rest.split_once('.')) {
            Some((_, field)) if !self.defaults.has(key) => format!("workload.container.{field}"),
            _ => key.into(),
        }
    }
}
