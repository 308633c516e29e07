//! The records of a PAX extended header, for those who write tars entry by entry.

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
