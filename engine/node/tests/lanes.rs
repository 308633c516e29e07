//! One connection to many shards, on the stand-in backend.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use dsec_proto::frame::{self, Frame};
use dsec_proto::limits::MAX_CALLS;
use dsec_proto::message::{Chunk, Credit, Exec, Hello, Inspect};
use dsec_proto::{Body, Code, Fault, SandboxId};
use dsec_sdk::{Client, Command, ContainerArgs, Sandbox};
use futures_util::future::try_join_all;
use tempfile::TempDir;

const SHARDS: u16 = 16;

async fn node() -> (Client, TempDir) {
    let root = tempfile::tempdir().unwrap();
    let socket = root.path().join("sock");
    dsec_engine::stand_in::serve(root.path(), UnixListener::bind(&socket).unwrap(), SHARDS, 100).unwrap();
    (Client::connect(&format!("unix://{}", socket.display()), None).await.unwrap(), root)
}

fn shard_of(sandbox: &Sandbox) -> usize {
    sandbox.id().parse::<SandboxId>().unwrap().shard(SHARDS).into()
}

async fn burst(client: &Client, count: usize) -> Vec<Sandbox> {
    try_join_all((0..count).map(|_| client.run_container(ContainerArgs::new("any")))).await.unwrap()
}

/// A second connection, with no client on it, and a sandbox of another shard than that connection's.
struct Wire {
    socket: UnixStream,
    decoder: frame::Decoder,
    sandbox: Sandbox,
    _root: TempDir,
}

impl Wire {
    async fn new() -> Self {
        let (client, root) = node().await;
        let (sandbox, socket) =
            (burst(&client, 1).await.remove(0), UnixStream::connect(root.path().join("sock")));
        let mut wire =
            Self { socket: socket.unwrap(), decoder: frame::Decoder::default(), sandbox, _root: root };
        wire.send(0, false, Hello { min_version: 1, max_version: 1, token: None, window_bytes: 0 });
        assert_eq!(wire.receive().unwrap().body.name(), "Welcome");
        wire
    }

    fn send(&mut self, call: u64, last: bool, body: impl Into<Body>) {
        let mut bytes = Vec::new();
        frame::encode(&Frame::<Body>::new(call, last, body), &mut bytes).unwrap();
        // The node may have hung up.
        let _ = self.socket.write_all(&bytes);
    }

    fn receive(&mut self) -> Option<Frame<Body>> {
        loop {
            if let Some((frame, _)) = self.decoder.next(usize::MAX).unwrap() {
                return Some(frame);
            }
            let mut bytes = [0; 4096];
            let length = self.socket.read(&mut bytes).ok().filter(|length| *length > 0)?;
            self.decoder.feed(&bytes[..length]);
        }
    }

    fn fault(&mut self) -> (u64, Code) {
        let Frame { call, body, .. } = self.receive().unwrap();
        (call, Fault::try_from(body).unwrap().code)
    }

    fn wait(&self) -> Exec {
        Exec { sandbox: self.sandbox.id().into(), script: Some("wait".into()), ..Exec::default() }
    }

    async fn until_running(&self, calls: u32) {
        while self.sandbox.info().await.unwrap().running_calls != calls {}
    }
}

#[tokio::test]
async fn a_burst_spreads_evenly_and_long_answers_of_all_shards_come_whole() {
    let (client, _root) = node().await;
    let (sandboxes, mut counts) = (burst(&client, 48).await, [0; SHARDS as usize]);
    sandboxes.iter().for_each(|sandbox| counts[shard_of(sandbox)] += 1);
    assert_eq!(counts, [3; SHARDS as usize]);

    // Each fills the pipes, in both directions.
    let script = |sandbox: &Sandbox| sandbox.id().repeat(20_000);
    let outputs = try_join_all(sandboxes.iter().map(|it| it.run(Command::shell(script(it))))).await.unwrap();
    assert!(
        sandboxes.iter().zip(outputs).all(|(sandbox, output)| output.stdout == script(sandbox).as_bytes())
    );
}

#[tokio::test]
async fn a_cancel_and_a_hang_up_reach_another_shards_command() {
    let mut wire = Wire::new().await;
    wire.send(1, false, wire.wait());
    wire.send(2, false, wire.wait());
    wire.until_running(2).await;
    wire.send(1, true, Fault::new(Code::Cancelled, "no longer wanted"));
    wire.until_running(1).await;

    // A frame for a call that has ended opens no new one.
    wire.send(1, false, Credit { bytes: 1 });
    wire.send(3, false, Inspect { sandbox: wire.sandbox.id().into() });
    assert_eq!(wire.receive().map(|frame| (frame.call, frame.body.name())), Some((3, "SandboxInfo")));

    wire.socket.shutdown(std::net::Shutdown::Both).unwrap();
    wire.until_running(0).await;
}

#[tokio::test]
async fn breaking_the_protocol_on_another_shard_ends_the_connection() {
    let mut wire = Wire::new().await;
    wire.send(1, false, wire.wait());
    (0..3).for_each(|_| wire.send(1, false, Chunk { data: vec![0; 1 << 20], ..Chunk::default() }));
    assert_eq!(wire.fault(), (0, Code::Protocol));
    assert_eq!(wire.receive(), None);
}

#[tokio::test]
async fn the_limit_of_calls_holds_for_all_shards_together() {
    let mut wire = Wire::new().await;
    // Each waits for its key's first command, and so is cheap.
    let joined = Exec { key: Some("one".into()), ..wire.wait() };
    (1..=MAX_CALLS as u64).for_each(|call| wire.send(call, false, joined.clone()));
    wire.send(u64::MAX, false, Inspect { sandbox: "of the connection's own shard".into() });
    assert_eq!(wire.fault(), (u64::MAX, Code::Overloaded));
}
