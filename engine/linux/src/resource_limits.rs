//! Resource limits, by the names that `ulimit` and Docker have for them.

use rustix::process::{self, Pid, Resource, Rlimit};

use crate::{Context, Error, Result};

/// Each with whether the sandbox's own limits bound what it could take from others, so that it may be raised.
const RESOURCES: [(&str, Resource, bool); 16] = [
    ("as", Resource::As, true),
    ("core", Resource::Core, false),
    ("cpu", Resource::Cpu, true),
    ("data", Resource::Data, true),
    ("fsize", Resource::Fsize, true),
    ("locks", Resource::Locks, true),
    ("memlock", Resource::Memlock, true),
    ("msgqueue", Resource::Msgqueue, false),
    ("nice", Resource::Nice, false),
    ("nofile", Resource::Nofile, true),
    ("nproc", Resource::Nproc, true),
    ("rss", Resource::Rss, true),
    ("rtprio", Resource::Rtprio, false),
    ("rttime", Resource::Rttime, true),
    ("sigpending", Resource::Sigpending, false),
    ("stack", Resource::Stack, true),
];

/// Lets `pid` set a limit of up to `hard`, where the host allows that. A negative value is no limit.
pub fn make_room(pid: Pid, name: &str, hard: i64) {
    if let Ok((resource, true)) = find(name)
        && check(name, hard).is_err()
    {
        let own = process::getrlimit(resource);
        let _ = process::prlimit(Some(pid), resource, Rlimit { maximum: hard.try_into().ok(), ..own });
    }
}

/// Fails unless the caller could set it.
pub fn check(name: &str, hard: i64) -> Result<()> {
    match process::getrlimit(find(name)?.0).maximum {
        Some(most) if u64::try_from(hard).ok().is_none_or(|hard| hard > most) => Err(Error::new(
            format_args!("raise {name} to {hard}"),
            format!("this node allows at most {most}"),
        )),
        _ => Ok(()),
    }
}

pub fn set(name: &str, soft: i64, hard: i64) -> Result<()> {
    let limit = Rlimit { current: soft.try_into().ok(), maximum: hard.try_into().ok() };
    process::setrlimit(find(name)?.0, limit).step(format_args!("limit {name}"))
}

fn find(name: &str) -> Result<(Resource, bool)> {
    let found = RESOURCES.iter().find(|(known, ..)| *known == name);
    found
        .map(|&(_, resource, may_be_raised)| (resource, may_be_raised))
        .ok_or_else(|| Error::new(format_args!("limit '{name:.64}'"), "there is no such resource"))
}
