//! What the agent types into a session's shell.
//!
//! The shell is interactive, since only such a one survives an interrupt, a syntax error or `${unset?}`.
//! Between commands its output goes to `/dev/null`, and so do prompts and any trace of these lines.
//! It holds no descriptor of ours but its input, and opens the files of its session's folder by path.
//!
//! An interrupt can cut a line anywhere. So the lines hold no quotes, which would swallow those after them. And
//! they end with a brace, so that what is left of one is a syntax error, and not half a command.

use rustix::process::Signal;

/// Run as any script is, so that the shell gets the user, directory and variables of any command.
///
/// It then runs its own file again, to which `$0` may no longer lead. BusyBox needs its name, and dash has no `-a`.
pub const LAUNCH: &str = r#"
set -- /proc/self/exe
[ "$0" -ef "$1" ] && set -- "$0"
[ "$BASH_VERSION" ] && exec -a "$0" "$1" --norc --noprofile --noediting +m +H +o history -i
[ "$0" != "$1" ] && (exec -a "$0" "$1" -c :) 2>&- && exec -a "$0" "$1" +m -i
exec "$1" +m -i"#;

/// Makes the shell act as on `SIGINT`, even if a command has trapped or ignored that.
pub const BREAK: Signal = Signal::POWER;

/// The shell answers this with a line that [`Dialect::from_greeting`] knows.
pub const HELLO: &str = "echo \"dsec shell:${BASH_VERSION:+bash}\"\n";

/// What the shell reports once a command's input is open, and nothing but the script is left to run.
pub const BEGUN: &str = "begun";

/// What a command's three streams are.
#[derive(Clone, Copy, Debug)]
pub enum Wiring<'a> {
    /// The FIFOs in the session's folder.
    Pipes { with_input: bool, is_merged: bool },
    /// The one at this path.
    Terminal(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Bash,
    Posix,
}

impl Dialect {
    pub fn from_greeting(line: &[u8]) -> Option<Self> {
        [(Self::Bash, &b"dsec shell:bash"[..]), (Self::Posix, b"dsec shell:")]
            .into_iter()
            .find_map(|(dialect, greeting)| line.ends_with(greeting).then_some(dialect))
    }

    pub fn set_up(self) -> String {
        let (own, signal) = (self.own(), BREAK.as_raw());
        let quiet = if self == Self::Bash { "shopt -u promptvars; unset HISTFILE MAILCHECK;" } else { "" };
        let mut interrupt = format!("{own} trap - INT; {own} kill -INT $$;");
        if self == Self::Bash {
            // If a trap interrupts bash while it waits for a line, it reads its old input again, and on past the end.
            interrupt = format!("case ${{BASH_SOURCE+script}} in script) {interrupt}; esac;");
        }
        format!(
            "{quiet} {own} printf %s ${{0##*/}} >/proc/self/comm; \
             trap '{{ {interrupt} }} 2>&-' {signal}; \
             command exec 1<>/dev/null 2>&1\n"
        )
    }

    /// The file `begin`, which also gives `$?` the last command's code.
    pub fn begin_file(self, folder: &str, last_code: u8) -> String {
        let own = self.own();
        format!(
            "{own} echo {BEGUN} >{folder}/report || {own} exit 126; {own} return {last_code} && {own} :\n"
        )
    }

    /// Runs the file `script` in the shell itself. The shell saves its own descriptors meanwhile, where no
    /// program inherits them, and takes them back whatever the script did to its three.
    ///
    /// `&&` keeps `set -e` and the `ERR` trap from acting on the script's code. In the script they still act.
    pub fn command(self, folder: &str, wiring: Wiring) -> String {
        let own = self.own();
        let (streams, with_input) = match wiring {
            Wiring::Pipes { with_input, is_merged: false } => {
                (format!(">{folder}/stdout 2>{folder}/stderr"), with_input)
            }
            Wiring::Pipes { with_input, is_merged: true } => (format!(">{folder}/stdout 2>&1"), with_input),
            Wiring::Terminal(path) => (format!("0<>{path} >&0 2>&0"), false),
        };
        let input = if with_input { &format!("{folder}/stdin") } else { "&1" };
        format!("{{ {own} . {folder}/begin&&{own} :;{own} . {folder}/script {streams}&&{own} :;}} <{input}\n")
    }

    /// Has the shell report `tag:code`. It is a line of its own, since an error can drop the rest of the command's.
    pub fn ask_for_code(self, folder: &str, tag: u64) -> String {
        let own = self.own();
        let reclaim = if self == Self::Bash { r"\command unset -f builtin" } else { r"\unset -f command" };
        format!("{{ _dsec={tag}:$?;{reclaim};{own} . {folder}/end||{own} exit 126;}}\n")
    }

    /// The file `end`. It fails if the shell can no longer redirect a command, as after `ulimit -n 5`.
    pub fn end_file(self, folder: &str) -> String {
        let own = self.own();
        format!("{own} : <&1 >&2 2>&1 && {own} echo \"$_dsec\" >{folder}/report && {own} unset _dsec\n")
    }

    /// The word that reaches a builtin past any alias or function of its name.
    fn own(self) -> &'static str {
        match self {
            Self::Bash => r"\builtin",
            Self::Posix => r"\command",
        }
    }
}
