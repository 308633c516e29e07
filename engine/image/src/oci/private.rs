//! The mark on an image that only the node's credentials could pull, and on all that is made from it.

use std::collections::BTreeSet;

use super::Prefix;
use crate::Config;

/// Its value is the repositories, with spaces between them.
const LABEL: &str = "dsec.private-sources";

pub(super) fn sources(config: &Config) -> impl Iterator<Item = &str> {
    config.labels.get(LABEL).into_iter().flat_map(|sources| sources.split(' '))
}

/// In place of what the image says of itself.
pub(super) fn set_source(config: &mut Config, source: Option<&Prefix>) {
    config.labels.remove(LABEL);
    config.labels.extend(source.map(|source| (LABEL.into(), source.to_string())));
}

/// For an image that has layers of `parent`, whatever became of its other settings.
pub fn inherit(config: &mut Config, parent: &Config) {
    let all = Vec::from_iter(sources(config).chain(sources(parent)).collect::<BTreeSet<_>>()).join(" ");
    if !all.is_empty() {
        config.labels.insert(LABEL.into(), all);
    }
}
