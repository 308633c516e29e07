//! The Rust client against a real node. The command line's tests cover the calls that it makes.

use std::fs::File;
use std::process::{Child, Stdio};
use std::time::Duration;

use dsec_sdk::{
    Change, Client, Command, ContainerArgs, ErrorKind, Event, FnCallArgs, Follow, ImageArgs, JobEvent,
    Process, Sandbox, SessionArgs, Status, Step,
};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

struct Node {
    process: Child,
    folder: TempDir,
}

impl Node {
    async fn start() -> (Self, Client) {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let endpoint = format!("unix://{}/sock", folder.path().display());
        let mut serve = std::process::Command::new(env!("CARGO_BIN_EXE_dsec"));
        serve.args(["serve", "--shards=2", "--listen", &endpoint, "--root"]).arg(folder.path());
        serve.env("DSEC_LOG", "warn").env("DSEC_REGISTRY", "none").stdin(Stdio::null());
        let mut node = Self { process: serve.spawn().unwrap(), folder };
        while !node.folder.path().join("sock").exists() {
            assert_eq!(node.process.try_wait().unwrap(), None, "the node did not start");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        (node, Client::connect(&endpoint, None).await.unwrap())
    }

    fn kill_engine(&self) {
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.process.id())).unwrap();
        let is_engine =
            |pid: &&str| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("engine");
        let engine = children.split_whitespace().find(is_engine).unwrap().parse().unwrap();
        rustix::process::kill_process(Pid::from_raw(engine).unwrap(), Signal::KILL).unwrap();
    }

    /// A client whose connections each break after so many bytes from the node, the next from `limits` in turn.
    /// Dropping the set leaves it no node to reach.
    async fn faulty_client(&self, name: &str, limits: Vec<u64>) -> (Client, JoinSet<()>) {
        let (own, real) = (self.folder.path().join(format!("{name}.sock")), self.folder.path().join("sock"));
        let (listener, mut proxy) = (UnixListener::bind(&own).unwrap(), JoinSet::new());
        proxy.spawn(async move {
            for limit in limits.into_iter().chain([u64::MAX]) {
                let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
                let (from_node, mut to_node) = UnixStream::connect(&real).await.unwrap().into_split();
                let mut from_node = from_node.take(limit);
                tokio::select! {
                    _ = tokio::io::copy(&mut from_client, &mut to_node) => {}
                    _ = tokio::io::copy(&mut from_node, &mut to_client) => {}
                }
            }
        });
        (Client::connect(&format!("unix://{}", own.display()), None).await.unwrap(), proxy)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
            self.process.wait().unwrap();
        }
    }
}

/// A node with the image `debian`, if this host can run one.
async fn debian() -> Option<(Node, Client)> {
    let Some(rootfs) = std::env::var_os("DSEC_TEST_ROOTFS").filter(|_| rustix::process::geteuid().is_root())
    else {
        assert!(std::env::var_os("CI").is_none(), "CI must run this test");
        eprintln!("skipped: it needs root and DSEC_TEST_ROOTFS, as `make test` gives it");
        return None;
    };
    let (node, client) = Node::start().await;
    let copy = |out: &mut dyn std::io::Write| std::io::copy(&mut File::open(rootfs)?, out).map(drop);
    client.import_image(ImageArgs::new("debian").env("FROM", "image"), copy).await.unwrap();
    Some((node, client))
}

/// Larger than a call's window, so that input and output must flow at once.
fn many_bytes() -> Vec<u8> {
    (0..=255).cycle().take(3 << 20).collect()
}

/// One test, so that Debian is imported once.
#[tokio::test]
async fn the_client_against_a_node() {
    let Some((node, client)) = debian().await else { return };
    commands_files_and_errors(&client).await;
    function_calls(&client).await;
    let sandbox = client.run_container(ContainerArgs::new("debian")).await.unwrap();
    sessions(&sandbox).await;
    terminals(&sandbox).await;
    services(&sandbox).await;
    entries_and_watchers(&sandbox).await;
    keys_and_trajectories(&client).await;
    pauses_and_forks(&client).await;
    lost_connections(&node, &client).await;
    restarts(&node, &client).await;
    jobs_annotations_and_deadlines(&node, &sandbox).await;
}

async fn commands_files_and_errors(client: &Client) {
    let missing = client.run_container(ContainerArgs::new("nothing")).await.unwrap_err();
    assert_eq!((missing.kind(), missing.is_retryable()), (ErrorKind::ImageNotFound, false));

    let sandbox = client.run_container(ContainerArgs::new("debian").label("job", "a")).await.unwrap();
    let bytes = many_bytes();
    let output =
        sandbox.run(Command::shell("cat; echo $FROM >&2; exit 3").stdin(bytes.clone())).await.unwrap();
    assert_eq!(
        (output.exit.status, output.exit.code, &output.stderr[..]),
        (Status::Exited, 3, &b"image\n"[..])
    );
    assert!(output.stdout == bytes);

    let output = sandbox.run(Command::new(["seq", "9"]).max_output_bytes(4)).await.unwrap();
    assert_eq!((&*output.text(), output.exit.truncated), ("1\n9\n", true));
    let output =
        sandbox.run(Command::new(["sleep", "1000"]).timeout(Duration::from_millis(50))).await.unwrap();
    assert_eq!(output.exit.status, Status::TimedOut);

    sandbox.write_file("/new/file", &bytes, Some(0o600)).await.unwrap();
    assert!(sandbox.read_file("/new/file").await.unwrap() == bytes);
    assert_eq!(sandbox.read_file("/absent").await.unwrap_err().errno(), Some(2));

    assert_eq!(client.stop(&[("job", "a")]).await.unwrap(), 1);
    assert_eq!(sandbox.info().await.unwrap_err().kind(), ErrorKind::SandboxNotFound);
}

async fn sessions(sandbox: &Sandbox) {
    let session = sandbox.session(SessionArgs::new().cwd("/tmp").env("A", "1")).await.unwrap();
    let run = async |script| session.run(Command::shell(script)).await;
    assert!(run("B=2").await.unwrap().exit.succeeded());
    let output = run("echo $PWD $A $B").await.unwrap();
    assert_eq!((&*output.text(), output.exit.shell_replaced), ("/tmp 1 2\n", false));
    let merged = session.run(Command::shell("echo a >&2; echo b").merge_output(true)).await.unwrap();
    assert_eq!(merged.text(), "a\nb\n");
    let asked = session.interact(Command::shell("read -p '? ' C; echo $B $C; cat")).await.unwrap();
    assert_eq!((asked.exit.status, &*asked.text()), (Status::Waiting, "? "));
    assert_eq!(session.reply(dsec_sdk::Reply::line("3")).await.unwrap().text(), "2 3\n");
    assert!(session.reply(dsec_sdk::Reply::eof()).await.unwrap().exit.succeeded());
    let exit = run("exit 42").await.unwrap().exit;
    assert_eq!((exit.code, exit.shell_replaced), (42, true));
    session.close().await.unwrap();
    assert_eq!(run("true").await.unwrap_err().kind(), ErrorKind::SessionNotFound);
}

async fn terminals(sandbox: &Sandbox) {
    let command = Command::shell("stty size; read; stty size").terminal(24, 80);
    let process = sandbox.start(command).await.unwrap();
    read_until(&process, "24 80\r\n").await;
    process.resize(50, 132).await.unwrap();
    process.write_stdin(b"\r").await.unwrap();
    read_until(&process, "50 132\r\n").await;
}

async fn services(sandbox: &Sandbox) {
    let refused = sandbox.connect(8000).await.unwrap_err();
    assert_eq!((refused.kind(), refused.errno()), (ErrorKind::Service, Some(111)));

    let echo = "
import socket
server = socket.create_server(('127.0.0.1', 8000))
print('ready', flush=True)
peer, _ = server.accept()
while data := peer.recv(65536):
    peer.sendall(data)
peer.sendall(b'bye')
";
    let server = sandbox.start(Command::new(["python3", "-c", echo])).await.unwrap();
    read_until(&server, "ready\n").await;
    let (mut reader, mut writer) = tokio::io::split(sandbox.connect(8000).await.unwrap());
    let (bytes, mut echoed) = (many_bytes(), Vec::new());
    let send = async { writer.write_all(&bytes).await.and(writer.shutdown().await) };
    tokio::try_join!(send, reader.read_to_end(&mut echoed)).unwrap();
    assert!(echoed.strip_suffix(b"bye") == Some(&bytes[..]));
    assert_eq!(writer.write(b"late").await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
}

async fn function_calls(client: &Client) {
    let bytes = many_bytes();
    let args = FnCallArgs::new("debian", "bash", "cat; cp in/a out; : >empty; echo $FROM >&2; exit 3")
        .stdin(bytes.clone())
        .file("in/a", bytes.clone());
    let args = ["out", "empty", "absent"].into_iter().fold(args, FnCallArgs::fetch_file);
    let output = client.run_fncall(args).await.unwrap();
    let run = output.run.unwrap();
    assert_eq!((output.compile.is_none(), run.exit.code, &run.stderr[..]), (true, 3, &b"image\n"[..]));
    assert!(run.stdout == bytes);
    assert!(output.files == [("empty".to_owned(), Vec::new()), ("out".to_owned(), bytes)].into());

    let flood = "import os, time\nwhile os.fork(): pass\ntime.sleep(1000)";
    let output = client.run_fncall(FnCallArgs::new("debian", "python", flood).pids_limit(16)).await.unwrap();
    assert!(output.run.unwrap().exit.pids_limit_reached);

    let unknown = client.run_fncall(FnCallArgs::new("debian", "cobol", "")).await.unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::InvalidArgument);
}

async fn keys_and_trajectories(client: &Client) {
    let create = || client.run_container(ContainerArgs::new("debian").key("rollout"));
    let sandbox = create().await.unwrap();
    assert_eq!(create().await.unwrap().id(), sandbox.id());

    let count = |input| Command::shell("cat >>/runs; cat /runs").stdin(input).key("count");
    for _ in 0..2 {
        assert_eq!(sandbox.run(count("a")).await.unwrap().text(), "a");
    }
    assert_eq!(sandbox.run(count("b")).await.unwrap_err().kind(), ErrorKind::KeyConflict);
    let started = sandbox.start(Command::new(["true"]).key("started")).await;
    assert_eq!(started.unwrap_err().kind(), ErrorKind::InvalidArgument);

    let session = async || sandbox.session(SessionArgs::new().key("shell")).await.unwrap();
    session().await.run(Command::shell("A=kept")).await.unwrap();
    assert_eq!(session().await.run(Command::shell("echo $A")).await.unwrap().text(), "kept\n");

    sandbox.stop().await.unwrap();
    let ended = client.sandbox(sandbox.id());
    assert_eq!(ended.run(count("a")).await.unwrap().text(), "a");
    let steps = steps_of(&ended).await;
    let summary: Vec<_> = steps.iter().map(|step| (step.key.as_deref(), &step.stdout[..])).collect();
    assert_eq!(summary, [(Some("count"), &b"a"[..]), (None, b""), (None, b"kept\n")]);
}

async fn pauses_and_forks(client: &Client) {
    let (labels, ttl) = ([("job", "paused")], Duration::from_secs(777));
    let args = ContainerArgs::new("debian").label("job", "paused").ttl_paused_stop(ttl);
    let sandbox = client.run_container(args.latency_sensitive(true).worker(true)).await.unwrap();
    let copy = sandbox.fork(1).await.unwrap()[0].info().await.unwrap();
    assert_eq!((copy.ttl_paused_stop, copy.latency_sensitive, copy.worker), (ttl, true, false));

    assert_eq!(sandbox.pause().await.unwrap().count, 1);
    assert_eq!(client.pause(&labels).await.unwrap().count, 2);
    sandbox.resume().await.unwrap();
    let usage = client.usage(&labels).await.unwrap();
    let mut states: Vec<_> = usage.iter().map(|usage| &usage.sandbox.state).collect();
    states.sort();
    assert_eq!(states, ["paused", "running"]);
    client.stop(&labels).await.unwrap();
}

async fn lost_connections(node: &Node, steady: &Client) {
    // Enough for the node's greeting, and not for an answer.
    const GREETING: u64 = 70;
    let (client, _proxy) = node.faulty_client("create", vec![GREETING; 3]).await;
    let sandbox = client.run_container(ContainerArgs::new("debian").label("job", "lost")).await.unwrap();
    let (client, _proxy) = node.faulty_client("fork", vec![1500]).await;
    client.sandbox(sandbox.id()).fork(8).await.unwrap();
    assert_eq!(steady.list(&[("job", "lost")]).await.unwrap().len(), 9);

    let (client, _proxy) = node.faulty_client("run", vec![GREETING, 1 << 20]).await;
    let command = Command::shell("echo ran >>/runs; tee /large; cat /runs >&2").stdin(many_bytes());
    let output = client.sandbox(sandbox.id()).run(command).await.unwrap();
    assert!(output.stdout == many_bytes());
    assert_eq!(output.stderr, b"ran\n");

    let (client, _proxy) = node.faulty_client("download", vec![1 << 20]).await;
    let local = node.folder.path().join("large");
    client.sandbox(sandbox.id()).download("/large", &local).await.unwrap();
    assert!(std::fs::read(local).unwrap() == many_bytes());

    sandbox.run(Command::new(["cat", "/large"])).await.unwrap();
    let (client, proxy) = node.faulty_client("trajectory", vec![4 << 20]).await;
    let steps = steps_of(&client.sandbox(sandbox.id())).await;
    let summary: Vec<_> = steps.iter().map(|step| (step.number, step.stdout == many_bytes())).collect();
    assert_eq!(summary, [(1, true), (2, true)]);

    drop(proxy);
    let error = client.reconnect_timeout(Duration::from_millis(50)).images().await.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Unavailable, true));

    let (client, _proxy) = node.faulty_client("impatient", vec![GREETING]).await;
    let client = client.reconnect_timeout(Duration::ZERO);
    assert_eq!(client.images().await.unwrap_err().kind(), ErrorKind::Unavailable);
    client.images().await.unwrap();

    let (client, _proxy) = node.faulty_client("hopeless", vec![GREETING; 100]).await;
    assert_eq!(client.images().await.unwrap_err().kind(), ErrorKind::Unavailable);
    steady.stop(&[("job", "lost")]).await.unwrap();
}

async fn restarts(node: &Node, client: &Client) {
    let sandbox = client.run_container(ContainerArgs::new("debian")).await.unwrap();
    let mut commands = JoinSet::new();
    for _ in 0..4 {
        let (sandbox, script) =
            (sandbox.clone(), "echo >>/runs; until [ -e /go ]; do sleep 0.02; done; wc -l </runs");
        commands.spawn(async move { sandbox.run(Command::shell(script)).await });
    }
    let watch = "touch /runs; until [ $(wc -l </runs) = 4 ]; do sleep 0.02; done; echo all; sleep 1000";
    let watcher = sandbox.start(Command::shell(watch)).await.unwrap();
    read_until(&watcher, "all\n").await;

    node.kill_engine();
    assert_eq!(watcher.next_event().await.unwrap_err().kind(), ErrorKind::Unavailable);
    sandbox.write_file("/go", b"", None).await.unwrap();
    for output in commands.join_all().await {
        assert_eq!(output.unwrap().text(), "4\n");
    }
}

async fn entries_and_watchers(sandbox: &Sandbox) {
    sandbox.make_folder("/watched").await.unwrap();
    assert_eq!(sandbox.make_folder("/watched").await.unwrap_err().kind(), ErrorKind::File);
    let watcher = sandbox.watch("/watched", true).await.unwrap();
    sandbox.write_file("/loose", b"four", None).await.unwrap();
    sandbox.move_file("/loose", "/watched/inner/file").await.unwrap();
    let events = watcher.events(true).await.unwrap();
    let made: Vec<_> = events.iter().filter(|it| it.change == Change::Created).map(|it| &it.name).collect();
    assert_eq!(made, ["inner", "inner/file"]);
    let listed = sandbox.list_files("/watched", 2).await.unwrap();
    assert_eq!(
        listed.iter().map(|it| &it.path).collect::<Vec<_>>(),
        ["/watched/inner", "/watched/inner/file"]
    );
    assert_eq!(sandbox.stat("/watched/inner/file").await.unwrap().size_bytes, 4);
    watcher.close().await.unwrap();
    assert_eq!(watcher.events(false).await.unwrap_err().kind(), ErrorKind::SessionNotFound);
}

/// A new engine has all three.
async fn jobs_annotations_and_deadlines(node: &Node, sandbox: &Sandbox) {
    let job = sandbox.spawn(Command::shell("echo asks; read word; echo $word; exit 3")).await.unwrap();
    sandbox.annotate(&[("episode", "7")]).await.unwrap();
    let deadline = sandbox.stop_after(Some(Duration::from_secs(1000))).await.unwrap().deadline;

    node.kill_engine();
    job.write_stdin(b"answers\n").await.unwrap();
    assert_eq!(job.wait().await.unwrap().code, 3);
    let (mut stream, mut output) =
        (job.follow(Follow { offset: Some(0), ..Follow::default() }).await.unwrap(), Vec::new());
    while let JobEvent::Output(piece) = stream.next_event().await.unwrap() {
        output.extend(piece.data);
    }
    assert_eq!(output, b"asks\nanswers\n");
    let info = sandbox.info().await.unwrap();
    assert!(deadline.is_some());
    assert_eq!((&*info.annotations["episode"], info.deadline), ("7", deadline));

    sandbox.stop_after(Some(Duration::from_millis(50))).await.unwrap();
    let cut_short = sandbox.run(Command::shell("sleep 1000")).await;
    assert_eq!(cut_short.unwrap_err().kind(), ErrorKind::SandboxNotFound);
}

async fn steps_of(sandbox: &Sandbox) -> Vec<Step> {
    let (mut trajectory, mut steps) = (sandbox.trajectory(), Vec::new());
    while let Some(step) = trajectory.next_step().await.unwrap() {
        steps.push(step);
    }
    steps
}

async fn read_until(process: &Process, end: &str) {
    let mut seen = Vec::new();
    while !seen.ends_with(end.as_bytes()) {
        match process.next_event().await.unwrap() {
            Event::Stdout(bytes) => seen.extend(bytes),
            other => panic!("{other:?} after {:?}", String::from_utf8_lossy(&seen)),
        }
    }
}
