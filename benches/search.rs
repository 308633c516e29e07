//! How soon a search among many ended sandboxes is answered, beside `grep` on the journal that holds them.
//!
//! To run so many would take minutes. So one real rollout runs, and its records are copied under other ids and labels.
//! A real node, `DSEC_BIN`, then starts on that journal.

use std::path::Path;
use std::process::{Child, Command as Program, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dsec_journal::{Budget, Folder, Record, Size};
use dsec_proto::SandboxId;
use dsec_proto::journal::Body;
use dsec_proto::message::Pair;
use dsec_sdk::{Client, Command, ContainerArgs, Search};
use rustix::process::{Pid, Signal, kill_process};

const SANDBOXES: u32 = 100_000;
const SANDBOXES_IN_JOB: u32 = 1000;
const COMMANDS: usize = 5;
const SHARDS: u16 = 2;
const ROUNDS: usize = 9;

struct Node(Child);

impl Drop for Node {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir_in("/var/tmp")?;
    let root = folder.path();
    let oldest = copy_rollout(root, run_rollout(root).await?)?;
    let (_node, client) = start(root).await?;

    let mut grep = Program::new("grep");
    grep.args(["--count", "--text", "--fixed-strings", "task-0000000"]).stdout(Stdio::null());
    grep.args((0..SHARDS).map(|shard| root.join(format!("journal/{SHARDS}-{shard}.log"))));
    let grep_ms = median_ms(async || grep.status().map(drop).context("run grep")).await?;
    let searches = [
        ("The newest 100", Search::new().limit(100), 100),
        ("The oldest, by a label of its own", Search::new().label("task", "task-0000000"), 1),
        ("The same, by the start of its id", Search::new().id_prefix(&oldest.to_string()[..12]), 1),
        ("A job of 1,000, by its label", Search::new().label("job", "job-0"), 1000),
        ("An image and an outcome that none has", Search::new().image("debian").outcome("timed_out"), 0),
        ("All of them, in pages", Search::new(), SANDBOXES as usize),
    ];
    println!(
        "| Among {SANDBOXES} ended sandboxes (measured) | Time | Of `grep`'s {grep_ms:.0} ms |\n|---|---|---|"
    );
    for (what, search, expected) in searches {
        let time_ms = median_ms(async || {
            let found = client.search(search.clone()).await?.len();
            ensure!(found == expected, "{what}: found {found} and not {expected}");
            Ok(())
        });
        let time_ms = time_ms.await?;
        println!("| {what} | {time_ms:.1} ms | {:.2}× |", time_ms / grep_ms);
    }
    Ok(())
}

async fn start(root: &Path) -> Result<(Node, Client)> {
    let (endpoint, config) = (format!("unix://{}/node.sock", root.display()), root.join("node.toml"));
    std::fs::write(&config, "journal.size_mb = 1024")?;
    let mut serve = Program::new(std::env::var("DSEC_BIN").context("DSEC_BIN")?);
    serve.args(["serve", "--listen", &endpoint, "--shards", &SHARDS.to_string(), "--root"]).arg(root);
    let mut node = Node(serve.arg("--config").arg(config).stderr(Stdio::null()).spawn()?);
    loop {
        if let Ok(client) = Client::connect(&endpoint, None).await {
            return Ok((node, client));
        }
        ensure!(node.0.try_wait()?.is_none(), "the node did not start");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn run_rollout(root: &Path) -> Result<SandboxId> {
    let (_node, client) = start(root).await?;
    let mut tar = std::fs::File::open(std::env::var("DSEC_TEST_ROOTFS").context("DSEC_TEST_ROOTFS")?)?;
    let args = dsec_sdk::ImageArgs::new("debian");
    client.import_image(args, move |to| std::io::copy(&mut tar, to).map(drop)).await?;
    let sandbox = client.run_container(ContainerArgs::new("debian")).await?;
    for number in 0..COMMANDS {
        sandbox.run(Command::shell(format!("ls / | tee /step-{number}"))).await?;
    }
    sandbox.stop().await?;
    Ok(sandbox.id().parse()?)
}

/// Gives the id of the oldest copy.
fn copy_rollout(root: &Path, original: SandboxId) -> Result<SandboxId> {
    let (folder, size) =
        (Folder::new(root, SHARDS), Size { record_bytes: u64::MAX, spilled_bytes: u64::MAX });
    let journals = folder.recover(Budget { size, retention: Duration::MAX })?;
    let records = journals[usize::from(original.shard(SHARDS))].index.records();
    let rollout = records.iter().map(Record::body).collect::<dsec_proto::Result<Vec<_>>>()?;
    let id = |number: u32, shard| {
        let mut random = [0; 10];
        fastrand::Rng::with_seed(number.into()).fill(&mut random);
        SandboxId::new(random, original.node(), shard)
    };
    for shard in 0..SHARDS {
        let mut copies = Vec::new();
        for number in (u32::from(shard)..SANDBOXES).step_by(SHARDS.into()) {
            for body in &rollout {
                copies.push(Record::new(renamed(body.clone(), id(number, shard).to_string(), number))?);
            }
        }
        folder.draft(shard, &copies).and_then(|_| folder.publish(shard))?;
    }
    Ok(id(0, 0))
}

fn renamed(mut body: Body, id: String, number: u32) -> Body {
    match &mut body {
        Body::Created(created) => {
            let (job, task) = (format!("job-{}", number / SANDBOXES_IN_JOB), format!("task-{number:07}"));
            created.info.labels = vec![Pair::new("job", job), Pair::new("task", task)];
            created.info.created_unix_s -= f64::from(SANDBOXES - number) / 100.0;
            created.info.id = id;
        }
        Body::Began(began) => began.command.sandbox = id,
        Body::Finished(finished) => finished.sandbox = id,
        Body::Changed(changed) => changed.sandbox = id,
        Body::Ended(ended) => ended.sandbox = id,
        other => unreachable!("a plain rollout has no {}", other.name()),
    }
    body
}

async fn median_ms(mut work: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        work().await?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[ROUNDS / 2].as_secs_f64() * 1e3)
}
