//! Any tar, on its way to an EROFS layer: as a root, as an OCI layer, or as a sandbox's changes.
//! A layer that is made must read back, which stacking another on it does.
#![no_main]

use dsec_image::{Config, ErrorKind, Store};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

const BLOCK_BYTES: usize = 512;
const PROJECT: &str = "default";

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let Some((way, tar)) = input.split_last() else { return };
    let tar = with_checksums(tar);
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::open(folder.path()).unwrap();
    let import = |tar: &[u8]| store.import(PROJECT, "image", tar, Config::default());
    let add = |below: &[_], tar: &[u8]| store.add_layer(PROJECT, "image", below, tar, Config::default());
    let outcome = match way % 3 {
        0 => import(&tar).and_then(|image| add(&image.layers, &base())),
        1 => import(&saved(&[&base(), &tar])),
        _ => add(&import(&base()).unwrap().layers, &tar),
    };
    if let Err(error) = outcome {
        assert_eq!(error.kind(), ErrorKind::BadArchive, "{error}");
    }
});

/// Otherwise nearly every change to a header would be refused for its checksum.
fn with_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.chunks_exact_mut(BLOCK_BYTES).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

/// What `docker save` would write.
fn saved(layers: &[&[u8]]) -> Vec<u8> {
    let names: Vec<_> = (0..layers.len()).map(|index| format!("{index}/layer.tar")).collect();
    let ids: Vec<_> =
        layers.iter().map(|tar| format!("sha256:{}", hex::encode(Sha256::digest(tar)))).collect();
    let config = serde_json::json!({ "os": "linux", "architecture": "amd64", "rootfs": { "diff_ids": ids } });
    let manifest = serde_json::json!([{ "Config": "config.json", "Layers": names }]);
    build(|tar| {
        append(tar, EntryType::Regular, "manifest.json", manifest.to_string().as_bytes());
        append(tar, EntryType::Regular, "config.json", config.to_string().as_bytes());
        names.iter().zip(layers).for_each(|(name, layer)| append(tar, EntryType::Regular, name, layer));
    })
}

fn base() -> Vec<u8> {
    build(|tar| {
        append(tar, EntryType::Directory, "d", b"");
        append(tar, EntryType::Regular, "d/a", b"old");
        link(tar, EntryType::Link, "b", "d/a");
        link(tar, EntryType::Symlink, "l", "d");
    })
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let with_records = |kind, path: &str, records: &[(&str, &[u8])], data: &[u8]| {
        build(|tar| {
            tar.append_pax_extensions(records.iter().copied()).unwrap();
            append(tar, kind, path, data);
        })
    };
    let sparse_map = [b"1\n4096\n3\n".as_slice(), &[0; BLOCK_BYTES - 9], b"end"].concat();
    let tars = [
        base(),
        build(|tar| {
            [".wh.b", "d/.wh..wh..opq", "l/x"]
                .iter()
                .for_each(|path| append(tar, EntryType::Regular, path, b""))
        }),
        build(|tar| append(tar, EntryType::Regular, &"long".repeat(30), b"x")),
        build(|tar| {
            [EntryType::Char, EntryType::Block, EntryType::Fifo]
                .into_iter()
                .for_each(|kind| append(tar, kind, "b", b""))
        }),
        build(|tar| append(tar, EntryType::GNUSparse, "s", b"")),
        build(|tar| link(tar, EntryType::Link, "c", "b")),
        with_records(
            EntryType::Regular,
            "p",
            &[("path", b"q/r"), ("uid", b"7"), ("mtime", b"1.5"), ("SCHILY.xattr.user.a", b"\0b")],
            b"x",
        ),
        with_records(
            EntryType::Directory,
            "e",
            &[
                ("SCHILY.xattr.trusted.overlay.redirect", b"/d"),
                ("SCHILY.xattr.trusted.overlay.opaque", b"y"),
            ],
            b"",
        ),
        with_records(
            EntryType::Directory,
            "d",
            &[("SCHILY.acl.access", b"user::rwx,user:7:r--,group::r--,mask::r--,other::---")],
            b"",
        ),
        with_records(
            EntryType::Regular,
            "s",
            &[
                ("GNU.sparse.major", b"1"),
                ("GNU.sparse.minor", b"0"),
                ("GNU.sparse.name", b"t"),
                ("GNU.sparse.realsize", b"4099"),
            ],
            &sparse_map,
        ),
    ];
    tars.into_iter().flat_map(|tar| (0..3).map(move |way| [tar.as_slice(), &[way]].concat()))
}

fn build(fill: impl FnOnce(&mut Builder<Vec<u8>>)) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    fill(&mut tar);
    tar.into_inner().unwrap()
}

fn header(kind: EntryType, size_bytes: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(size_bytes as u64);
    header
}

fn append(tar: &mut Builder<Vec<u8>>, kind: EntryType, path: &str, data: &[u8]) {
    tar.append_data(&mut header(kind, data.len()), path, data).unwrap();
}

fn link(tar: &mut Builder<Vec<u8>>, kind: EntryType, path: &str, target: &str) {
    tar.append_link(&mut header(kind, 0), path, target).unwrap();
}
