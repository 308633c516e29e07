//! Which stages a build needs, and what each starts from. All that the Dockerfile itself says is checked before anything
//! runs.

use std::collections::BTreeSet;

use dsec_proto::Fault;
use dsec_proto::message::Pair;

use super::dockerfile::{Dockerfile, Step};
use super::state::{get, set};
use super::units::{PLATFORM, check_platform};
use super::word::Word;
use crate::error::{BuildFailure, Result};

/// What a `FROM` or a `from` names.
#[derive(Debug, PartialEq)]
pub enum Origin {
    Stage(usize),
    Image(String),
}

#[derive(Debug)]
pub struct Plan<'a> {
    pub dockerfile: &'a Dockerfile,
    /// The values of the automatic `ARG`s, and of those before the first `FROM`.
    pub globals: Vec<Pair>,
    /// The stages to build, in order. The last is the target. A base's `ONBUILD` may call for more.
    pub stages: BTreeSet<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(dockerfile: &'a Dockerfile, build_args: &[Pair], target: Option<&str>) -> Result<Self> {
        let unknown = |name| Fault::invalid(format!("the Dockerfile has no stage named '{name:.64}'"));
        let target =
            target.map(|name| dockerfile.stage_named(name).ok_or_else(|| unknown(name))).transpose()?;
        let target = target.unwrap_or(dockerfile.stages.len() - 1);

        let globals = automatic_args(dockerfile.stages[target].name.as_deref(), build_args);
        let mut plan = Self { dockerfile, globals, stages: [target].into() };
        for (line, arg) in &dockerfile.globals {
            let value = match get(build_args, &arg.name) {
                Some(given) => Some(given.to_owned()),
                None => arg.default.as_ref().map(|default| plan.expand(*line, default)).transpose()?,
            };
            set(&mut plan.globals, value.map(|value| Pair::new(&arg.name, value)));
        }
        for index in (0..=target).rev() {
            if plan.stages.contains(&index) {
                plan.stages.extend(plan.needs(index, &[])?);
            }
        }
        Ok(plan)
    }

    /// The stages that one reads itself, with these `triggers` before its own steps.
    pub fn needs(&self, index: usize, triggers: &[Step]) -> Result<Vec<usize>> {
        let steps = triggers.iter().chain(&self.dockerfile.stages[index].steps);
        let named = steps.flat_map(|step| {
            step.instruction.origins().into_iter().map(|from| self.origin(index, step.line, from))
        });
        let origins = [self.base(index)].into_iter().chain(named).collect::<Result<Vec<_>>>()?;
        Ok(origins
            .iter()
            .filter_map(|origin| if let Origin::Stage(index) = origin { Some(*index) } else { None })
            .collect())
    }

    pub fn base(&self, index: usize) -> Result<Origin> {
        let stage = &self.dockerfile.stages[index];
        if let Some(platform) = &stage.platform {
            check_platform(&self.expand(stage.line, platform)?)
                .map_err(|why| BuildFailure::at(stage.line, why))?;
        }
        let base = self.expand(stage.line, &stage.base)?;
        if base.is_empty() {
            return Err(BuildFailure::at(stage.line, "FROM names no image: is an ARG missing?").into());
        }
        // `FROM python AS python` means the image.
        let earlier = self.dockerfile.stage_named(&base).filter(|named| *named < index);
        Ok(earlier.map_or(Origin::Image(base), Origin::Stage))
    }

    /// What `from` names, on a line of the stage `index`.
    pub fn origin(&self, index: usize, line: usize, from: &Word) -> Result<Origin> {
        let from = self.expand(line, from)?;
        let named = from.parse().ok().or_else(|| self.dockerfile.stage_named(&from));
        if from.is_empty() || named.is_some_and(|named| named >= index) {
            return Err(BuildFailure::at(line, format!("--from='{from}' is not an earlier stage")).into());
        }
        Ok(named.map_or(Origin::Image(from), Origin::Stage))
    }

    fn expand(&self, line: usize, word: &Word) -> Result<String> {
        Ok(word.expand(&|name| get(&self.globals, name)).map_err(|reason| BuildFailure::at(line, reason))?)
    }
}

fn automatic_args(target: Option<&str>, build_args: &[Pair]) -> Vec<Pair> {
    let (os, architecture) = PLATFORM.split_once('/').expect("it has both");
    let parts =
        [("PLATFORM", PLATFORM), ("OS", os), ("OSVERSION", ""), ("ARCH", architecture), ("VARIANT", "")];
    let of_both = ["BUILD", "TARGET"]
        .into_iter()
        .flat_map(|side| parts.map(|(part, value)| (format!("{side}{part}"), value)));
    let all = of_both.chain([("TARGETSTAGE".to_owned(), target.unwrap_or("default"))]);
    all.map(|(name, value)| Pair::new(&name, get(build_args, &name).unwrap_or(value))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAGES: &[u8] =
        b"ARG v=1 base=py:$v\nFROM $base AS Py\nFROM py AS unused\nFROM scratch\nCOPY --from=0 a b";

    #[test]
    fn only_what_the_target_needs_is_built() {
        let dockerfile = Dockerfile::parse(STAGES).unwrap();
        let plan = Plan::new(&dockerfile, &[Pair::new("v", "2")], None).unwrap();
        assert_eq!((plan.base(0).unwrap(), plan.stages), (Origin::Image("py:2".into()), [0, 2].into()));
        assert_eq!(Plan::new(&dockerfile, &[], Some("UNUSED")).unwrap().stages, [0, 1].into());
        assert!(Plan::new(&dockerfile, &[], Some("missing")).is_err());
    }

    #[test]
    fn another_platform_is_refused_only_where_it_is_needed() {
        let text = b"FROM --platform=linux/arm64 a AS on-arm64\nFROM --platform=$BUILDPLATFORM a AS on-amd64\nFROM on-$TARGETARCH";
        let dockerfile = Dockerfile::parse(text).unwrap();
        assert_eq!(Plan::new(&dockerfile, &[], None).unwrap().stages, [1, 2].into());
        assert_eq!(
            Plan::new(&dockerfile, &[], Some("on-arm64")).unwrap_err().build_failure().unwrap().line,
            1
        );
    }

    #[test]
    fn a_stage_cannot_copy_from_itself() {
        let dockerfile = Dockerfile::parse(b"FROM a AS b\nCOPY --from=b c d").unwrap();
        assert_eq!(Plan::new(&dockerfile, &[], None).unwrap_err().build_failure().unwrap().line, 2);
    }
}
