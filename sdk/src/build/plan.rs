//! Which stages a build needs, and what each starts from. All of it is known before anything runs.

use std::collections::BTreeMap;

use dsec_proto::Fault;
use dsec_proto::message::Pair;

use super::dockerfile::{Dockerfile, Instruction, Transfer};
use super::state::{get, set};
use super::word::Word;
use crate::error::{BuildFailure, Result};

/// What a `FROM` or a `--from` names.
#[derive(Debug, PartialEq)]
pub enum Origin {
    Stage(usize),
    Image(String),
}

#[derive(Debug)]
pub struct Plan {
    /// The values of the `ARG`s before the first `FROM`.
    pub globals: Vec<Pair>,
    /// The stages to build, in order. The last is the target.
    pub stages: Vec<usize>,
    /// By the line that names each.
    pub origins: BTreeMap<usize, Origin>,
}

impl Plan {
    pub fn new(dockerfile: &Dockerfile, build_args: &[Pair], target: Option<&str>) -> Result<Self> {
        let mut plan = Self { globals: Vec::new(), stages: Vec::new(), origins: BTreeMap::new() };
        for (line, arg) in &dockerfile.globals {
            let value = match get(build_args, &arg.name) {
                Some(given) => Some(given.to_owned()),
                None => arg.default.as_ref().map(|default| plan.expand(*line, default)).transpose()?,
            };
            set(&mut plan.globals, value.map(|value| Pair::new(&arg.name, value)));
        }

        let unknown = |name| Fault::invalid(format!("the Dockerfile has no stage named '{name:.64}'"));
        let target =
            target.map(|name| dockerfile.stage_named(name).ok_or_else(|| unknown(name))).transpose()?;
        let target = target.unwrap_or(dockerfile.stages.len() - 1);
        for (index, stage) in dockerfile.stages[..=target].iter().enumerate().rev() {
            if index != target && !plan.origins.values().any(|origin| *origin == Origin::Stage(index)) {
                continue;
            }
            plan.stages.insert(0, index);
            let base = plan.expand(stage.line, &stage.base)?;
            if base.is_empty() {
                return Err(BuildFailure::at(stage.line, "FROM names no image: is an ARG missing?").into());
            }
            // `FROM python AS python` means the image.
            let earlier = dockerfile.stage_named(&base).filter(|named| *named < index);
            plan.origins.insert(stage.line, earlier.map_or(Origin::Image(base), Origin::Stage));

            for step in &stage.steps {
                let Instruction::Copy(Transfer { from: Some(from), .. }) = &step.instruction else {
                    continue;
                };
                let from = plan.expand(step.line, from)?;
                let named = from.parse().ok().or_else(|| dockerfile.stage_named(&from));
                if from.is_empty() || named.is_some_and(|named| named >= index) {
                    return Err(BuildFailure::at(
                        step.line,
                        format!("--from='{from}' is not an earlier stage"),
                    )
                    .into());
                }
                plan.origins.insert(step.line, named.map_or(Origin::Image(from), Origin::Stage));
            }
        }
        Ok(plan)
    }

    fn expand(&self, line: usize, word: &Word) -> Result<String> {
        Ok(word.expand(&|name| get(&self.globals, name)).map_err(|reason| BuildFailure::at(line, reason))?)
    }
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
        assert_eq!((&plan.stages[..], &plan.origins[&2]), (&[0, 2][..], &Origin::Image("py:2".into())));
        assert_eq!(Plan::new(&dockerfile, &[], Some("UNUSED")).unwrap().stages, [0, 1]);
        assert!(Plan::new(&dockerfile, &[], Some("missing")).is_err());
    }

    #[test]
    fn a_stage_cannot_copy_from_itself() {
        let dockerfile = Dockerfile::parse(b"FROM a AS b\nCOPY --from=b c d").unwrap();
        assert_eq!(Plan::new(&dockerfile, &[], None).unwrap_err().build_failure().unwrap().line, 2);
    }
}
