//! The Rust client against a real node. The command line's tests cover the calls that it makes.

use std::fs::File;
use std::process::{Child, Command as Process, Stdio};
use std::time::Duration;

use dsec_sdk::{Client, Command, ContainerArgs, ErrorKind, ImageArgs, Status};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

struct Node {
    process: Child,
    folder: TempDir,
}

impl Node {
    async fn start() -> (Self, Client) {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let endpoint = format!("unix://{}/sock", folder.path().display());
        let mut serve = Process::new(env!("CARGO_BIN_EXE_dsec"));
        serve.args(["serve", "--shards=2", "--listen", &endpoint, "--root"]).arg(folder.path());
        serve.env("DSEC_LOG", "warn").env("DSEC_REGISTRY", "none").stdin(Stdio::null());
        let mut node = Self { process: serve.spawn().unwrap(), folder };
        while !node.folder.path().join("sock").exists() {
            assert_eq!(node.process.try_wait().unwrap(), None, "the node did not start");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        (node, Client::connect(&endpoint, None).await.unwrap())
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

#[tokio::test]
async fn commands_files_and_errors() {
    let Some(rootfs) = std::env::var_os("DSEC_TEST_ROOTFS").filter(|_| rustix::process::geteuid().is_root())
    else {
        assert!(std::env::var_os("CI").is_none(), "CI must run this test");
        return eprintln!("skipped: it needs root and DSEC_TEST_ROOTFS, as `make test` gives it");
    };
    let (_node, client) = Node::start().await;
    let copy = |out: &mut dyn std::io::Write| std::io::copy(&mut File::open(rootfs)?, out).map(drop);
    client.import_image(ImageArgs::new("debian").env("FROM", "image"), copy).await.unwrap();
    let missing = client.run_container(ContainerArgs::new("nothing")).await.unwrap_err();
    assert_eq!((missing.kind(), missing.is_retryable()), (ErrorKind::ImageNotFound, false));

    let sandbox = client.run_container(ContainerArgs::new("debian").label("job", "a")).await.unwrap();
    // Larger than a call's window, so that input and output must flow at once.
    let bytes: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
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
