use std::io::Write;
use std::path::Path;
use std::time::Duration;

use dsec_archive::Placement;
use dsec_proto::limits::MAX_READ_FILE_BYTES;
use dsec_proto::message::{
    Annotate, Chunk, Destination, Done, Download, EndOfInput, Exec, Exit, ImageInfo, Inspect, NetworkRule,
    PackDiff, Pause, ReadFile, Resume, SetDeadline, SetNetworkRules, Started, Stop, Stopped, Stream, Upload,
    WriteFile,
};
use dsec_proto::{Call, Fault, Link};
use futures_lite::future;

use crate::client::pairs;
use crate::process::next_event;
use crate::reconnect::random_key;
use crate::{Client, Command, Event, Output, Paused, Process, Result, SandboxInfo, transfer};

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
        Ok(SandboxInfo::from_wire(self.client.ask(Inspect { sandbox: self.id.clone() }).await?))
    }

    /// Returns when the command's main process exits. Services that it started live on.
    pub async fn run(&self, Command { mut request, stdin }: Command) -> Result<Output> {
        request.sandbox.clone_from(&self.id);
        if request.key.is_none() {
            (request.key, request.key_is_transient) = (Some(random_key()?), true);
        } else if request.stdin {
            request.stdin_digest = Some(blake3::hash(&stdin).as_bytes().to_vec());
        }
        self.client.retry(|link, _| execute(link, request.clone(), &stdin)).await
    }

    /// Starts a command whose input is written, and whose output is read, while it runs.
    pub async fn start(&self, command: Command) -> Result<Process> {
        if command.request.stdin {
            return Err(
                Fault::invalid("a started command takes its input through Process::write_stdin").into()
            );
        }
        if command.request.key.is_some() {
            return Err(Fault::invalid("a started command takes no key, since it cannot be joined").into());
        }
        let request = Exec { sandbox: self.id.clone(), stdin: true, streamed: true, ..command.request };
        let call = self.client.call(request).await?;
        let Started { job, .. } = call.expect().await?;
        Ok(Process { sandbox: self.clone(), call, job })
    }

    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        let read = |link: Link, _| async move {
            let call =
                link.call(ReadFile { sandbox: self.id.clone(), path: path.into(), user: None }).await?;
            let mut content = Vec::new();
            while let Some(Chunk { data, .. }) = call.next_item().await? {
                append(&mut content, &data, MAX_READ_FILE_BYTES)?;
            }
            Ok(content)
        };
        self.client.retry(read).await
    }

    /// Makes missing parent folders. Without `mode`, a file that exists keeps its own.
    pub async fn write_file(&self, path: &str, content: &[u8], mode: Option<u32>) -> Result<()> {
        let write = |link: Link, _| async move {
            let request =
                WriteFile { sandbox: self.id.clone(), path: path.into(), mode, ..WriteFile::default() };
            let call = link.call(request).await?;
            future::or(feed(&call, content), async { Ok(call.expect::<Done>().await.map(drop)?) }).await
        };
        self.client.retry(write).await
    }

    /// As [`Self::write_file`], but only once for each `key` of the sandbox, as a [`Command::key`] runs once.
    pub async fn write_file_once(
        &self,
        key: &str,
        path: &str,
        content: &[u8],
        mode: Option<u32>,
    ) -> Result<()> {
        let request = self.keyed_write(key, Destination { path: path.into(), mode, is_archive: false });
        self.run(Command { request, stdin: content.to_vec() }).await.map(drop)
    }

    /// As [`Self::upload`], but only once for each `key` of the sandbox.
    pub async fn upload_once(&self, key: &str, local: &Path, path: &str) -> Result<()> {
        let mut request =
            self.keyed_write(key, Destination { path: path.into(), mode: None, is_archive: true });
        request.stdin_digest =
            Some(blake3::hash(transfer::fingerprint(local).await?.as_bytes()).as_bytes().to_vec());
        let upload = |link: Link, _| {
            let (request, source) = (request.clone(), local.to_owned());
            async move {
                let pack = move |out: &mut dyn Write| dsec_archive::pack(&source, out);
                Ok(transfer::send::<Exit>(&link.call(request).await?, local.display(), pack)
                    .await
                    .map(drop)?)
            }
        };
        self.client.retry(upload).await
    }

    /// Makes `path` a copy of the file or folder `local`.
    pub async fn upload(&self, local: &Path, path: &str) -> Result<()> {
        self.client.retry(|link, _| self.copy_in(link, local, path, false)).await
    }

    /// As [`Self::upload`], but if `path` is a folder already, copies into it as `cp` does.
    pub async fn upload_into(&self, local: &Path, path: &str) -> Result<()> {
        // A repeat could find the folder that the first try made, and copy into that.
        self.copy_in(self.client.link().await?, local, path, true).await
    }

    /// Makes `local` a copy of the file or folder `path`. Nothing is written outside `local`.
    pub async fn download(&self, path: &str, local: &Path) -> Result<()> {
        let download = |link: Link, _| async move {
            let call = link
                .call(Download { sandbox: self.id.clone(), path: path.into(), ..Download::default() })
                .await?;
            let destination = local.to_owned();
            let unpack = move |stream| dsec_archive::unpack(stream, &destination, Placement::At);
            Ok(transfer::receive(&call, local.display(), unpack).await?)
        };
        self.client.retry(download).await
    }

    /// Saves the sandbox's files as the image `name`, and gives that name. The sandbox carries on.
    /// With `paths` the image holds only those, for use as a workspace.
    pub async fn pack_diff(&self, name: &str, paths: Option<&[&str]>) -> Result<String> {
        let paths = paths.map(|paths| paths.iter().map(|&path| path.to_owned()).collect());
        let request =
            PackDiff { sandbox: self.id.clone(), name: name.to_owned(), paths, ..PackDiff::default() };
        Ok(self.client.ask::<ImageInfo>(request).await?.name)
    }

    /// Replaces all its network rules, and cuts the connections that the new ones do not allow.
    /// A rule that is not in force is named in [`SandboxInfo::warnings`].
    pub async fn set_network_rules(&self, rules: &[(&str, bool)]) -> Result<SandboxInfo> {
        let rules =
            rules.iter().map(|&(target, allow)| NetworkRule { target: target.into(), allow }).collect();
        self.client
            .ask(SetNetworkRules { sandbox: self.id.clone(), rules, address: None })
            .await
            .map(SandboxInfo::from_wire)
    }

    /// Replaces the text that is kept with it, which [`SandboxInfo::annotations`] shows.
    pub async fn annotate(&self, annotations: &[(&str, &str)]) -> Result<SandboxInfo> {
        let request = Annotate { sandbox: self.id.clone(), annotations: pairs(annotations) };
        self.client.ask(request).await.map(SandboxInfo::from_wire)
    }

    /// Has it stopped after so long, however busy it is then. That replaces any earlier deadline, and so does `None`.
    pub async fn stop_after(&self, time: Option<Duration>) -> Result<SandboxInfo> {
        self.set_deadline(time, false).await
    }

    /// The same for a pause.
    pub async fn pause_after(&self, time: Option<Duration>) -> Result<SandboxInfo> {
        self.set_deadline(time, true).await
    }

    async fn set_deadline(&self, time: Option<Duration>, pauses: bool) -> Result<SandboxInfo> {
        let in_s = time.map(|time| time.as_secs_f64());
        let request = SetDeadline { sandbox: self.id.clone(), in_s, pauses, unix_s: None };
        self.client.ask(request).await.map(SandboxInfo::from_wire)
    }

    /// Freezes its processes and reclaims its memory. Any command or other work in it resumes it.
    pub async fn pause(&self) -> Result<Paused> {
        self.client.ask(Pause { sandbox: self.id.clone() }).await.map(Paused::from_wire)
    }

    /// That it is not paused is no error.
    pub async fn resume(&self) -> Result<()> {
        self.client.ask::<Done>(Resume { sandbox: self.id.clone() }).await?;
        Ok(())
    }

    /// Returns once all its resources are freed. Stopping twice is no error.
    pub async fn stop(&self) -> Result<()> {
        self.client.ask::<Stopped>(Stop { sandbox: self.id.clone() }).await?;
        Ok(())
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    fn keyed_write(&self, key: &str, to: Destination) -> Exec {
        let (sandbox, key) = (self.id.clone(), Some(key.to_owned()));
        Exec { sandbox, key, destination: Some(to.into()), stdin: true, ..Exec::default() }
    }

    async fn copy_in(&self, link: Link, local: &Path, path: &str, into_folder: bool) -> Result<()> {
        let (sandbox, path) = (self.id.clone(), path.to_owned());
        let call = link.call(Upload { sandbox, path, into_folder, ..Upload::default() }).await?;
        let source = local.to_owned();
        transfer::send::<Done>(&call, local.display(), move |out| dsec_archive::pack(&source, out)).await?;
        Ok(())
    }
}

async fn execute(link: Link, request: Exec, stdin: &[u8]) -> Result<Output> {
    let (cap_bytes, has_input) = (request.output_cap_bytes()?, request.stdin);
    let call = link.call(request).await?;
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
    if has_input { future::or(feed(&call, stdin), output).await } else { output.await }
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
