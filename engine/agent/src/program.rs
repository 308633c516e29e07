//! The last steps of a command's child: become the user, enter the directory, and execute.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use dsec_proto::guest::Setup;
use dsec_proto::message::{Exec, Pair};
use dsec_proto::{DEFAULT_PATH, Fault, Result};
use rustix::fs::MemfdFlags;

use crate::image_shell::ImageShell;
use crate::process::Stdio;
use crate::user::User;
use crate::workdir::workdir;
use crate::{protection, system};

/// Linux takes no longer argument, its terminator included.
pub const MAX_ARGUMENT_BYTES: usize = 128 * 1024;

/// What a shell answers for a program that it cannot run, and for one that it cannot find.
const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// Returns only if the program could not be started. What an earlier command may have caused,
/// such as a deleted program, is then an exit code; what only the caller can mend is a fault.
pub fn execute(
    exec: &Exec,
    defaults: &Setup,
    shell: Option<&ImageShell>,
    [stdin, _, stderr]: &Stdio,
) -> Result<u8> {
    let mut user = match User::find(exec.user.as_deref().or(defaults.user.as_deref())) {
        // The sandbox's own user existed when it was made.
        Err(fault) if exec.user.is_none() => return Ok(give_up(stderr, fault, CANNOT_EXECUTE)),
        found => found?,
    };
    if let Err(fault) = user.join(system::extra_groups(defaults)) {
        return Ok(give_up(stderr, fault, CANNOT_EXECUTE));
    }
    if exec.terminal.is_some() {
        std::os::unix::fs::fchown(stdin, Some(user.uid), None).map_err(Fault::internal)?;
    }
    let shell = shell.filter(|_| exec.script.is_some());
    let replica = shell.map_or(Ok(None), ImageShell::copy_if_changed)?;
    let shell = shell.map(|shell| (replica.as_ref().map_or(shell.path, |replica| &replica.path), shell.path));
    defaults.profile.as_deref().map_or(Ok(()), protection::enter_profile)?;
    system::restrict_command(defaults)?;
    user.assume()?;
    execute_with(&user, exec, defaults, shell, stderr)
}

/// The same, in a process that is `user` already.
pub fn execute_as(user: &User, exec: &Exec, defaults: &Setup, stderr: &File) -> Result<u8> {
    execute_with(user, exec, defaults, None, stderr)
}

/// `shell` is the file that runs a script, and its name. Without one, that is whatever the sandbox has now.
fn execute_with(
    user: &User,
    exec: &Exec,
    defaults: &Setup,
    shell: Option<(&str, &str)>,
    stderr: &File,
) -> Result<u8> {
    let directory = workdir(defaults).join(exec.cwd.as_deref().unwrap_or_default());
    if let Err(error) = std::env::set_current_dir(&directory) {
        return Ok(give_up(
            stderr,
            format_args!("cannot enter {}: {error}", directory.display()),
            CANNOT_EXECUTE,
        ));
    }

    let read = |Pair { name, value: path }: &Pair| match std::fs::read(path) {
        Ok(value) => Ok((name.clone(), OsString::from_vec(value))),
        Err(error) => Err(Fault::file(path, &error)),
    };
    let from_files = exec.env_files.iter().flatten().map(read).collect::<Result<Vec<_>>>()?;

    let run_as = |file: &str, name: &str, arguments: &[&str]| {
        let mut command = Command::new(file);
        command.arg0(name).args(arguments).env("PATH", DEFAULT_PATH).env("HOME", &user.home);
        command.envs(exec.terminal.iter().map(|_| ("TERM", "xterm-256color")));
        command.envs(user.name.iter().flat_map(|name| [("USER", name), ("LOGNAME", name)]));
        command.envs(defaults.env.iter().chain(&exec.env).map(|pair| (&pair.name, &pair.value)));
        command.envs(from_files.iter().cloned()).exec()
    };
    let run = |program: &str, arguments: &[&str]| run_as(program, program, arguments);
    let (program, error) = match (exec.argv.as_deref(), &exec.script) {
        (Some([program, arguments @ ..]), None) => {
            (program.as_str(), run(program, &arguments.iter().map(String::as_str).collect::<Vec<_>>()))
        }
        (None, Some(script)) => {
            let (script, _held_open) = fit_in_argument(script).map_err(Fault::internal)?;
            let (file, name) = shell.unwrap_or(("/bin/bash", "/bin/bash"));
            match run_as(file, name, &["-c", "--", &script]) {
                error if error.kind() == ErrorKind::NotFound && shell.is_none() => {
                    ("/bin/sh", run("/bin/sh", &["-c", "--", &script]))
                }
                error => (name, error),
            }
        }
        _ => return Err(Fault::invalid("a command needs a script, or an argv that is not empty")),
    };

    if error.kind() == ErrorKind::ArgumentListTooLong {
        return Err(Fault::invalid(format!(
            "argument too long: Linux takes under {MAX_ARGUMENT_BYTES} bytes in one argument or variable, \
             and 2 MiB in all; pass the data as stdin or as a file"
        ))
        .by_workload());
    }
    let code = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE };
    Ok(give_up(stderr, format_args!("{program:.256}: {error}"), code))
}

fn give_up(mut stderr: &File, reason: impl std::fmt::Display, code: u8) -> u8 {
    let _ = writeln!(stderr, "dsec: {reason}");
    code
}

/// A script that is too long for an argument is read from an inherited descriptor instead.
fn fit_in_argument(script: &str) -> io::Result<(String, Option<File>)> {
    if script.len() < MAX_ARGUMENT_BYTES {
        return Ok((script.to_owned(), None));
    }
    let create = |flags| rustix::fs::memfd_create(c"script", flags);
    // A full VM's kernel may be older than the flag, which came in Linux 6.3.
    let mut file = File::from(create(MemfdFlags::NOEXEC_SEAL).or_else(|_| create(MemfdFlags::empty()))?);
    file.write_all(script.as_bytes())?;
    Ok((format!(". /proc/self/fd/{}", file.as_raw_fd()), Some(file)))
}
