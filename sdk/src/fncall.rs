//! Function calls: one program, in a container that nothing has used.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::limits::{MAX_FNCALL_DATA_BYTES, MAX_FNCALL_FILES};
use dsec_proto::link::Received;
use dsec_proto::message::{EndOfInput, FnCall, Part, PartKind, Stream, output_cap_bytes};
use dsec_proto::{Body, Call, Fault, Link};
use futures_lite::future;

use crate::sandbox::append;
use crate::{Client, Exit, Output, Result};

/// What is not set takes the node's default. Clones share their input and files, so a retry copies little.
#[derive(Clone, Debug)]
#[must_use]
pub struct FnCallArgs {
    request: FnCall,
    stdin: Option<Arc<Vec<u8>>>,
    files: BTreeMap<String, Arc<Vec<u8>>>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FnCallOutput {
    /// `None` if the language has no such step.
    pub compile: Option<Output>,
    /// `None` if compiling failed.
    pub run: Option<Output>,
    /// Those of the paths to fetch that were regular files at the end.
    pub files: BTreeMap<String, Vec<u8>>,
}

impl FnCallArgs {
    pub fn new(image: impl Into<String>, language: impl Into<String>, code: impl Into<String>) -> Self {
        let (image, language, code) = (image.into(), language.into(), code.into());
        Self {
            request: FnCall { image, language, code, ..FnCall::default() },
            stdin: None,
            files: BTreeMap::new(),
        }
    }

    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.request.image = image.into();
        self
    }

    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = Some(Arc::new(bytes.into()));
        self
    }

    /// A file to put in the work folder.
    pub fn file(mut self, path: impl Into<String>, content: impl Into<Vec<u8>>) -> Self {
        self.files.insert(path.into(), Arc::new(content.into()));
        self
    }

    /// A file of the work folder to send back.
    pub fn fetch_file(mut self, path: impl Into<String>) -> Self {
        self.request.fetch_files.push(path.into());
        self
    }

    /// How long the call may wait to start, which counts against neither of the other timeouts.
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.request.queue_timeout_s = Some(timeout.as_secs_f64());
        self
    }

    pub fn compile_timeout(mut self, timeout: Duration) -> Self {
        self.request.compile_timeout_s = Some(timeout.as_secs_f64());
        self
    }

    pub fn run_timeout(mut self, timeout: Duration) -> Self {
        self.request.run_timeout_s = Some(timeout.as_secs_f64());
        self
    }

    pub fn compile_memory_limit_mb(mut self, limit: u32) -> Self {
        self.request.compile_memory_limit_mb = Some(limit.into());
        self
    }

    pub fn memory_limit_mb(mut self, limit: u32) -> Self {
        self.request.memory_limit_mb = Some(limit.into());
        self
    }

    pub fn cpu_cores_limit(mut self, limit: f64) -> Self {
        self.request.cpu_cores_limit = Some(limit);
        self
    }

    pub fn pids_limit(mut self, limit: u32) -> Self {
        self.request.pids_limit = Some(limit.into());
        self
    }

    /// Its run gets them, once it has compiled. It shares them with other calls.
    pub fn gpus(mut self, count: u32) -> Self {
        self.request.gpus = count;
        self
    }

    /// Its run has its GPUs alone, as timing needs.
    pub fn gpu_exclusive(mut self, is_exclusive: bool) -> Self {
        self.request.gpu_exclusive = is_exclusive;
        self
    }

    /// How much of each output stream is kept, half from each end.
    pub fn max_output_bytes(mut self, bytes: u32) -> Self {
        self.request.max_output_bytes = Some(bytes.into());
        self
    }
}

impl Client {
    /// Compiles and runs a program. It leaves nothing behind, so a call that failed is safe to repeat.
    ///
    /// One that fails beside others on a GPU is run again alone, since they may have taken its memory or its time.
    pub async fn run_fncall(&self, args: FnCallArgs) -> Result<FnCallOutput> {
        let output = self.retry(|link, _| attempt(link, &args)).await?;
        if !output.run.as_ref().is_some_and(|run| run.exit.shared_gpu && !run.exit.succeeded()) {
            return Ok(output);
        }
        let alone = args.gpu_exclusive(true);
        self.retry(|link, _| attempt(link, &alone)).await
    }
}

async fn attempt(link: Link, FnCallArgs { request, stdin, files }: &FnCallArgs) -> Result<FnCallOutput> {
    let cap_bytes = output_cap_bytes(request.max_output_bytes)?;
    let call = link.call(request.clone()).await?;
    let feed = async {
        if let Some(bytes) = stdin {
            call.send(Part { kind: PartKind::Stdin, path: None }).await?;
            call.send_bytes(Stream::Data, bytes).await?;
        }
        for (path, bytes) in files {
            call.send(Part { kind: PartKind::File, path: Some(path.clone()) }).await?;
            call.send_bytes(Stream::Data, bytes).await?;
        }
        call.send(EndOfInput {}).await?;
        future::pending().await
    };
    future::or(feed, answer(&call, cap_bytes, &request.fetch_files)).await
}

/// Nothing that comes out of a sandbox is trusted, so each part is held to its order and its limit.
async fn answer(call: &Call, cap_bytes: usize, wanted: &[String]) -> Result<FnCallOutput> {
    let mut output = FnCallOutput { compile: None, run: None, files: BTreeMap::new() };
    let (mut file, mut room_bytes) = (None, MAX_FNCALL_DATA_BYTES);
    loop {
        let may_step = output.run.is_none() && output.files.is_empty();
        match call.receive().await? {
            Received::More(Body::Part(part)) => match *part {
                Part { kind: PartKind::Compile, .. } if may_step && output.compile.is_none() => {
                    output.compile = Some(step(call, cap_bytes).await?);
                }
                Part { kind: PartKind::Run, .. } if may_step => {
                    output.run = Some(step(call, cap_bytes).await?)
                }
                Part { kind: PartKind::File, path: Some(path) }
                    if output.files.len() < MAX_FNCALL_FILES && wanted.contains(&path) =>
                {
                    output.files.insert(path.clone(), Vec::new());
                    file = Some(path);
                }
                _ => {
                    return Err(Fault::protocol("the node sent a part that the call has no place for").into());
                }
            },
            Received::More(Body::Chunk(chunk)) => {
                let content = file.as_ref().and_then(|path| output.files.get_mut(path));
                let content =
                    content.ok_or_else(|| Fault::protocol("the node sent bytes outside any part"))?;
                room_bytes = room_bytes.checked_sub(chunk.data.len()).ok_or_else(|| {
                    Fault::protocol(format!("the node sent more than {MAX_FNCALL_DATA_BYTES} bytes of files"))
                })?;
                content.extend_from_slice(&chunk.data);
            }
            Received::Last(Body::Done(_)) => break,
            Received::More(other) | Received::Last(other) => return Err(other.unexpected().into()),
        }
    }
    if output.run.is_none() && output.compile.as_ref().is_none_or(|compile| compile.exit.succeeded()) {
        return Err(Fault::protocol("the node ended the call without running the program").into());
    }
    Ok(output)
}

async fn step(call: &Call, cap_bytes: usize) -> Result<Output> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    loop {
        match call.receive().await? {
            Received::More(Body::Chunk(chunk)) => {
                let kept = if chunk.stream == Stream::Stderr { &mut stderr } else { &mut stdout };
                append(kept, &chunk.data, cap_bytes)?;
            }
            Received::More(Body::Exit(exit)) => {
                return Ok(Output { exit: Exit::from_wire(&exit)?, stdout, stderr });
            }
            Received::More(other) | Received::Last(other) => return Err(other.unexpected().into()),
        }
    }
}
