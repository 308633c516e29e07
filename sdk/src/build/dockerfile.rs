//! A Dockerfile as stages of checked instructions. What is not supported is refused here.

use dsec_proto::message::HealthCheck;

use super::flags::Flags;
use super::lines::{self, Heredoc, Statement, first_word};
use super::mount_spec::MountFlag;
use super::units::{Mode, nanoseconds};
use super::word::{Word, split};
use crate::error::BuildFailure;

#[derive(Debug, Default)]
pub struct Dockerfile {
    /// The `ARG`s before the first `FROM`, with their lines.
    pub globals: Vec<(usize, Arg)>,
    pub stages: Vec<Stage>,
}

#[derive(Debug)]
pub struct Stage {
    pub line: usize,
    pub text: String,
    pub base: Word,
    pub platform: Option<Word>,
    /// In lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Step {
    pub line: usize,
    pub text: String,
    pub instruction: Instruction,
}

#[derive(Debug, PartialEq)]
pub enum Instruction {
    Run(Program, RunOptions),
    /// A `RUN` of one heredoc that begins with `#!`.
    RunScript(String, RunOptions),
    Copy(Transfer),
    Workdir(Word),
    User(Word),
    Env(Vec<(Word, Word)>),
    Label(Vec<(Word, Word)>),
    Arg(Vec<Arg>),
    Shell(Vec<String>),
    Cmd(Program),
    Entrypoint(Program),
    Expose(Vec<Word>),
    Volume(Vec<Word>),
    StopSignal(Word),
    HealthCheck(HealthCheck),
    /// The text of an instruction.
    OnBuild(String),
    Maintainer,
}

impl Instruction {
    /// The stages and images that it reads.
    pub fn origins(&self) -> Vec<&Word> {
        match self {
            Self::Copy(transfer) => transfer.from.iter().collect(),
            Self::Run(_, options) | Self::RunScript(_, options) => {
                options.mounts.iter().filter_map(MountFlag::from).collect()
            }
            _ => Vec::new(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Arg {
    pub name: String,
    pub default: Option<Word>,
}

#[derive(Debug, PartialEq)]
pub enum Program {
    Exec(Vec<String>),
    Shell(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct RunOptions {
    /// Otherwise it has what the build's rules allow.
    pub is_offline: bool,
    pub mounts: Vec<MountFlag>,
}

/// A `COPY` or an `ADD`.
#[derive(Debug, Default, PartialEq)]
pub struct Transfer {
    pub is_add: bool,
    pub from: Option<Word>,
    pub chown: Option<Word>,
    pub chmod: Option<Word>,
    pub excludes: Vec<Word>,
    pub keeps_parents: bool,
    pub checksum: Option<Word>,
    pub keeps_git_dir: bool,
    /// By default, `ADD` extracts the tars of the context and no others.
    pub unpacks: Option<bool>,
    pub paths: Vec<Word>,
    /// Each heredoc's name and body.
    pub inline: Vec<(String, Word)>,
    pub destination: Word,
}

impl Dockerfile {
    pub fn parse(bytes: &[u8]) -> Result<Self, BuildFailure> {
        let (statements, escape) = lines::read(bytes)?;
        let mut dockerfile = Self::default();
        for statement in &statements {
            let added = dockerfile.add(&Parser { statement, escape });
            added.map_err(|reason| BuildFailure::at(statement.line, reason))?;
        }
        if dockerfile.stages.is_empty() {
            return Err(BuildFailure::at(1, "the Dockerfile has no FROM"));
        }
        Ok(dockerfile)
    }

    pub fn stage_named(&self, name: &str) -> Option<usize> {
        self.stages
            .iter()
            .position(|stage| stage.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
    }

    fn add(&mut self, parser: &Parser) -> Result<(), String> {
        let Statement { line, keyword, .. } = parser.statement;
        if keyword == "FROM" {
            let stage = parser.stage()?;
            if let Some(name) = stage.name.as_ref().filter(|name| self.stage_named(name).is_some()) {
                return Err(format!("an earlier stage is named '{name}' too"));
            }
            self.stages.push(stage);
            return Ok(());
        }
        match (self.stages.last_mut(), parser.instruction()?) {
            (Some(stage), instruction) => {
                stage.steps.push(Step { line: *line, text: parser.statement.text(), instruction });
            }
            (None, Instruction::Arg(args)) => self.globals.extend(args.into_iter().map(|arg| (*line, arg))),
            (None, _) => return Err(format!("only ARG may come before the first FROM, not {keyword}")),
        }
        Ok(())
    }
}

impl Step {
    /// For an `ONBUILD` of the base that the `FROM` on `line` names.
    pub fn of_trigger(text: &str, line: usize) -> Result<Self, BuildFailure> {
        let parse = || match lines::read(text.as_bytes()).map_err(|failure| failure.reason)? {
            (statements, escape) if statements.len() == 1 => match statements[0].keyword.as_str() {
                keyword @ ("ONBUILD" | "FROM" | "MAINTAINER") => Err(format!("it cannot be {keyword}")),
                _ => Ok((statements[0].text(), Parser { statement: &statements[0], escape }.instruction()?)),
            },
            _ => Err("it must be one instruction".to_owned()),
        };
        let (text, instruction) =
            parse().map_err(|why| BuildFailure::at(line, format!("ONBUILD {text:.64}: {why}")))?;
        Ok(Self { line, text: format!("ONBUILD {text}"), instruction })
    }
}

struct Parser<'a> {
    statement: &'a Statement,
    escape: char,
}

impl Parser<'_> {
    fn stage(&self) -> Result<Stage, String> {
        let (mut flags, rest) = Flags::of(self.statement);
        let platform = flags.word("--platform")?;
        let (base, name) = match split(self.after(flags, rest)?, self.escape)[..] {
            [base] => (base, None),
            [base, keyword, name] if keyword.eq_ignore_ascii_case("as") => (base, Some(name.to_lowercase())),
            _ => return Err("write FROM IMAGE, or FROM IMAGE AS NAME".into()),
        };
        if name.as_ref().is_some_and(|name| !name.starts_with(|first: char| first.is_ascii_alphabetic())) {
            return Err("a stage's name must begin with a letter".into());
        }
        Ok(Stage {
            line: self.statement.line,
            text: self.statement.text(),
            base: self.word(base)?,
            platform,
            name,
            steps: Vec::new(),
        })
    }

    fn instruction(&self) -> Result<Instruction, String> {
        Ok(match self.statement.keyword.as_str() {
            "RUN" => self.run()?,
            "COPY" => Instruction::Copy(self.transfer(false)?),
            "ADD" => Instruction::Copy(self.transfer(true)?),
            "WORKDIR" => Instruction::Workdir(self.word(self.arguments()?)?),
            "USER" => Instruction::User(self.word(self.arguments()?)?),
            "ENV" => Instruction::Env(self.pairs()?),
            "LABEL" => Instruction::Label(self.pairs()?),
            "ARG" => Instruction::Arg(self.each(|piece| self.arg(piece))?),
            "EXPOSE" => Instruction::Expose(self.each(|piece| self.word(piece))?),
            "CMD" => Instruction::Cmd(program(self.arguments()?)),
            "ENTRYPOINT" => Instruction::Entrypoint(program(self.arguments()?)),
            "SHELL" => match program(self.arguments()?) {
                Program::Exec(argv) if !argv.is_empty() => Instruction::Shell(argv),
                _ => return Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
            },
            "VOLUME" => Instruction::Volume(self.words(&self.list(self.arguments()?))?),
            "STOPSIGNAL" => Instruction::StopSignal(self.word(self.arguments()?)?),
            "HEALTHCHECK" => Instruction::HealthCheck(self.health_check()?),
            "ONBUILD" => {
                let text = self.with_heredocs(self.arguments()?);
                Step::of_trigger(&text, 0).map_err(|failure| failure.reason)?;
                Instruction::OnBuild(text.trim_end().to_owned())
            }
            "MAINTAINER" => self.arguments().map(|_| Instruction::Maintainer)?,
            other => {
                return Err(format!("'{}' is not an instruction", format!("{other:.64}").escape_debug()));
            }
        })
    }

    fn run(&self) -> Result<Instruction, String> {
        let (mut flags, rest) = Flags::of(self.statement);
        let is_offline = match flags.text("--network")?.as_deref() {
            None | Some("default") => false,
            Some("none") => true,
            _ => {
                return Err(
                    "RUN takes --network=none or --network=default, which is the build's rules".into()
                );
            }
        };
        if flags.text("--security")?.is_some_and(|mode| mode != "sandbox") {
            return Err("RUN takes only --security=sandbox: a container cannot be privileged".into());
        }
        let mounts =
            flags.texts("--mount")?.iter().map(|text| MountFlag::parse(text)).collect::<Result<_, _>>()?;
        let (options, command) = (RunOptions { is_offline, mounts }, self.after(flags, rest)?);
        let is_all = |heredoc: &Heredoc| command.replace([' ', '\t'], "") == heredoc.marker;
        let program = match (&self.statement.heredocs[..], program(command)) {
            ([], Program::Exec(argv)) if argv.is_empty() => return Err("RUN needs a program".into()),
            ([], program) => program,
            ([only], _) if is_all(only) && only.body.starts_with("#!") => {
                return Ok(Instruction::RunScript(only.body.clone(), options));
            }
            ([only], _) if is_all(only) => Program::Shell(only.body.clone()),
            _ => Program::Shell(self.with_heredocs(command)),
        };
        Ok(Instruction::Run(program, options))
    }

    fn with_heredocs(&self, command: &str) -> String {
        let bodies =
            self.statement.heredocs.iter().map(|heredoc| format!("{}{}\n", heredoc.body, heredoc.name));
        format!("{command}\n{}", bodies.collect::<String>())
    }

    fn health_check(&self) -> Result<HealthCheck, String> {
        let (mut flags, rest) = Flags::of(self.statement);
        let mut time = |name| flags.text(name)?.as_deref().map_or(Ok(0), nanoseconds);
        let (interval_ns, timeout_ns) = (time("--interval")?, time("--timeout")?);
        let (start_period_ns, start_interval_ns) = (time("--start-period")?, time("--start-interval")?);
        let retries = flags
            .text("--retries")?
            .map_or(Ok(0), |text| text.parse())
            .map_err(|_| "--retries takes a number")?;
        let (kind, command) = first_word(self.after(flags, rest)?);
        let test = match (kind.to_ascii_uppercase().as_str(), program(command)) {
            ("NONE", _) if command.is_empty() => vec!["NONE".into()],
            ("CMD", Program::Exec(argv)) if !argv.is_empty() => {
                ["CMD".into()].into_iter().chain(argv).collect()
            }
            ("CMD", Program::Shell(script)) if !script.is_empty() => vec!["CMD-SHELL".into(), script],
            _ => return Err("write HEALTHCHECK NONE, or HEALTHCHECK CMD and a command".into()),
        };
        Ok(HealthCheck { test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries })
    }

    fn transfer(&self, is_add: bool) -> Result<Transfer, String> {
        let (mut flags, rest) = Flags::of(self.statement);
        let excludes =
            flags.texts("--exclude")?.iter().map(|text| Word::parse_body(text)).collect::<Result<_, _>>()?;
        let (chown, chmod) = (flags.word("--chown")?, flags.word("--chmod")?);
        chmod.as_ref().and_then(Word::constant).map(Mode::parse).transpose()?;
        // It only lets Docker reuse a layer over other ones.
        flags.switch("--link")?;
        let mut transfer = Transfer { is_add, chown, chmod, excludes, ..Transfer::default() };
        if is_add {
            (transfer.checksum, transfer.unpacks) = (flags.word("--checksum")?, flags.switch("--unpack")?);
            transfer.keeps_git_dir = flags.switch("--keep-git-dir")? == Some(true);
        } else {
            (transfer.from, transfer.keeps_parents) =
                (flags.word("--from")?, flags.switch("--parents")? == Some(true));
        }

        let pieces = self.list(self.after(flags, rest)?);
        let Some((destination, sources @ [_, ..])) = pieces.split_last() else {
            return Err(format!("{} needs a source and a destination", self.statement.keyword));
        };
        transfer.destination = self.word(destination)?;
        let mut heredocs = self.statement.heredocs.iter().peekable();
        for source in sources {
            if let Some(Heredoc { name, expands, body, .. }) = heredocs.next_if(|next| next.marker == *source)
            {
                let body = if *expands { Word::parse_body(body)? } else { Word::literal(body) };
                transfer.inline.push((name.clone(), body));
            } else {
                transfer.paths.push(self.word(source)?);
            }
        }
        match heredocs.next() {
            Some(stray) => Err(format!("write {} as a source, with no space in it", stray.marker)),
            None => Ok(transfer),
        }
    }

    /// `NAME=VALUE ...`, or the older `NAME the whole value`.
    fn pairs(&self) -> Result<Vec<(Word, Word)>, String> {
        match first_word(self.arguments()?) {
            (name, value) if !split(self.arguments()?, self.escape)[0].contains('=') && !value.is_empty() => {
                Ok(vec![(self.word(name)?, self.word(value)?)])
            }
            _ => self.each(|piece| match piece.split_once('=') {
                Some((name, value)) if !name.is_empty() => Ok((self.word(name)?, self.word(value)?)),
                _ => Err(format!("expected NAME=VALUE, not '{piece:.64}': quote a value that has spaces")),
            }),
        }
    }

    fn arg(&self, piece: &str) -> Result<Arg, String> {
        match piece.split_once('=') {
            Some(("", _)) => Err("write ARG NAME or ARG NAME=DEFAULT, with no space around the =".into()),
            Some((name, default)) => Ok(Arg { name: name.to_owned(), default: Some(self.word(default)?) }),
            None => Ok(Arg { name: piece.to_owned(), default: None }),
        }
    }

    fn each<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
        split(self.arguments()?, self.escape).into_iter().map(parse).collect()
    }

    /// In JSON, or else with spaces between.
    fn list(&self, text: &str) -> Vec<String> {
        match program(text) {
            Program::Exec(pieces) => pieces,
            Program::Shell(_) => split(text, self.escape).into_iter().map(str::to_owned).collect(),
        }
    }

    /// For an instruction that takes no flags.
    fn arguments(&self) -> Result<&str, String> {
        let (flags, rest) = Flags::of(self.statement);
        self.after(flags, rest)
    }

    /// For when all the flags that it knows have been taken.
    fn after<'a>(&self, flags: Flags, rest: &'a str) -> Result<&'a str, String> {
        flags.finish()?;
        if rest.is_empty() { Err(format!("{} needs an argument", self.statement.keyword)) } else { Ok(rest) }
    }

    fn words(&self, texts: &[String]) -> Result<Vec<Word>, String> {
        texts.iter().map(|text| self.word(text)).collect()
    }

    fn word(&self, text: &str) -> Result<Word, String> {
        Word::parse(text, self.escape)
    }
}

/// What is not a JSON list of strings is for the shell, such as `[ -e file ]`.
fn program(text: &str) -> Program {
    serde_json::from_str(text).map_or_else(|_| Program::Shell(text.to_owned()), Program::Exec)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instruction(text: &str) -> Instruction {
        let mut dockerfile = Dockerfile::parse(format!("FROM a\n{text}").as_bytes()).unwrap();
        dockerfile.stages.remove(0).steps.remove(0).instruction
    }

    fn shell(script: &str) -> Instruction {
        Instruction::Run(Program::Shell(script.into()), RunOptions::default())
    }

    #[test]
    fn run_has_five_forms() {
        assert_eq!(
            instruction(r#"RUN ["a", "$b"]"#),
            Instruction::Run(Program::Exec(vec!["a".into(), "$b".into()]), RunOptions::default())
        );
        assert_eq!(instruction("RUN [ -e a ] # b"), shell("[ -e a ] # b"));
        assert_eq!(instruction("RUN <<E\na\nb\nE"), shell("a\nb\n"));
        assert_eq!(instruction("RUN python3 <<'E' >out\na\nE"), shell("python3 <<'E' >out\na\nE\n"));
        assert_eq!(
            instruction("RUN <<E\n#!/bin/x\nE"),
            Instruction::RunScript("#!/bin/x\n".into(), RunOptions::default())
        );
    }

    #[test]
    fn run_takes_a_network() {
        assert_eq!(instruction("RUN --network=default a --b"), shell("a --b"));
        let alone = Instruction::Run(
            Program::Shell("a\n".into()),
            RunOptions { is_offline: true, mounts: Vec::new() },
        );
        assert_eq!(instruction("RUN --network=none <<E\na\nE"), alone);
    }

    #[test]
    fn a_health_check_is_kept_as_docker_keeps_it() {
        let check = |text| match instruction(text) {
            Instruction::HealthCheck(check) => (check.test.join("|"), check.interval_ns, check.retries),
            other => panic!("{other:?}"),
        };
        assert_eq!(check("HEALTHCHECK none"), ("NONE".into(), 0, 0));
        assert_eq!(check(r#"HEALTHCHECK --retries=2 CMD ["a", "b"]"#), ("CMD|a|b".into(), 0, 2));
        assert_eq!(check("HEALTHCHECK --interval=2ms CMD a || b"), ("CMD-SHELL|a || b".into(), 2_000_000, 0));
    }

    #[test]
    fn env_has_two_forms() {
        let pair = |name, value| (Word::literal(name), Word::literal(value));
        assert_eq!(instruction("ENV a b  c=d"), Instruction::Env(vec![pair("a", "b  c=d")]));
        assert_eq!(
            instruction(r#"ENV a="b c" d=e=\ f"#),
            Instruction::Env(vec![pair("a", "b c"), pair("d", "e= f")])
        );
    }

    #[test]
    fn copy_takes_flags_and_a_list() {
        let expected = Transfer {
            from: Some(Word::literal("b")),
            chmod: Some(Word::literal("755")),
            paths: vec![Word::literal("x y")],
            destination: Word::literal("/z/"),
            ..Transfer::default()
        };
        assert_eq!(instruction(r#"COPY --from=b  --chmod=755 ["x y", "/z/"]"#), Instruction::Copy(expected));
    }

    #[test]
    fn a_refusal_names_its_line_and_cause() {
        for (text, cause) in [
            ("&& make", "'&&' is not an instruction"),
            ("RUN --mount=type=cache a", "needs a target"),
            ("RUN --mount=type=nfs,target=/a b", "bind, cache"),
            ("RUN --mount=target=/a,uid=1 b", "takes no uid"),
            ("RUN --mount=type=cache,tagret=/a b", "'tagret' is not one of its keys"),
            ("RUN --mount=type=ssh,required a", "type=ssh is not supported"),
            ("RUN --device=gpu a", "RUN --device is not supported"),
            ("RUN --security=insecure a", "privileged"),
            ("RUN --network=host a", "--network=none"),
            ("RUN --network=none", "needs an argument"),
            ("FROM b AS FIRST", "named 'first' too"),
            ("COPY --link=maybe a b", "true or false"),
            ("COPY --chown=a --chown=b c d", "once"),
            ("ADD --from=a b c", "ADD --from is not supported"),
            ("HEALTHCHECK --interval=5 CMD a", "such as 30s"),
            ("HEALTHCHECK curl localhost", "HEALTHCHECK CMD"),
            ("ONBUILD FROM a", "cannot be FROM"),
            ("ONBUILD RNU a", "not an instruction"),
            ("COPY a", "a source and a destination"),
            ("COPY --chmod=999 a b", "such as 755"),
            ("COPY <<E /a\nb\n E", "never ends"),
            ("ENV a=b c", "NAME=VALUE"),
            ("ENV a", "NAME=VALUE"),
            ("SHELL bash -c", "JSON"),
            ("WORKDIR", "needs an argument"),
            ("RUN []", "needs a program"),
        ] {
            let failure = Dockerfile::parse(format!("FROM a AS first\n\n{text}").as_bytes()).unwrap_err();
            assert!(failure.line == 3 && failure.reason.contains(cause), "{text}: {failure:?}");
        }
        assert_eq!(Dockerfile::parse(b"ARG a\nRUN b\nFROM c").unwrap_err().line, 2);
        assert!(Dockerfile::parse(b"# nothing\n").is_err());
    }
}
