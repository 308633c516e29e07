//! Released programs send the frames in `version-1.hex`, so they must always decode to these messages.
//! Never regenerate the file. When a table gains a field, give it its default here.

use dsec_proto::frame::Frame;
use dsec_proto::message::*;

use crate::support::{decode, encoded};

fn messages() -> Vec<Body> {
    let pairs = |name| vec![Pair::new(name, "value")];
    let some = |text: &str| Some(text.to_owned());
    let (sandbox, path) = (|| "sandbox".to_owned(), || "/path".to_owned());
    let codes = [
        Code::Internal,
        Code::InvalidArgument,
        Code::Unsupported,
        Code::Protocol,
        Code::Unauthenticated,
        Code::Unavailable,
        Code::Overloaded,
        Code::Cancelled,
        Code::DiskFull,
        Code::ImageNotFound,
        Code::BadImage,
        Code::SandboxNotFound,
        Code::SandboxLost,
        Code::UnknownUser,
        Code::File,
    ];
    let faults = codes.map(|code| Fault { retryable: true, errno: 2, ..Fault::new(code, "why") }.into());
    let chunks = [Stream::Data, Stream::Stdout, Stream::Stderr]
        .map(|stream| Chunk { stream, data: vec![0, 255] }.into());
    let exits = [Status::Exited, Status::Signaled, Status::TimedOut, Status::OutOfMemory].map(|status| {
        Exit {
            status,
            exit_code: 1,
            duration_s: 2.5,
            stdout_dropped_bytes: 3,
            stderr_dropped_bytes: 4,
            ..Exit::default()
        }
        .into()
    });
    let others = [
        Hello { min_version: 1, max_version: 2, token: some("token"), ..Hello::default() }.into(),
        Welcome { version: 1 }.into(),
        Credit { bytes: 1 }.into(),
        Done {}.into(),
        EndOfInput {}.into(),
        Create {
            image: "image".into(),
            timeout_s: Some(1.5),
            memory_limit_mb: Some(2),
            cpu_cores_limit: Some(3.5),
            pids_limit: Some(4),
            disk_limit_mb: Some(5),
            ttl_running_stop_s: Some(6.5),
            user: some("user"),
            workdir: some("/workdir"),
            env: pairs("env"),
            labels: pairs("label"),
            network_rules: vec![NetworkRule { target: "pypi".into(), allow: true }],
            ..Create::default()
        }
        .into(),
        SandboxInfo {
            id: sandbox(),
            project: "project".into(),
            backend: "container".into(),
            image: "image".into(),
            state: "running".into(),
            labels: pairs("label"),
            created_unix_s: 1.5,
            memory_limit_mb: 2,
            cpu_cores_limit: 3.5,
            pids_limit: 4,
            disk_limit_mb: 5,
            ttl_running_stop_s: 6.5,
            running_calls: 7,
            warnings: vec!["warning".into()],
            ..SandboxInfo::default()
        }
        .into(),
        Inspect { sandbox: sandbox() }.into(),
        Stop { sandbox: sandbox() }.into(),
        List { labels: pairs("label") }.into(),
        StopMatching { labels: pairs("label") }.into(),
        Stopped { count: 1 }.into(),
        Exec {
            sandbox: sandbox(),
            argv: Some(vec!["ls".into(), "-l".into()]),
            env: pairs("env"),
            cwd: some("/cwd"),
            user: some("user"),
            timeout_s: Some(1.5),
            stdin: true,
            max_output_bytes: Some(2),
            ..Exec::default()
        }
        .into(),
        Exec { sandbox: sandbox(), script: some("true"), streamed: true, ..Exec::default() }.into(),
        Started { job: 1, ..Started::default() }.into(),
        Signal { sandbox: sandbox(), job: 1, number: 2, ..Signal::default() }.into(),
        ReadFile { sandbox: sandbox(), path: path(), user: some("user") }.into(),
        WriteFile {
            sandbox: sandbox(),
            path: path(),
            user: some("user"),
            mode: Some(0o640),
            ..WriteFile::default()
        }
        .into(),
        Download {
            sandbox: sandbox(),
            path: path(),
            user: some("user"),
            keep_all: false,
            ..Download::default()
        }
        .into(),
        Upload {
            sandbox: sandbox(),
            path: path(),
            user: some("user"),
            into_folder: true,
            ..Upload::default()
        }
        .into(),
        ImportImage {
            name: "image".into(),
            env: pairs("env"),
            workdir: some("/workdir"),
            user: some("user"),
        }
        .into(),
        ListImages {}.into(),
        RemoveImage { name: "image".into() }.into(),
        ImageInfo {
            name: "image".into(),
            layers: vec!["digest".into()],
            size_bytes: 1,
            stored_bytes: 2,
            created_unix_s: 3,
            ..ImageInfo::default()
        }
        .into(),
    ];
    [&others[..], &chunks, &exits, &faults].concat()
}

#[test]
fn version_1_frames_decode_as_they_always_did() {
    let lines: Vec<_> = include_str!("version-1.hex").lines().collect();
    assert_eq!(lines.len(), messages().len());
    for ((call, line), body) in (0..).zip(lines).zip(messages()) {
        let (name, hex) = line.split_once(' ').unwrap();
        let bytes: Vec<_> =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
        assert_eq!(decode([&bytes[..]]), Ok(vec![Frame::new(call, call % 2 == 1, body)]), "{name}");
    }
}

#[test]
fn a_message_from_a_newer_version_is_unsupported_and_not_malformed() {
    // The frames of two empty messages differ only in the byte that gives their type.
    let (mut bytes, other) = (encoded(1, false, Done {}), encoded(1, false, EndOfInput {}));
    let kind = bytes.iter().zip(other).position(|(ours, theirs)| *ours != theirs).unwrap();
    bytes[kind] = u8::MAX;
    assert_eq!(decode([&bytes[..]]).unwrap()[0].body.unexpected().code, Code::Unsupported);
}
