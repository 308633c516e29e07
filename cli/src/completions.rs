//! `dsec completions`.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use crate::output;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(cli: &Command, args: &Args) -> Result<()> {
    // The generator would offer hidden commands too, and panics if a write fails.
    let visible = cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut cli = Command::new("dsec").version(env!("CARGO_PKG_VERSION")).subcommands(visible);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "dsec", &mut script);
    output::print(&String::from_utf8(script)?)
}
