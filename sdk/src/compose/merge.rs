//! How a later file, or a service that extends another, goes over what came before.

use super::node::{Merge, Node, Value};

/// Mappings are merged and lists are joined. Where a list has one entry for each target, its reader takes the last.
pub fn merge(base: &mut Node, over: Node) {
    let combines = over.merge == Merge::Combine && base.merge != Merge::Reset;
    match (&mut base.value, over.value) {
        (_, Value::Null) if combines => {}
        (Value::List(items), Value::List(more)) if combines => items.extend(more),
        (Value::Map(entries), Value::Map(more)) if combines => {
            base.place = over.place;
            for (key, node) in more {
                match entries.get_mut(&key) {
                    Some(earlier) => merge(earlier, node),
                    None => drop(entries.insert(key, node)),
                }
            }
        }
        (_, value) => *base = Node { value, ..over },
    }
}

/// Gives one form to each of a service's keys that has several, so that any two can be merged.
pub fn normalize(service: &mut Node) {
    for (key, node) in service.entries_mut().into_iter().flatten() {
        match key.as_str() {
            "environment" | "labels" | "annotations" | "sysctls" => assignments(node),
            "depends_on" | "networks" => keyed(node, |name| (name, None)),
            "env_file" | "label_file" | "tmpfs" => wrap(node, |one| Value::List(vec![one])),
            "extra_hosts" => hosts(node),
            "command" | "entrypoint" => replaces(node),
            "healthcheck" => node.get_mut("test").into_iter().for_each(replaces),
            "ulimits" => node.children_mut().into_iter().for_each(replaces),
            "extends" => wrap(node, |name| Value::Map([("service".into(), name)].into())),
            "build" => {
                wrap(node, |folder| Value::Map([("context".into(), folder)].into()));
                for key in ["args", "additional_contexts"] {
                    node.get_mut(key).into_iter().for_each(assignments);
                }
            }
            _ => {}
        }
    }
}

/// Puts a lone text into the list or the mapping that it is short for.
pub fn wrap(node: &mut Node, long: impl FnOnce(Node) -> Value) {
    if node.text().is_some() {
        node.value = long(node.place.node(node.value.clone()));
    }
}

fn replaces(node: &mut Node) {
    if node.merge == Merge::Combine {
        node.merge = Merge::Override;
    }
}

/// A name without a value overrides one that has one.
fn assignments(node: &mut Node) {
    keyed(node, |text| text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value))));
    node.children_mut().into_iter().for_each(replaces);
}

/// Turns a list of texts into a mapping. Anything else is left for its reader to refuse.
fn keyed(node: &mut Node, split: impl Fn(&str) -> (&str, Option<&str>)) {
    let Value::List(items) = &node.value else { return };
    let entry = |item: &Node| {
        let (name, value) = split(item.text()?);
        Some((name.to_owned(), item.place.node(value.map_or(Value::Null, |value| Value::Text(value.into())))))
    };
    if let Some(entries) = items.iter().map(entry).collect() {
        node.value = Value::Map(entries);
    }
}

fn hosts(node: &mut Node) {
    let Value::Map(entries) = &node.value else { return };
    let lines = entries.iter().flat_map(|(name, given)| {
        let addresses =
            if let Value::List(several) = &given.value { several } else { std::slice::from_ref(given) };
        addresses
            .iter()
            .map(move |one| one.place.node(Value::Text(format!("{name}={}", one.text().unwrap_or("")))))
    });
    node.value = Value::List(lines.collect());
}
