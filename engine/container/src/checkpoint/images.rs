//! The edits that make CRIU's images fit a new container. An image is a few magic numbers, and then protobuf messages,
//! each behind its length. Fields go by their numbers in CRIU's `images/*.proto`, and all others stay as they are.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use dsec_linux::net::HOST_ADDRESS;
use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field,
};

use super::names_in;

const COMMON_MAGIC: [u8; 4] = 0x5456_4319_u32.to_le_bytes();

/// Connections to the outside are restored as if to these, and then reset.
const NOWHERE: Ipv4Addr = Ipv4Addr::new(127, 253, 0, 0);

/// The name under which CRIU asks for the file that the agent runs. No file in a sandbox can have it.
pub const AGENTS_PROGRAM: &str = "/agent";

/// What differs in the new container.
#[derive(Debug)]
pub struct Changes<'a> {
    pub profile: Option<&'a str>,
    /// Those of its link: before, and now.
    pub addresses: (&'a [IpAddr], &'a [IpAddr]),
}

/// What the restore has to allow for.
#[derive(Debug, Default)]
pub struct Found {
    pub outside_connections: u32,
}

pub fn adapt(folder: &Path, changes: &Changes) -> io::Result<Found> {
    keep_namespaces(folder)?;
    name_agents_program(folder)?;
    let filters = Image::read(&folder.join("seccomp.img"))?
        .entries
        .first()
        .map_or(Ok(Vec::new()), |it| it.messages(1))?;
    for name in names_in(folder)?.iter().filter(|name| name.starts_with("core-")) {
        let adapt =
            |thread: &mut Message| adapt_thread(thread, name == "core-1.img", &filters, changes.profile);
        Image::edit(&folder.join(name), |core| core.edit(5, adapt))?;
    }
    let mut found = Found::default();
    Image::edit(&folder.join("files.img"), |file| {
        // The mounts are not CRIU's, so it knows none by its number.
        let mount_id = 7;
        file.edit(3, |regular| {
            regular.set(mount_id, None);
            Ok(())
        })?;
        file.edit(4, |socket| adapt_socket(socket, changes, &mut found))
    })?;
    Ok(found)
}

/// The names that CRIU has given for a moment to files that were deleted while open, and that have another name.
pub fn temporary_links(folder: &Path) -> io::Result<Vec<String>> {
    let (is_link, remaps) = (|remap: &&Message| remap.number(3) == Some(0), folder.join("remap-fpath.img"));
    let remaps = if remaps.exists() { Image::read(&remaps)?.entries } else { return Ok(Vec::new()) };
    let ids: Vec<_> = remaps.iter().filter(is_link).map(|remap| remap.number(2)).collect();
    let files = Image::read(&folder.join("files.img"))?.entries;
    let files = files.iter().filter(|file| ids.contains(&file.number(2))).map(|file| file.messages(3));
    let name = |regular: Message| Some(String::from_utf8_lossy(regular.bytes(6).next()?).into_owned());
    Ok(files.collect::<io::Result<Vec<_>>>()?.into_iter().flatten().filter_map(name).collect())
}

pub fn is_nowhere(address: IpAddr) -> bool {
    matches!(address.to_canonical(), IpAddr::V4(address) if address.octets()[..2] == NOWHERE.octets()[..2])
}

/// CRIU makes each namespace in which the first process differs from the one that dumped it. That leaves pid and IPC.
fn keep_namespaces(folder: &Path) -> io::Result<()> {
    let first = Image::read(&folder.join("ids-1.img"))?.entries.pop().ok_or(ErrorKind::InvalidData)?;
    let (net, uts, mount, user, cgroup, time) = (6, 8, 9, 10, 11, 12);
    Image::edit(&folder.join("inventory.img"), |inventory| {
        inventory.edit(3, |own| {
            [net, uts, mount, user, cgroup, time]
                .into_iter()
                .for_each(|kind| own.set(kind, first.number(kind)));
            Ok(())
        })
    })
}

/// The agent runs from a memfd. CRIU maps one, but takes a process's program only from a regular file of the same id.
fn name_agents_program(folder: &Path) -> io::Result<()> {
    let (exe_file_id, regular) = (12, 1);
    let id =
        Image::read(&folder.join("mm-1.img"))?.entries.pop().and_then(|memory| memory.number(exe_file_id));
    let (id, zero) = (id.ok_or(ErrorKind::InvalidData)?, |field| (field, Value::Number(0)));
    let (owner, name) =
        (Message((1..=5).map(zero).collect()).to_bytes(), format!("/{AGENTS_PROGRAM}").into());
    let file = Message(vec![
        (1, Value::Number(id)),
        zero(2),
        zero(3),
        (5, Value::Bytes(owner)),
        (6, Value::Bytes(name)),
    ]);
    let mut files = Image::read(&folder.join("files.img"))?;
    files.entries.push(Message(vec![
        (1, Value::Number(regular)),
        (2, Value::Number(id)),
        (3, Value::Bytes(file.to_bytes())),
    ]));
    fs::write(folder.join("files.img"), files.to_bytes())
}

fn adapt_thread(
    thread: &mut Message,
    is_agent: bool,
    filters: &[Message],
    profile: Option<&str>,
) -> io::Result<()> {
    let (credentials, seccomp_mode, first_filter) = (10, 11, 12);
    // The first is the sandbox's own. CRIU runs under this node's, which has a listener, and passes that on.
    if let Some(first) = thread.number(first_filter) {
        let next = filters
            .get(usize::try_from(first).map_err(io::Error::other)?)
            .ok_or(ErrorKind::InvalidData)?
            .number(2);
        thread.set(first_filter, next);
        thread.set(seccomp_mode, thread.number(seccomp_mode).filter(|_| next.is_some()));
    }
    thread.edit(credentials, |credentials| {
        let (fsuid, fsgid, lsm_profile) = (7, 8, 15);
        // The agent's ids have no number in the sandbox. CRIU starts with them, and sets none if all seem right.
        if is_agent {
            [fsuid, fsgid].into_iter().for_each(|id| credentials.set(id, Some(0)));
        }
        credentials.0.retain(|(number, _)| *number != lsm_profile);
        credentials
            .0
            .extend(profile.filter(|_| !is_agent).map(|name| (lsm_profile, Value::Bytes(name.into()))));
        Ok(())
    })
}

fn adapt_socket(socket: &mut Message, changes: &Changes, found: &mut Found) -> io::Result<()> {
    let (protocol, source, destination, v6_only, (before, now)) = (5, 11, 12, 15, changes.addresses);
    let Some(own) = socket.address(source).filter(|own| before.contains(&own.to_canonical())) else {
        return Ok(());
    };
    let is_outside = |peer: IpAddr| !peer.is_unspecified() && !before.contains(&peer.to_canonical());
    let successor = now.iter().find(|address| address.is_ipv4() == own.to_canonical().is_ipv4()).copied();
    if socket.number(protocol) == Some(6) && socket.address(destination).is_some_and(is_outside) {
        found.outside_connections += 1;
        socket.set_address(source, HOST_ADDRESS.into());
        socket.set_address(
            destination,
            Ipv4Addr::from_bits(NOWHERE.to_bits() + found.outside_connections % 65_535).into(),
        );
        socket.set(v6_only, socket.number(v6_only).map(|_| 0));
    } else if let Some(successor) = successor {
        socket.set_address(source, successor);
        if socket.address(destination) == Some(own) {
            socket.set_address(destination, successor);
        }
    }
    Ok(())
}

#[derive(Debug, PartialEq)]
pub struct Image {
    magic: Vec<u8>,
    entries: Vec<Message>,
}

impl Image {
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let magic_bytes = if bytes.starts_with(&COMMON_MAGIC) { 8 } else { 4 };
        let (magic, mut rest) = bytes.split_at_checked(magic_bytes).ok_or(ErrorKind::UnexpectedEof)?;
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let (length, tail) = rest.split_first_chunk().ok_or(ErrorKind::UnexpectedEof)?;
            let entry;
            (entry, rest) = tail
                .split_at_checked(u32::from_le_bytes(*length) as usize)
                .ok_or(ErrorKind::UnexpectedEof)?;
            entries.push(Message::parse(entry)?);
        }
        Ok(Self { magic: magic.into(), entries })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let framed = |entry: Vec<u8>| {
            [&u32::try_from(entry.len()).unwrap_or(u32::MAX).to_le_bytes()[..], &entry].concat()
        };
        self.magic
            .iter()
            .copied()
            .chain(self.entries.iter().map(Message::to_bytes).flat_map(framed))
            .collect()
    }

    fn read(path: &Path) -> io::Result<Self> {
        Self::parse(&fs::read(path)?)
    }

    fn edit(path: &Path, change: impl FnMut(&mut Message) -> io::Result<()>) -> io::Result<()> {
        let mut image = Self::read(path)?;
        image.entries.iter_mut().try_for_each(change)?;
        fs::write(path, image.to_bytes())
    }
}

#[derive(Debug, PartialEq)]
struct Message(Vec<(u32, Value)>);

#[derive(Debug, PartialEq)]
enum Value {
    Number(u64),
    Bytes(Vec<u8>),
    Fixed(WireType, Vec<u8>),
}

impl Message {
    fn parse(mut bytes: &[u8]) -> io::Result<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let (number, kind) = decode_key(&mut bytes)?;
            let mut value = bytes;
            skip_field(kind, number, &mut bytes, DecodeContext::default())?;
            value = &value[..value.len() - bytes.len()];
            fields.push((
                number,
                match kind {
                    WireType::Varint => Value::Number(decode_varint(&mut value)?),
                    WireType::LengthDelimited => {
                        decode_varint(&mut value).map(|_| Value::Bytes(value.into()))?
                    }
                    kind => Value::Fixed(kind, value.into()),
                },
            ));
        }
        Ok(Self(fields))
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (number, value) in &self.0 {
            let (kind, varint, bytes) = match value {
                Value::Number(value) => (WireType::Varint, Some(*value), &[][..]),
                Value::Bytes(bytes) => (WireType::LengthDelimited, Some(bytes.len() as u64), &bytes[..]),
                Value::Fixed(kind, bytes) => (*kind, None, &bytes[..]),
            };
            encode_key(*number, kind, &mut out);
            varint.into_iter().for_each(|varint| encode_varint(varint, &mut out));
            out.extend(bytes);
        }
        out
    }

    fn numbers(&self, field: u32) -> impl Iterator<Item = u64> {
        self.0.iter().filter_map(move |(number, value)| match value {
            Value::Number(value) if *number == field => Some(*value),
            _ => None,
        })
    }

    fn number(&self, field: u32) -> Option<u64> {
        self.numbers(field).next()
    }

    fn set(&mut self, field: u32, values: impl IntoIterator<Item = u64>) {
        self.0.retain(|(number, _)| *number != field);
        self.0.extend(values.into_iter().map(|value| (field, Value::Number(value))));
    }

    fn bytes(&self, field: u32) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter_map(move |(number, value)| match value {
            Value::Bytes(bytes) if *number == field => Some(&bytes[..]),
            _ => None,
        })
    }

    fn messages(&self, field: u32) -> io::Result<Vec<Self>> {
        self.bytes(field).map(Self::parse).collect()
    }

    fn edit(&mut self, field: u32, mut change: impl FnMut(&mut Self) -> io::Result<()>) -> io::Result<()> {
        for (number, value) in &mut self.0 {
            if let (Value::Bytes(bytes), true) = (value, *number == field) {
                let mut inner = Self::parse(bytes)?;
                *bytes = change(&mut inner).map(|()| inner.to_bytes())?;
            }
        }
        Ok(())
    }

    /// It is in words of four bytes, as it lies in memory.
    fn address(&self, field: u32) -> Option<IpAddr> {
        let bytes: Vec<_> =
            self.numbers(field).flat_map(|word| word.to_le_bytes().into_iter().take(4)).collect();
        <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
            .ok()
    }

    /// It stays of its family.
    fn set_address(&mut self, field: u32, address: IpAddr) {
        let bytes = match address {
            IpAddr::V4(address) if self.numbers(field).count() == 1 => address.octets().to_vec(),
            IpAddr::V4(address) => address.to_ipv6_mapped().octets().into(),
            IpAddr::V6(address) => address.octets().into(),
        };
        self.set(field, bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word).into()));
    }
}
