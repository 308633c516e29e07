//! The requests that a sandbox's agent sends for a bound folder. Nothing beside that folder may be read or changed.
#![no_main]

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use dsec_docker::share::Server;
use dsec_proto::fuse::{op, u64_at};

const SECRET: &[u8] = b"only the user may see this";
const REPLY_HEADER_BYTES: usize = 16;

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let above = tempfile::tempdir().unwrap();
    let (bound, beside) = (above.path().join("bound"), above.path().join("beside"));
    fs::create_dir(&bound).unwrap();
    fs::write(&beside, SECRET).unwrap();
    symlink("..", bound.join("up")).unwrap();
    symlink("../beside", bound.join("link")).unwrap();
    let before = facts(&beside);
    play(&mut Server::new(bound, false), input);
    assert_eq!((facts(&beside), above.path().read_dir().unwrap().count()), (before, 2));
});

/// Each request is its opcode, which of the numbers in earlier replies is its node, and its body's length and body.
fn play(server: &mut Server, mut input: &[u8]) {
    let mut numbers = vec![1_u64];
    while let Some((&[opcode, node, length], rest)) = input.split_first_chunk() {
        let (opcode, node) = (u32::from(opcode), numbers[usize::from(node) % numbers.len()]);
        let mut body = rest[..rest.len().min(length.into())].to_vec();
        input = &rest[body.len()..];
        // A handle or a second node comes first, and cannot be guessed either.
        if let Some(first) = body.first_chunk_mut::<8>().filter(|first| first[7] == 0xff) {
            *first = numbers[usize::from(first[0]) % numbers.len()].to_le_bytes();
        }
        // Whatever is wrong with the server, this stays inside its own folder, and fills no disk.
        if opcode == op::FALLOCATE || opcode == op::SYMLINK {
            continue;
        }
        let header = [u64::from(opcode) << 32, input.len() as u64, node, 0, 0].map(u64::to_le_bytes);
        for reply in server.answer(Some(&[header.as_flattened(), &body].concat())) {
            assert!(!reply.windows(SECRET.len()).any(|window| window == SECRET));
            numbers.extend(u64_at(&reply, REPLY_HEADER_BYTES));
        }
    }
}

fn facts(path: &Path) -> (Vec<u8>, u32, u64, i64, i64) {
    let found = path.metadata().unwrap();
    (fs::read(path).unwrap(), found.mode(), found.nlink(), found.ctime(), found.ctime_nsec())
}

fn seeds() -> Vec<Vec<u8>> {
    let request = |opcode: u32, node, body: &[u8]| {
        [&[opcode.try_into().unwrap(), node, body.len().try_into().unwrap()], body].concat()
    };
    let at_handle = [&b"\x02\0\0\0\0\0\0\xff"[..], &[0; 8], &[64, 0, 0, 0], &[0; 84]].concat();
    let use_file = [(op::OPEN, &[2; 8][..]), (op::READ, &at_handle), (op::WRITE, &at_handle)];
    let use_file = use_file.map(|(opcode, body)| request(opcode, 1, body)).concat();
    vec![
        [request(op::LOOKUP, 0, b"link\0"), use_file.clone()].concat(),
        [request(op::LOOKUP, 0, b"up\0"), request(op::LOOKUP, 1, b"beside\0")].concat(),
        [request(op::MKNOD, 0, b"\xa4\x81\0\0\0\0\0\0\0\0\0\0\0\0\0\0new\0"), use_file].concat(),
        request(op::RENAME, 0, b"\0\0\0\0\0\0\0\xfflink\0moved\0"),
    ]
}
