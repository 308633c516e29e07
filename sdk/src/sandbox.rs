use std::path::Path;

use dsec_archive::Placement;
use dsec_proto::limits::MAX_READ_FILE_BYTES;
use dsec_proto::message::{
    Chunk, Done, Download, EndOfInput, Exec, ImageInfo, Inspect, PackDiff, ReadFile, Started, Stop, Stopped,
    Stream, Upload, WriteFile,
};
use dsec_proto::{Call, Fault, Link};
use futures_lite::future;

use crate::process::next_event;
use crate::{Client, Command, Event, Output, Process, Result, SandboxInfo, transfer};

/// A handle. Dropping it leaves the sandbox running until its time to live runs out.
#[derive(Clone, Debug)]
pub struct Sandbox {
    client: Client,
    id: String,
}

impl Sandbox {
    pub(crate) fn new(client: Client, id: String) -> Self {
        Self { client, id }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub async fn info(&self) -> Result<SandboxInfo> {
        Ok(SandboxInfo::from_wire(self.link().ask(Inspect { sandbox: self.id.clone() }).await?))
    }

    /// Returns when the command's main process exits. Services that it started live on.
    pub async fn run(&self, command: Command) -> Result<Output> {
        let (cap_bytes, has_input) = (command.request.output_cap_bytes()?, command.request.stdin);
        let call = self.link().call(Exec { sandbox: self.id.clone(), ..command.request }).await?;
        let output = async {
            let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
            loop {
                match next_event(&call).await? {
                    Event::Stdout(bytes) => append(&mut stdout, &bytes, cap_bytes)?,
                    Event::Stderr(bytes) => append(&mut stderr, &bytes, cap_bytes)?,
                    Event::Exit(exit) => return Ok(Output { exit, stdout, stderr }),
                }
            }
        };
        if has_input { future::or(feed(&call, &command.stdin), output).await } else { output.await }
    }

    /// Starts a command whose input is written, and whose output is read, while it runs.
    pub async fn start(&self, command: Command) -> Result<Process> {
        if command.request.stdin {
            return Err(
                Fault::invalid("a started command takes its input through Process::write_stdin").into()
            );
        }
        let request = Exec { sandbox: self.id.clone(), stdin: true, streamed: true, ..command.request };
        let call = self.link().call(request).await?;
        let Started { job } = call.expect().await?;
        Ok(Process { sandbox: self.clone(), call, job })
    }

    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        let call =
            self.link().call(ReadFile { sandbox: self.id.clone(), path: path.into(), user: None }).await?;
        let mut content = Vec::new();
        while let Some(Chunk { data, .. }) = call.next_item().await? {
            append(&mut content, &data, MAX_READ_FILE_BYTES)?;
        }
        Ok(content)
    }

    /// Makes missing parent folders. Without `mode`, a file that exists keeps its own.
    pub async fn write_file(&self, path: &str, content: &[u8], mode: Option<u32>) -> Result<()> {
        let call = self
            .link()
            .call(WriteFile { sandbox: self.id.clone(), path: path.into(), user: None, mode })
            .await?;
        future::or(feed(&call, content), async { Ok(call.expect::<Done>().await.map(drop)?) }).await
    }

    /// Makes `path` a copy of the file or folder `local`.
    pub async fn upload(&self, local: &Path, path: &str) -> Result<()> {
        self.copy_in(local, path, false).await
    }

    /// As [`Self::upload`], but if `path` is a folder already, copies into it as `cp` does.
    pub async fn upload_into(&self, local: &Path, path: &str) -> Result<()> {
        self.copy_in(local, path, true).await
    }

    /// Makes `local` a copy of the file or folder `path`. Nothing is written outside `local`.
    pub async fn download(&self, path: &str, local: &Path) -> Result<()> {
        let call =
            self.link().call(Download { sandbox: self.id.clone(), path: path.into(), user: None }).await?;
        let destination = local.to_owned();
        let unpack = move |stream| dsec_archive::unpack(stream, &destination, Placement::At);
        Ok(transfer::receive(&call, local.display(), unpack).await?)
    }

    /// Saves the sandbox's files as the image `name`, and gives that name. The sandbox carries on.
    /// With `paths` the image holds only those, for use as a workspace.
    pub async fn pack_diff(&self, name: &str, paths: Option<&[&str]>) -> Result<String> {
        let paths = paths.map(|paths| paths.iter().map(|&path| path.to_owned()).collect());
        let request = PackDiff { sandbox: self.id.clone(), name: name.to_owned(), paths, config: None };
        Ok(self.link().ask::<ImageInfo>(request).await?.name)
    }

    /// Returns once all its resources are freed. Stopping twice is no error.
    pub async fn stop(&self) -> Result<()> {
        self.link().ask::<Stopped>(Stop { sandbox: self.id.clone() }).await?;
        Ok(())
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn link(&self) -> &Link {
        self.client.link()
    }

    async fn copy_in(&self, local: &Path, path: &str, into_folder: bool) -> Result<()> {
        let call = self
            .link()
            .call(Upload {
                sandbox: self.id.clone(),
                path: path.into(),
                user: None,
                into_folder,
                keep_owners: false,
            })
            .await?;
        let source = local.to_owned();
        transfer::send::<Done>(&call, local.display(), move |out| dsec_archive::pack(&source, out)).await?;
        Ok(())
    }
}

/// Sends all of a call's input. It resolves only if that fails.
async fn feed<T>(call: &Call, input: &[u8]) -> Result<T> {
    call.send_bytes(Stream::Data, input).await?;
    call.send(EndOfInput {}).await?;
    future::pending().await
}

/// The agent keeps to the limit, but nothing that comes out of a sandbox is trusted to.
pub(crate) fn append(kept: &mut Vec<u8>, bytes: &[u8], limit_bytes: usize) -> Result<()> {
    if kept.len() + bytes.len() > limit_bytes {
        return Err(
            Fault::protocol(format!("the sandbox sent more than the limit of {limit_bytes} bytes")).into()
        );
    }
    kept.extend_from_slice(bytes);
    Ok(())
}
