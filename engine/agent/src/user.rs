//! Users as the sandbox's own `/etc/passwd` and `/etc/group` have them now. Runs in a forked child.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use dsec_linux::credentials::{self, CapabilitySet};
use dsec_proto::limits::MAX_ID;
use dsec_proto::{Code, Fault, Result};

pub const DATABASES: [&str; 2] = ["/etc/passwd", "/etc/group"];

/// The workload writes these files, so their size is not trusted.
const MAX_DATABASE_BYTES: u64 = 8 << 20;
const MAX_FIELD_BYTES: usize = 4096;

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
    /// Absent for a number with no entry.
    pub name: Option<String>,
    pub home: String,
}

impl User {
    /// Finds `user` or `user:group`, each a name or a number. The default is root.
    pub fn find(spec: Option<&str>) -> Result<Self> {
        let [passwd, group] = DATABASES.map(read_database);
        Self::parse(spec.unwrap_or("0"), &passwd, &group).map_err(|fault| {
            if DATABASES.iter().any(|path| was_changed(path)) { fault.by_workload() } else { fault }
        })
    }

    /// Adds groups, each a name or a number.
    pub fn join(&mut self, groups: &[String]) -> Result<()> {
        let database = if groups.is_empty() { String::new() } else { read_database(DATABASES[1]) };
        for group in groups {
            self.groups.push(group_id(group, &database).map_err(unknown)?);
        }
        Ok(())
    }

    pub fn assume(&self) -> Result<()> {
        self.assume_keeping(CapabilitySet::empty())
    }

    pub fn assume_keeping(&self, extra: CapabilitySet) -> Result<()> {
        credentials::become_user(self.uid, self.gid, &self.groups, extra).map_err(Fault::internal)
    }

    fn parse(spec: &str, passwd: &str, group: &str) -> Result<Self> {
        let account = Account::find(spec, passwd, group).map_err(unknown)?;
        let mut groups: Vec<_> = account.groups().collect();
        groups.sort_unstable();
        groups.dedup();
        let Account { uid, gid, name, home, .. } = account;
        Ok(Self { uid, gid, groups, name: name.map(str::to_owned), home: home.to_owned() })
    }
}

/// A user, as parts of the two databases. Nothing here allocates.
#[derive(Debug)]
pub struct Account<'a> {
    pub uid: u32,
    pub gid: u32,
    pub name: Option<&'a str>,
    pub home: &'a str,
    /// Empty if a group was chosen.
    memberships: &'a str,
}

/// The kind and the name of what a database lacks.
type Missing<'a> = (&'static str, &'a str);

impl<'a> Account<'a> {
    pub fn find(spec: &'a str, passwd: &'a str, group: &'a str) -> Result<Self, Missing<'a>> {
        let (user, chosen_group) =
            spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        // Root exists even in an image with no files at all, and after a command has emptied them.
        let number = if user == "root" { Some(0) } else { id(user) };
        let entry = records(passwd).find_map(|[name, _, uid, gid, _, home]| {
            let (uid, gid) = (id(uid)?, id(gid)?);
            number.map_or(name == user, |number| number == uid).then_some((uid, gid, Some(name), home))
        });
        let (uid, own_gid, name, home) = entry
            .or(number.map(|uid| (uid, 0, None, if uid == 0 { "/root" } else { "/" })))
            .ok_or(("user", user))?;
        let (gid, memberships) = match chosen_group {
            Some(chosen) => (group_id(chosen, group)?, ""),
            None => (own_gid, group),
        };
        // Both become variables of every command, and one that is too long would keep any from starting.
        let home = if (1..=MAX_FIELD_BYTES).contains(&home.len()) { home } else { "/" };
        Ok(Self { uid, gid, name: name.filter(|name| name.len() <= MAX_FIELD_BYTES), home, memberships })
    }

    /// One may come twice.
    pub fn groups(&self) -> impl Iterator<Item = u32> {
        let has_user = |members: &str| members.split(',').any(|member| Some(member) == self.name);
        let listed = records(self.memberships);
        listed.filter_map(move |[_, _, gid, members]| id(gid).filter(|_| has_user(members))).chain([self.gid])
    }
}

fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id <= MAX_ID)
}

fn group_id<'a>(group: &'a str, database: &str) -> Result<u32, Missing<'a>> {
    let named = || records(database).find_map(|[name, _, gid]| id(gid).filter(|_| name == group));
    id(group).or_else(named).ok_or(("group", group))
}

/// The first `N` fields of each line, with missing ones empty.
fn records<const N: usize>(database: &str) -> impl Iterator<Item = [&str; N]> {
    database.lines().filter(|line| !line.contains('\0')).map(|line| {
        let mut fields = line.trim().split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// A file that cannot be read has no entries.
fn read_database(path: &str) -> String {
    let mut bytes = Vec::with_capacity(2048);
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let _ = file.and_then(|file| file.take(MAX_DATABASE_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Whether a command may have removed a user that the image has. A file of a layer has no time of birth.
fn was_changed(path: &str) -> bool {
    let is_own = |path: &str| std::fs::symlink_metadata(path).map(|file| file.created().is_ok());
    is_own(path).or_else(|_| is_own("/etc")).unwrap_or(true)
}

fn unknown((kind, name): Missing) -> Fault {
    Fault::new(
        Code::UnknownUser,
        format!(
            "the sandbox has no {kind} '{name:.64}': give a name that it knows, or a number up to {MAX_ID}"
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "root:x:0:0::/root:/bin/sh\n# note\n\napp:x:1234:50::/home/app:/bin/sh\r\nbig:x:4000000000:0::/:\n";
    const GROUP: &str = "root:x:0:\nstaff:x:50:\nextra:x:77:other,app\r\napple:x:78:apple\n";

    fn find(spec: &str) -> Result<(u32, u32, Vec<u32>, String)> {
        User::parse(spec, PASSWD, GROUP).map(|user| (user.uid, user.gid, user.groups, user.home))
    }

    #[test]
    fn a_name_and_its_number_give_the_same_user() {
        assert_eq!(find("app"), Ok((1234, 50, vec![50, 77], "/home/app".into())));
        assert_eq!(find("1234"), find("app"));
    }

    #[test]
    fn a_chosen_group_replaces_the_users_groups() {
        assert_eq!(find("app:extra"), Ok((1234, 77, vec![77], "/home/app".into())));
        assert_eq!(find("4321:9"), Ok((4321, 9, vec![9], "/".into())));
    }

    #[test]
    fn root_needs_no_entry() {
        assert_eq!(User::parse("root", "", "").map(|user| (user.uid, user.home)), Ok((0, "/root".into())));
    }

    #[test]
    fn what_the_sandbox_cannot_be_is_unknown() {
        for spec in ["nobody", "app:nogroup", "2147483647", "-1", "big", "", "app:"] {
            assert_eq!(find(spec).map_err(|fault| fault.code), Err(Code::UnknownUser), "{spec}");
        }
    }
}
