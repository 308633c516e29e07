//! All that a plain command's child needs, made ready so that it allocates nothing. The outcome must be just that of
//! [`crate::program::execute`].

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use arrayvec::ArrayVec;
use dsec_linux::spawn::{Borrower, MAX_WORDS};
use dsec_linux::{credentials, machine, signal};
use dsec_proto::DEFAULT_PATH;
use dsec_proto::guest::Setup;
use dsec_proto::message::Exec;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Gid;

use crate::image_shell::{ImageShell, Version};
use crate::program::MAX_ARGUMENT_BYTES;
use crate::system;
use crate::user::{Account, DATABASES};
use crate::workdir::workdir;

// What the child has room for on its stack.
const DATABASES_BYTES: usize = 8 << 10;
const VARIABLE_BYTES: usize = 256;
const MAX_GROUPS: usize = 64;

/// Those that come from the user's entry, unless they are given.
const USER_VARIABLES: [&str; 3] = ["HOME", "LOGNAME", "USER"];

#[derive(Debug)]
pub struct Plan {
    user: String,
    /// The shell of a script, which must be as the image had it.
    shell: Option<(&'static str, Version)>,
    directory: CString,
    /// Where the program may be, in order.
    files: Vec<CString>,
    argv: Vec<CString>,
    /// In the order of their names.
    environment: Vec<Variable>,
}

#[derive(Debug)]
enum Variable {
    Given(CString),
    /// Its place in [`USER_VARIABLES`].
    OfUser(usize),
}

impl Plan {
    pub fn of(exec: &Exec, defaults: &Setup, shell: Option<&ImageShell>) -> Option<Self> {
        let has_extras = exec.terminal.is_some()
            || exec.mounts.as_ref().is_some_and(|mounts| !mounts.is_empty())
            || exec.env_files.is_some()
            || defaults.profile.is_some()
            || system::restricts_commands(defaults);
        // A second start could not take back input, or what a stream's caller has been told.
        if has_extras || exec.stdin || exec.streamed || machine::is_claimed() {
            return None;
        }
        let (argv, shell) = match (&exec.argv, &exec.script) {
            (Some(argv), None) => (argv.iter().map(String::as_str).collect(), None),
            (None, Some(script)) if script.len() < MAX_ARGUMENT_BYTES => {
                let shell = shell?;
                (vec![shell.path, "-c", "--", script], Some((shell.path, shell.version()?)))
            }
            _ => return None,
        };

        let mut variables: BTreeMap<_, _> = USER_VARIABLES.into_iter().zip((0..).map(Err)).collect();
        variables.insert("PATH", Ok(DEFAULT_PATH));
        variables.extend(defaults.env.iter().chain(&exec.env).map(|pair| (&*pair.name, Ok(&*pair.value))));
        let program = *argv.first().filter(|program| !program.is_empty())?;
        let folders = if program.contains('/') { "" } else { variables["PATH"].ok()? };
        let path = |path: std::path::PathBuf| CString::new(path.into_os_string().into_vec()).ok();
        let variable = |(name, value): (&str, Result<&str, usize>)| match value {
            Ok(value) => CString::new([name, "=", value].concat()).ok().map(Variable::Given),
            Err(place) => Some(Variable::OfUser(place)),
        };
        (argv.len().max(variables.len()) <= MAX_WORDS).then_some(())?;
        Some(Self {
            user: exec.user.as_deref().or(defaults.user.as_deref()).unwrap_or("0").to_owned(),
            shell,
            directory: path(workdir(defaults).join(exec.cwd.as_deref().unwrap_or_default()))?,
            files: folders
                .split(':')
                .map(|folder| path(Path::new(folder).join(program)))
                .collect::<Option<_>>()?,
            argv: argv.into_iter().map(|word| CString::new(word).ok()).collect::<Option<_>>()?,
            environment: variables.into_iter().map(variable).collect::<Option<_>>()?,
        })
    }

    /// Runs in the child, by the rules of [`dsec_linux::spawn::Spawn::start`]. Returns only to decline.
    pub fn carry_out(&self, child: &Borrower, stdio: [RawFd; 3]) -> Option<()> {
        child.keep_only(stdio).ok()?;
        signal::unblock_all();
        rustix::process::setpgid(None, None).ok()?;

        let mut buffer = [MaybeUninit::uninit(); DATABASES_BYTES];
        let (passwd, rest) = read(DATABASES[0], &mut buffer)?;
        let account = Account::find(&self.user, passwd, read(DATABASES[1], rest)?.0).ok()?;
        let mut groups = ArrayVec::<_, MAX_GROUPS>::new();
        for group in account.groups().map(Gid::from_raw_unchecked) {
            if !groups.contains(&group) {
                groups.try_push(group).ok()?;
            }
        }
        let mut own: [ArrayVec<u8, VARIABLE_BYTES>; 3] = Default::default();
        let values = [Some(account.home), account.name, account.name];
        for ((text, name), value) in own.iter_mut().zip(USER_VARIABLES).zip(values) {
            for part in value.into_iter().flat_map(|value| [name, "=", value, "\0"]) {
                text.try_extend_from_slice(part.as_bytes()).ok()?;
            }
        }
        let environment = self.environment.iter().filter_map(|variable| match variable {
            Variable::Given(text) => Some(&**text),
            Variable::OfUser(place) => CStr::from_bytes_with_nul(own.get(*place)?).ok(),
        });

        self.shell.is_none_or(|(path, version)| Version::at(path) == Some(version)).then_some(())?;
        credentials::become_user_while_borrowing(account.uid, account.gid, &groups).ok()?;
        rustix::process::chdir(&*self.directory).ok()?;
        let execute =
            |file: &CString| child.execute(file, self.argv.iter().map(|it| &**it), environment.clone());
        self.files.iter().map(execute).find(|errno| *errno != Errno::NOENT).map(drop)
    }
}

/// Gives the whole file, and the room that is left. One that is missing is empty.
fn read<'a>(path: &str, buffer: &'a mut [MaybeUninit<u8>]) -> Option<(&'a str, &'a mut [MaybeUninit<u8>])> {
    let file = match rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT) => return Some(("", buffer)),
        opened => opened.ok()?,
    };
    let (bytes, rest) = rustix::io::read(&file, buffer).ok()?;
    (rustix::io::read(&file, &mut [0]) == Ok(0)).then_some(())?;
    Some((str::from_utf8(bytes).ok()?, rest))
}
