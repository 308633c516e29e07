//! The examples that end each command's help.

/// Each becomes a constant, under a heading in the style of clap's own.
macro_rules! examples {
    ($($name:ident = $lines:literal)*) => {
        $(pub const $name: &str = concat!("\x1b[1m\x1b[4mExamples:\x1b[0m", $lines);)*
    };
}

examples! {
    DSEC = r#"
  sudo dsec serve                        # in a terminal of its own
  dsec image import debian.tar debian
  dsec run debian -- echo hello
  id=$(dsec run -d debian)               # a sandbox that stays
  dsec exec "$id" -- ls /
  dsec stop "$id""#

    SERVE = "
  sudo dsec serve
  sudo dsec serve --root /data/dsec --config node.toml
  sudo dsec serve --http 127.0.0.1:8080    # also serve the web page at /ui, POST /run_code and E2B's API
  sudo DSEC_TOKEN=a-long-secret dsec serve --listen tcp://0.0.0.0:7600"

    RUN = "
  dsec run debian -- echo hello
  dsec run --memory-mb 512 --cpus 1 --timeout 60 debian -- python3 -c 'print(6 * 7)'
  dsec run -i debian -- sh <script.sh
  dsec run --allow deb.debian.org:80 debian -- apt-get update
  id=$(dsec run -d --label job=demo debian -- python3 -m http.server 8000)"

    COMPOSE = r#"
  dsec compose --check compose.yaml     # would dsec run it?
  group=$(dsec compose compose.yaml)    # each service's id goes to standard error
  dsec stop "$group""#

    EXEC = r#"
  dsec exec "$id" -- ls -l /
  dsec exec -w /repo -e CI=1 --timeout 60 "$id" -- python3 -m unittest
  dsec exec -i "$id" -- sh <script.sh
  dsec exec --key step-1 "$id" -- mkdir /out    # a repeat gets the saved result"#

    SHELL = r#"
  dsec shell "$id"
  dsec shell -u nobody -w /tmp "$id"
  dsec shell "$id" -- python3"#

    PS = "
  dsec ps
  dsec ps -q --label job=demo    # whole ids, one on each line
  dsec ps -a --label job=demo --filter outcome=timed_out
  dsec ps -a --filter blame=platform --filter since=2h --json"

    INSPECT = r#"
  dsec inspect "$id""#

    DIFF = r#"
  dsec diff "$id""#

    COMMIT = r#"
  dsec commit "$id" task:prepared
  dsec commit --path /repo "$id" repo:patched    # only that folder, to use as a workspace
  dsec commit --ttl 1h "$id" answer-17           # it goes after an hour without use"#

    CP = r#"
  dsec cp ./repo "$id":/repo      # makes /repo/repo if /repo is a folder already
  dsec cp ./repo/. "$id":/repo    # the folder's contents
  dsec cp "$id":/etc/passwd ."#

    FORWARD = r#"
  dsec forward "$id" 8000         # from any free port, which it prints
  dsec forward "$id" 8000 9000    # from 127.0.0.1:9000"#

    CONSOLE = r#"
  dsec console "$id"       # what it has printed so far
  dsec console -i "$id"    # type on it, until Ctrl-]"#

    SCREENSHOT = r#"
  dsec screenshot "$id" screen.png"#

    PAUSE = r#"
  dsec pause "$id"
  dsec pause --label job=demo"#

    RESUME = r#"
  dsec resume "$id"
  dsec resume --label job=demo"#

    STOP = r#"
  dsec stop "$id"
  dsec stop --label job=demo"#

    LOG = r#"
  dsec log "$id"
  dsec log -f "$id"
  dsec log --json "$id" >rollout.jsonl"#

    EXPORT = "
  dsec export --label job=demo >rollouts.jsonl
  dsec export --label job=demo --filter outcome=failed -n 100"

    TOP = "
  dsec top
  dsec top --label job=demo --sort memory -n 10
  dsec top --json"

    IMAGE = "
  dsec image pull python:3.12
  dsec image import debian.tar debian
  dsec image build . task:1
  dsec image ls"

    IMAGE_IMPORT = "
  dsec image import debian.tar debian
  docker save app:1 | dsec image import - app:1
  dsec image import -w /repo ./repo-root repo:4f2a       # a folder, to use as a workspace
  dsec image import --store ./store debian.tar debian    # with no node, and no root"

    IMAGE_PULL = "
  dsec image pull python:3.12
  dsec image pull localhost:5000/team/task:1"

    IMAGE_BUILD = "
  dsec image build . task:1
  dsec image build -f test.Dockerfile --target tests --build-arg VERSION=2 . task:tests
  dsec image build --allow deb.debian.org:80 . task:1"

    IMAGE_AGENT = "
  dsec image agent | sudo tar -x -C /mnt    # with the disk mounted there
  dsec image agent >agent.tar"

    IMAGE_LS = "
  dsec image ls
  dsec image ls --all --json"

    IMAGE_TAG = "
  dsec image tag task:1 task:stable"

    IMAGE_PRUNE = "
  dsec image prune --unused-for 24h --dry-run
  dsec image prune --prefix answer- --label run=17"

    IMAGE_RM = "
  dsec image rm task:1 task:tests"

    IMAGE_GC = "
  dsec image gc
  dsec image gc --build-cache"

    STORE = "
  sudo -E dsec store copy /var/lib/dsec/store s3://team-bucket/dsec"

    DOCKER = "
  dsec docker --listen unix:///tmp/dsec-docker.sock    # in a terminal of its own
  export DOCKER_HOST=unix:///tmp/dsec-docker.sock
  docker run --rm debian echo hello"

    GATEWAY = "
  export DSEC_TOKEN=a-long-secret
  dsec gateway --listen tcp://0.0.0.0:7700 --node tcp://node-1:7600 --node tcp://node-2:7600
  dsec gateway --listen tcp://0.0.0.0:7700 --etcd http://etcd-1:2379
  dsec gateway --listen tls://0.0.0.0:7700 --tls-cert tls.crt --tls-key tls.key --etcd http://etcd-1:2379"

    NODE = "
  export DSEC_ENDPOINT=tcp://gateway-1:7700 DSEC_TOKEN=a-long-secret
  dsec node ls
  dsec node drain --wait node-7
  dsec node undrain node-7"

    NODE_LS = "
  dsec node ls
  dsec node ls --json"

    NODE_DRAIN = "
  dsec node drain tcp://node-7:7600
  dsec node drain --wait node-7    # returns once its sandboxes have moved or ended"

    NODE_UNDRAIN = "
  dsec node undrain node-7"

    IAM = "
  export DSEC_ENDPOINT=tcp://gateway-1:7700 DSEC_TOKEN=a-long-secret    # a gateway with etcd
  dsec iam project create lab --sandboxes 20000
  dsec iam token create lab --note trainer"

    PROJECT = "
  dsec iam project create lab --sandboxes 20000
  dsec iam project set lab --cpu 40000
  dsec iam project ls"

    PROJECT_CREATE = "
  dsec iam project create lab --sandboxes 20000 --cpu 40000 --create-rate 500
  dsec iam project create lab/rl --sandboxes 8000    # a part of lab's"

    PROJECT_SET = "
  dsec iam project set lab --sandboxes 30000
  dsec iam project set lab --create-rate none"

    PROJECT_LS = "
  dsec iam project ls
  dsec iam project ls --json"

    PROJECT_RM = "
  dsec iam project rm lab/rl"

    TOKEN = r#"
  token=$(dsec iam token create lab --note trainer)
  dsec iam token ls
  dsec iam token revoke "$token""#

    TOKEN_CREATE = r#"
  token=$(dsec iam token create lab --note trainer)
  DSEC_TOKEN="$token" dsec ps    # as that project"#

    TOKEN_LS = "
  dsec iam token ls
  dsec iam token ls --json"

    TOKEN_REVOKE = r#"
  dsec iam token revoke "$token""#

    SIM = "
  dsec sim show >mine.toml    # a scenario to edit
  dsec sim run mine.toml --html day.html
  dsec sim plan mine.toml --peak-hour"

    SIM_RUN = "
  dsec sim run paper --peak-hour --scale 0.05    # a twentieth of the cluster, for one hour
  dsec sim run mine.toml --nodes 40 --set node.memory=512GB --html day.html
  dsec sim run mine.toml --peak-hour --saturation"

    SIM_PLAN = "
  dsec sim plan paper --peak-hour --scale 0.05
  dsec sim plan mine.toml --create-p99 2s --refused 0.1%"

    SIM_SHOW = "
  dsec sim show >mine.toml"

    SIM_CALIBRATE = "
  dsec sim calibrate debian >profile.toml
  dsec sim run mine.toml --profile profile.toml"

    SIM_CHECK = "
  dsec sim check small.toml --profile profile.toml --image debian"

    DOCTOR = "
  sudo dsec doctor
  sudo dsec doctor --json
  sudo dsec doctor --vm --kernel .cache/kernel/vmlinux"

    COMPLETIONS = "
  source <(dsec completions bash)    # in ~/.bashrc
  source <(dsec completions zsh)     # in ~/.zshrc, after compinit
  dsec completions fish >~/.config/fish/completions/dsec.fish"
}

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory, Parser};

    use crate::Cli;

    /// Every command that the help lists, with the words that name it.
    fn commands() -> Vec<(Vec<String>, Command)> {
        let (mut all, mut pending) = (Vec::new(), vec![(Vec::new(), Cli::command())]);
        while let Some((mut path, command)) = pending.pop() {
            path.push(command.get_name().to_owned());
            let visible = command.get_subcommands().filter(|child| !child.is_hide_set());
            pending.extend(visible.map(|child| (path.clone(), child.clone())));
            all.push((path, command));
        }
        all
    }

    /// The words of each call of `dsec`, up to a pipe, a redirection or the end of a substitution.
    fn calls(text: &str) -> Vec<Vec<String>> {
        let mut calls = Vec::new();
        for line in text.lines() {
            let words = shlex::split(&line.replace("(dsec ", "( dsec ")).expect(line);
            for part in words.split(|word| word.starts_with(['|', '<', '>'])) {
                let mut call: Vec<_> = part.iter().skip_while(|word| *word != "dsec").cloned().collect();
                if let Some(last) = call.last_mut() {
                    if line.contains("(dsec ") {
                        assert_eq!(last.pop(), Some(')'), "{line}");
                    }
                    calls.push(call);
                }
            }
        }
        calls
    }

    fn examples(command: &Command) -> Vec<Vec<String>> {
        calls(&command.get_after_help().map(ToString::to_string).unwrap_or_default())
    }

    #[test]
    fn calls_are_found_in_a_line_of_shell() {
        let text = "id=$(dsec run -d a) # dsec b\nsudo A=1 dsec ps -q | xargs dsec stop >x\nls /dsec";
        let found: Vec<_> = calls(text).iter().map(|call| call.join(" ")).collect();
        assert_eq!(found, ["dsec run -d a", "dsec ps -q", "dsec stop"]);
    }

    #[test]
    fn every_command_has_an_example_of_itself() {
        for (path, command) in commands() {
            assert!(examples(&command).iter().any(|call| call.starts_with(&path)), "{path:?} has none");
        }
    }

    #[test]
    fn every_example_parses() {
        for call in commands().iter().flat_map(|(_, command)| examples(command)) {
            Cli::try_parse_from(&call).unwrap_or_else(|error| panic!("{call:?}: {error}"));
        }
    }

    #[test]
    fn every_argument_is_explained() {
        for (path, command) in commands() {
            for argument in command.get_arguments() {
                assert!(argument.get_help().is_some(), "{path:?}: {}", argument.get_id());
            }
        }
    }
}
