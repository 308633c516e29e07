//! The records of a PAX extended header, for those who write tars entry by entry.

const HEX_XATTR: &str = "DSEC.xattr.";

pub fn push_record(records: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    // The length counts its own digits.
    let digits = |number: usize| number.ilog10() as usize + 1;
    let rest = key.len() + value.len() + " =\n".len();
    let length = rest + digits(rest + digits(rest));
    records.extend([length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
}

pub fn push_mtime(records: &mut Vec<u8>, unix_ns: i128) {
    const BILLION: i128 = 1_000_000_000;
    let sign = if unix_ns < 0 { "-" } else { "" };
    let seconds = format!("{sign}{}.{:09}", unix_ns.abs() / BILLION, unix_ns.abs() % BILLION);
    push_record(records, b"mtime", seconds.as_bytes());
}

/// A key cannot hold `=`, so that and `%` are escaped as GNU tar does.
pub fn push_xattr(records: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    let escaped = name.iter().flat_map(|byte| match byte {
        b'=' => b"%3D",
        b'%' => b"%25",
        _ => std::slice::from_ref(byte),
    });
    let key: Vec<u8> = b"SCHILY.xattr.".iter().chain(escaped).copied().collect();
    push_record(records, &key, value);
}

/// The name in a key that [`push_xattr`] has written.
pub(crate) fn xattr_name(key: &[u8]) -> Option<Vec<u8>> {
    let name = str::from_utf8(key.strip_prefix(b"SCHILY.xattr.")?).ok()?;
    Some(name.replace("%3D", "=").replace("%25", "%").into())
}

/// For a stream that only dsec reads.
pub(crate) fn push_hex_xattr(records: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    push_record(
        records,
        format!("{HEX_XATTR}{}", hex::encode(name)).as_bytes(),
        hex::encode(value).as_bytes(),
    );
}

pub(crate) fn hex_xattr(key: &[u8], value: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    hex::decode(key.strip_prefix(HEX_XATTR.as_bytes())?).ok().zip(hex::decode(value).ok())
}
