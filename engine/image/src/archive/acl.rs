//! POSIX ACLs, brought into the binary form that the kernel reads from an xattr.

use crate::entry::{ACCESS_ACL, DEFAULT_ACL, Xattrs, sandbox_id};

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const NO_ID: u32 = u32::MAX;

const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

/// The fields are in the order that an ACL is sorted by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    tag: u16,
    id: u32,
    permissions: u16,
}

/// Checks the ACLs in `xattrs` and maps their ids. An ACL in text form counts where there is no xattr.
pub(super) fn normalize(xattrs: &mut Xattrs, text_acls: &Xattrs) -> Result<(), &'static str> {
    for name in [ACCESS_ACL, DEFAULT_ACL] {
        let mut rules = match (xattrs.remove(name), text_acls.get(name)) {
            (Some(binary), _) => from_binary(&binary).ok_or("its ACL is malformed")?,
            (None, Some(text)) => from_text(text)
                .ok_or("its ACL is not in numeric form; make the archive with `tar --xattrs`")?,
            (None, None) => continue,
        };
        rules.sort();
        let count = |tag| rules.iter().filter(|rule| rule.tag == tag).count();
        let required = [OWNER, OWNING_GROUP, OTHER].map(count) == [1; 3];
        match count(MASK) {
            _ if rules.is_empty() => continue,
            // These three rules say no more than the mode does.
            0 if required && rules.len() == 3 && name == ACCESS_ACL => continue,
            0 if required && rules.len() == 3 => {}
            1 if required => {}
            _ => return Err("its ACL is incomplete"),
        }
        xattrs.insert(name.to_vec(), to_binary(&rules));
    }
    Ok(())
}

impl Rule {
    fn new(tag: u16, id: u32, permissions: u16) -> Option<Self> {
        let id = match tag {
            USER | GROUP => sandbox_id(id.into()),
            OWNER | OWNING_GROUP | MASK | OTHER => NO_ID,
            _ => return None,
        };
        (permissions <= 0o7).then_some(Self { tag, id, permissions })
    }
}

fn from_binary(acl: &[u8]) -> Option<Vec<Rule>> {
    let (rules, []) = acl.strip_prefix(&VERSION)?.as_chunks::<8>() else { return None };
    let rule = |&[t0, t1, p0, p1, id @ ..]: &[u8; 8]| {
        Rule::new(u16::from_le_bytes([t0, t1]), u32::from_le_bytes(id), u16::from_le_bytes([p0, p1]))
    };
    rules.iter().map(rule).collect()
}

fn to_binary(rules: &[Rule]) -> Vec<u8> {
    let mut acl = VERSION.to_vec();
    for rule in rules {
        acl.extend(rule.tag.to_le_bytes());
        acl.extend(rule.permissions.to_le_bytes());
        acl.extend(rule.id.to_le_bytes());
    }
    acl
}

fn from_text(acl: &[u8]) -> Option<Vec<Rule>> {
    str::from_utf8(acl).ok()?.split([',', '\n']).filter(|rule| !rule.is_empty()).map(rule_from_text).collect()
}

/// Parses `user:1000:rw-`, or `user:name:rw-:1000` as bsdtar writes it.
fn rule_from_text(rule: &str) -> Option<Rule> {
    let mut fields = rule.split(':');
    let (class, who, letters) = (fields.next()?, fields.next()?, fields.next()?);
    let id = if who.is_empty() { NO_ID } else { fields.next().unwrap_or(who).parse().ok()? };
    let tag = match (class, who) {
        ("user", "") => OWNER,
        ("user", _) => USER,
        ("group", "") => OWNING_GROUP,
        ("group", _) => GROUP,
        ("mask", "") => MASK,
        ("other", "") => OTHER,
        _ => return None,
    };
    let permissions = "rwx".chars().fold(0, |bits, letter| bits << 1 | u16::from(letters.contains(letter)));
    Rule::new(tag, id, permissions)
}
