//! The shard's driver, with the real state machine, admission and journal, on the stand-in backend. It needs no root.

use std::os::unix::net::UnixListener;
use std::time::Duration;

use dsec_sdk::{Client, Command, ContainerArgs, ErrorKind, Sandbox};
use futures_util::future::try_join_all;
use tempfile::TempDir;

async fn node(max_sandboxes: u32) -> (Client, TempDir) {
    let root = tempfile::tempdir().unwrap();
    let socket = root.path().join("sock");
    dsec_engine::stand_in::serve(root.path(), UnixListener::bind(&socket).unwrap(), 1, max_sandboxes)
        .unwrap();
    (Client::connect(&format!("unix://{}", socket.display()), None).await.unwrap(), root)
}

fn any() -> ContainerArgs {
    ContainerArgs::new("any")
}

async fn output(sandbox: &Sandbox, command: Command) -> String {
    String::from_utf8(sandbox.run(command).await.unwrap().stdout).unwrap()
}

async fn count(sandbox: &Sandbox) -> String {
    output(sandbox, Command::shell("count")).await
}

#[tokio::test]
async fn a_keyed_command_runs_once_and_outlives_its_sandbox() {
    let (client, _root) = node(1).await;
    let sandbox = client.run_container(any()).await.unwrap();
    // Both the command and its output are too long for a record.
    let long = "x".repeat(100_000);
    let keyed = || Command::shell(&long).key("once");
    let outputs = futures_util::future::join_all((0..8).map(|_| output(&sandbox, keyed()))).await;
    assert!(outputs.iter().all(|output| *output == long));
    assert_eq!(count(&sandbox).await, "2");
    let other = sandbox.run(Command::shell("other").key("once")).await;
    assert_eq!(other.unwrap_err().kind(), ErrorKind::KeyConflict);

    sandbox.stop().await.unwrap();
    assert_eq!(output(&sandbox, keyed()).await, long);
    assert_eq!(sandbox.run(Command::shell("new")).await.unwrap_err().kind(), ErrorKind::SandboxNotFound);
}

#[tokio::test]
async fn a_backend_is_chosen_by_name() {
    let (client, _root) = node(1).await;
    let sandbox = client.run_sandbox("container", any()).await.unwrap();
    assert_eq!(sandbox.info().await.unwrap().backend, "container");
    assert_eq!(client.run_sandbox("microvm", any()).await.unwrap_err().kind(), ErrorKind::Unsupported);
    let unknown = client.run_sandbox("docker", any()).await.unwrap_err();
    assert!(unknown.to_string().contains("one of container, microvm, fullvm"), "{unknown}");
}

#[tokio::test]
async fn racing_creates_with_one_key_make_one_sandbox() {
    let (client, _root) = node(1).await;
    let made = try_join_all((0..8).map(|_| client.run_container(any().key("one")))).await.unwrap();
    assert!(made.iter().all(|sandbox| sandbox.id() == made[0].id()));
    let other = client.run_container(any().key("one").pids_limit(9)).await;
    assert_eq!(other.unwrap_err().kind(), ErrorKind::KeyConflict);
}

#[tokio::test]
async fn whatever_ends_a_create_or_a_sandbox_gives_its_permit_back() {
    let (client, _root) = node(1).await;
    for (image, kind) in [("missing", ErrorKind::ImageNotFound), ("broken", ErrorKind::Unavailable)] {
        assert_eq!(client.run_container(ContainerArgs::new(image)).await.unwrap_err().kind(), kind);
    }
    let doomed = client.run_container(any()).await.unwrap();
    let queued = client.run_container(any().timeout(Duration::from_millis(20))).await;
    assert_eq!(queued.unwrap_err().kind(), ErrorKind::Overloaded);
    assert_eq!(doomed.run(Command::shell("die")).await.unwrap_err().kind(), ErrorKind::SandboxLost);

    client.run_container(any().ttl_running_stop(Duration::from_millis(500))).await.unwrap();
    client.run_container(any()).await.unwrap().stop().await.unwrap();
}

#[tokio::test]
async fn forks_start_from_their_original_and_are_made_all_or_none() {
    let (client, _root) = node(3).await;
    let original = client.run_container(any().label("a", "b").memory_limit_mb(77)).await.unwrap();
    assert_eq!(count(&original).await, "1");
    original.pause().await.unwrap();
    for fork in original.fork(2).await.unwrap() {
        let info = fork.info().await.unwrap();
        assert_eq!((info.image.as_str(), info.memory_limit_mb), ("any", 77));
        assert_eq!(count(&fork).await, "2");
        fork.stop().await.unwrap();
    }
    // Two are admitted, three wait, and the rest find the queue full.
    assert_eq!(original.fork(8).await.unwrap_err().kind(), ErrorKind::Overloaded);
    assert_eq!(original.fork(2).await.unwrap().len(), 2);
}

#[tokio::test]
async fn rules_too_long_for_the_journal_are_refused() {
    let (client, _root) = node(1).await;
    let sandbox = client.run_container(any()).await.unwrap();
    let padded = format!("pypi{}", " ".repeat(2 << 20));
    let refused = sandbox.set_network_rules(&[(&padded, false)]).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidArgument, "{refused}");
    assert_eq!(count(&sandbox).await, "1");
}

#[tokio::test]
async fn a_call_wakes_a_paused_sandbox_and_a_stop_ends_a_running_command() {
    let (client, _root) = node(1).await;
    let sandbox = client.run_container(any()).await.unwrap();
    sandbox.pause().await.unwrap();
    assert_eq!(sandbox.info().await.unwrap().state, "paused");
    assert_eq!(count(&sandbox).await, "1");
    assert_eq!(sandbox.info().await.unwrap().state, "running");

    let stop = async {
        while sandbox.info().await.unwrap().running_calls == 0 {}
        sandbox.stop().await.unwrap();
    };
    let (waited, ()) = tokio::join!(sandbox.run(Command::shell("wait")), stop);
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::SandboxNotFound);
}
