//! YAML text into [`Node`]s. Docker's parser descends from libyaml too, so the two forgive the same slips.

use std::collections::HashMap;
use std::sync::Arc;

use dsec_proto::Result;
use indexmap::IndexMap;
use libyaml_safer::{EventData, Mark, Parser, ScalarStyle};

use super::node::{Budget, Merge, Node, Place, Source, Value};

const MAX_DEPTH: usize = 64;

/// The parser panics at a tag that ends in a comma. So wherever a `!` could begin one, it is shown this instead.
const HIDDEN_MARK: &str = "\u{10fffd}";

/// Gives each document that is not empty.
pub fn parse(text: &str, source: &Arc<Source>, budget: &mut Budget) -> Result<Vec<Node>> {
    let hide = |word: &str| {
        let (head, tail) = word.split_at(word.rfind(',').unwrap_or(0));
        head.replace('!', HIDDEN_MARK) + tail
    };
    let mut text: String = text.split_inclusive([' ', '\t', '\n']).map(hide).collect();
    // It also panics at the end of a last line that is not whole.
    text.extend((!text.ends_with('\n')).then_some('\n'));
    let mut reader = Reader { parser: Parser::new(), source, anchors: HashMap::new(), budget };
    reader.parser.set_input(text.as_bytes());
    let mut documents = Vec::new();
    loop {
        match reader.event()?.0 {
            EventData::StreamEnd => return Ok(documents),
            EventData::DocumentStart { .. } => {
                documents.extend(reader.node(1)?.filter(|node| node.value != Value::Null))
            }
            _ => {}
        }
    }
}

struct Reader<'a> {
    parser: Parser<&'a [u8]>,
    source: &'a Arc<Source>,
    anchors: HashMap<String, Node>,
    budget: &'a mut Budget,
}

impl Reader<'_> {
    fn event(&mut self) -> Result<(EventData, Place)> {
        let place =
            |mark: Mark| Place { source: self.source.clone(), line: mark.line + 1, column: mark.column + 1 };
        self.parser.parse().map(|event| (event.data, place(event.start_mark))).map_err(|error| {
            let context = error.context().zip(error.context_mark());
            let context = context.map(|(what, mark)| format!(", {what} from line {}", mark.line + 1));
            let why = format!("this is not YAML: {}{}", error.problem(), context.unwrap_or_default());
            place(error.problem_mark().unwrap_or_default()).error(why)
        })
    }

    /// `None` at the end of a list or a mapping.
    fn node(&mut self, depth: usize) -> Result<Option<Node>> {
        let (event, place) = self.event()?;
        let too_deep = || place.error(format_args!("values may be nested at most {MAX_DEPTH} deep"));
        self.budget.spend(size_of::<Node>(), &place)?;
        let (anchor, tag, value) = match event {
            EventData::SequenceEnd | EventData::MappingEnd => return Ok(None),
            _ if depth > MAX_DEPTH => return Err(too_deep()),
            EventData::Alias { anchor } => {
                let found = self.anchors.get(&anchor);
                let found = found
                    .ok_or_else(|| place.error(format_args!("no anchor &{anchor:.64} comes before this")))?;
                let (bytes, height) = found.measure();
                self.budget.spend(bytes, &place)?;
                return if depth + height > MAX_DEPTH + 1 {
                    Err(too_deep())
                } else {
                    Ok(Some(found.clone()))
                };
            }
            EventData::Scalar { value, style: ScalarStyle::Plain, .. } if value.starts_with(HIDDEN_MARK) => {
                return Err(place.error(
                    "a tag needs a value before the comma, and text that begins with ! needs quotes",
                ));
            }
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let is_typed = style == ScalarStyle::Plain && tag.as_deref() != Some("tag:yaml.org,2002:str");
                let text = value.replace(HIDDEN_MARK, "!");
                (anchor, tag, if is_typed { typed(text) } else { Value::Text(text) })
            }
            EventData::SequenceStart { anchor, tag, .. } => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (anchor, tag, Value::List(items.collect::<Result<_>>()?))
            }
            EventData::MappingStart { anchor, tag, .. } => {
                (anchor, tag, Value::Map(self.entries(depth + 1)?))
            }
            _ => return Ok(None),
        };
        let merge = match tag.as_deref() {
            Some("!reset") => Merge::Reset,
            Some("!override") => Merge::Override,
            Some(tag) if tag.starts_with('!') => {
                return Err(place.error(format_args!("the tag {tag:.64} is unknown")));
            }
            _ => Merge::Combine,
        };
        let node = Node { value, place, merge };
        if let Some(anchor) = anchor {
            self.budget.spend(node.measure().0, &node.place)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<IndexMap<String, Node>> {
        let (mut entries, mut inherited) = (IndexMap::<String, Node>::new(), Vec::new());
        while let Some(key) = self.node(depth)? {
            let name = key.text().ok_or_else(|| key.place.error("a key must be text"))?.to_owned();
            match self.node(depth)?.ok_or_else(|| key.place.error("this key has no value"))? {
                Node { value: Value::List(several), .. } if name == "<<" => inherited.extend(several),
                one if name == "<<" => inherited.push(one),
                _ if entries.contains_key(&name) => {
                    let line = entries[&name].place.line;
                    return Err(key
                        .place
                        .error(format_args!("'{name:.64}' is already defined on line {line}")));
                }
                value => drop(entries.insert(name, Node { place: key.place, ..value })),
            }
        }
        for Node { value, place, .. } in inherited {
            let Value::Map(others) = value else {
                return Err(place.error("<< takes a mapping, or a list of them"));
            };
            for (name, other) in others {
                entries.entry(name).or_insert(other);
            }
        }
        Ok(entries)
    }
}

/// What a value without quotes stands for. Docker hands `True` to a program as `true`, and `1.0` as `1`.
fn typed(text: String) -> Value {
    let digits = text.replace('_', "");
    let radix = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)];
    let whole = radix
        .iter()
        .find_map(|(prefix, radix)| u64::from_str_radix(digits.strip_prefix(prefix)?, *radix).ok());
    let whole = whole.map(i128::from).or(digits.parse().ok()).map(|number| number.to_string());
    let number = whole.or(digits
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .map(|number| number.to_string()));
    match (text.as_str(), number) {
        ("" | "~" | "null" | "Null" | "NULL", _) => Value::Null,
        ("True" | "TRUE" | "False" | "FALSE", _) => Value::Text(text.to_ascii_lowercase()),
        (_, Some(number)) if !text.starts_with('_') => Value::Number(number),
        _ => Value::Text(text),
    }
}
