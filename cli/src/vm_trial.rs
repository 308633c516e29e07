//! `dsec doctor --vm`: takes a real guest through all that a node asks of one, on a node of its own.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dsec_sdk::{ContainerArgs, ImageArgs, Sandbox};
use serde_json::json;

use crate::{embedded, output};

/// It has no programs, so the trial needs no download. The guest's agent writes and reads the file.
const IMAGE: &str = "empty";
const FILE: &str = "/trial";
const CONTENT: &[u8] = b"written before the snapshot";

#[derive(Default)]
struct Steps(Vec<(&'static str, Duration)>);

impl Steps {
    async fn time<T>(&mut self, step: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let start = Instant::now();
        let done = work.await.with_context(|| format!("cannot {step}"))?;
        self.0.push((step, start.elapsed()));
        Ok(done)
    }
}

pub async fn run(kernel: &Path, allow_emulation: bool, as_json: bool) -> Result<()> {
    let (_node, client) = embedded::Node::start_for_trial(kernel, allow_emulation).await?;
    client.import_image(ImageArgs::new(IMAGE), write_image).await?;
    let create = async || {
        let args = ContainerArgs::new(IMAGE).memory_limit_mb(128).cpu_cores_limit(1.0).disk_limit_mb(64);
        let vm = client.run_microvm(args).await?;
        vm.write_file(FILE, CONTENT, None).await?;
        Ok(vm)
    };

    let mut steps = Steps::default();
    steps.time("try KVM and boot a template", create()).await?.stop().await?;
    let vm = steps.time("create from the template", create()).await?;
    steps.time("snapshot", async { Ok(vm.pause().await?) }).await?;
    steps.time("restore", check(&vm)).await?;
    steps.time("fork", async { check(&vm.fork(1).await?[0]).await }).await?;

    let processor = if vm.info().await?.emulated { "emulated" } else { "KVM" };
    let rows = steps.0.into_iter().map(|(step, time)| (step, time.as_secs_f64()));
    if as_json {
        output::json(rows.map(|(step, time)| json!({ "step": step, "time_s": time, "processor": processor })))
    } else {
        let cells =
            |(step, time): (&str, f64)| [step.into(), format!("{:.0} ms", time * 1e3), processor.into()];
        output::table(["STEP", "TIME", "PROCESSOR"], rows.map(cells))
    }
}

async fn check(vm: &Sandbox) -> Result<()> {
    ensure!(vm.read_file(FILE).await? == CONTENT, "the guest's file has changed");
    Ok(())
}

fn write_image(to: &mut dyn std::io::Write) -> std::io::Result<()> {
    let (mut tar, mut header) = (tar::Builder::new(to), tar::Header::new_gnu());
    header.set_entry_type(tar::EntryType::Directory);
    header.set_mode(0o1777);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    tar.append_data(&mut header, "tmp", std::io::empty()).and_then(|()| tar.finish())
}
