//! Commands that outlive the client that starts them.

use dsec_proto::link::Received;
use dsec_proto::message::{
    Done, Exec, FollowJob, JobOptions, ListJobs, Resize, Signal, StartJob, Started, TerminalSize, WriteJob,
};
pub use dsec_proto::message::{JobInfo, JobOutput};
use dsec_proto::{Body, Call, Code, Fault, Link};

use crate::reconnect::{Losses, random_key};
use crate::{Command, Exit, Result, Sandbox};

/// Of input, in one call.
const MAX_WRITE_BYTES: usize = 256 * 1024;

/// A handle. Its sandbox keeps its latest MiB of output while it runs, and for two minutes after.
#[derive(Clone, Debug)]
pub struct Job {
    sandbox: Sandbox,
    number: u64,
}

/// What to get of a job. By default, that is all that it writes from now until its end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Follow {
    /// Counts the bytes of both streams.
    pub offset: Option<u64>,
    /// Stop at what has been written by now.
    pub so_far: bool,
    pub without_output: bool,
    /// Keep no sandbox awake, and never hold the job back. Output that is no longer kept is then skipped.
    pub is_passive: bool,
}

/// A job's output. If the connection is lost, it goes on where it was. Dropping it leaves the job running.
#[derive(Debug)]
pub struct JobStream {
    job: Job,
    call: Call,
    info: JobInfo,
    /// With the offset of what comes next.
    request: FollowJob,
}

#[derive(Clone, Debug)]
pub enum JobEvent {
    Output(JobOutput),
    /// The last event. It has an `exit` if the job has ended.
    End(JobInfo),
}

impl Sandbox {
    /// Starts a job, whose input stays open for [`Job::write_stdin`].
    pub async fn spawn(&self, Command { request, stdin }: Command) -> Result<Job> {
        let (has_all_input, command) = (request.stdin, Exec { stdin: true, ..request });
        let job = self.job(self.spawn_job(command, JobOptions::default()).await?.number);
        if has_all_input {
            job.write_stdin(&stdin).await?;
            job.close_stdin().await?;
        }
        Ok(job)
    }

    /// Those that run, or have lately ended.
    pub async fn jobs(&self) -> Result<Vec<JobInfo>> {
        self.client().collect(ListJobs { sandbox: self.id().to_owned() }, |job| job).await
    }

    /// A handle, without asking the node.
    pub fn job(&self, number: u64) -> Job {
        Job { sandbox: self.clone(), number }
    }

    #[doc(hidden)]
    pub async fn spawn_job(&self, command: Exec, options: JobOptions) -> Result<JobInfo> {
        self.client().ask(StartJob { command: self.as_job(command, options)?.into() }).await
    }

    /// Starts a job that is a step of the trajectory, and follows it from its start.
    #[doc(hidden)]
    pub async fn run_job(&self, command: Exec, options: JobOptions) -> Result<JobStream> {
        let command = &self.as_job(command, options)?;
        let start = |link: Link, _| async move {
            let call = link.call(command.clone()).await?;
            Ok((call.expect::<Started>().await?, call))
        };
        let (Started { job: number, pid }, call) = self.client().retry(start).await?;
        let job = self.job(number);
        let request = job.request(Follow { offset: Some(0), ..Follow::default() });
        Ok(JobStream { job, call, info: JobInfo { number, pid, ..JobInfo::default() }, request })
    }

    fn as_job(&self, command: Exec, options: JobOptions) -> Result<Exec> {
        let job = Some(JobOptions { attempt: random_key()?, ..options }.into());
        Ok(Exec { sandbox: self.id().to_owned(), streamed: true, job, ..command })
    }
}

impl Job {
    pub fn number(&self) -> u64 {
        self.number
    }

    pub async fn follow(&self, how: Follow) -> Result<JobStream> {
        let request = self.request(how);
        let (info, call) = self.open(&request).await?;
        let request =
            FollowJob { job: info.number, offset: request.offset.or(Some(info.end_offset)), ..request };
        Ok(JobStream { job: self.sandbox.job(info.number), call, info, request })
    }

    pub async fn wait(&self) -> Result<Exit> {
        let mut stream = self.follow(Follow { without_output: true, ..Follow::default() }).await?;
        Exit::from_wire(
            stream.end().await?.exit.as_deref().ok_or_else(|| Fault::protocol("a job has no exit"))?,
        )
    }

    /// Returns once it first waits for something, or has run for 0.3 s, so that nothing races what it does at once.
    pub async fn give_head_start(&self) -> Result<()> {
        let look = self.request(Follow { so_far: true, without_output: true, ..Follow::default() });
        self.open(&FollowJob { after_head_start: true, ..look }).await.map(drop)
    }

    /// Waits while the job is not reading.
    pub async fn write_stdin(&self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(MAX_WRITE_BYTES) {
            self.write(piece, false).await?;
        }
        Ok(())
    }

    pub async fn close_stdin(&self) -> Result<()> {
        self.write(&[], true).await
    }

    /// For one that has a [terminal](crate::Command::terminal).
    pub async fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let size = Box::new(TerminalSize { rows, columns });
        let request = Resize { sandbox: self.sandbox.id().to_owned(), job: self.number, size };
        self.sandbox.client().ask::<Done>(request).await.map(drop)
    }

    /// Signals its process group. `SIGKILL` goes to everything that it started.
    pub async fn signal(&self, number: i32) -> Result<()> {
        self.send_signal(number, false).await
    }

    /// Signals its first process, and no other.
    pub async fn signal_alone(&self, number: i32) -> Result<()> {
        self.send_signal(number, true).await
    }

    /// It is never repeated, since a program can count its signals.
    async fn send_signal(&self, number: i32, alone: bool) -> Result<()> {
        let request = Signal { sandbox: self.sandbox.id().to_owned(), job: self.number, number, alone };
        Ok(self.sandbox.client().call(request).await?.expect::<Done>().await.map(drop)?)
    }

    async fn write(&self, data: &[u8], closes: bool) -> Result<()> {
        let (sandbox, attempt) = (self.sandbox.id().to_owned(), random_key()?);
        let request = WriteJob { sandbox, job: self.number, data: data.to_vec(), closes, attempt };
        self.sandbox.client().ask::<Done>(request).await.map(drop)
    }

    fn request(&self, Follow { offset, so_far, without_output, is_passive }: Follow) -> FollowJob {
        let sandbox = self.sandbox.id().to_owned();
        let (job, until_end) = (self.number, !so_far);
        FollowJob { sandbox, job, offset, until_end, without_output, is_passive, after_head_start: false }
    }

    async fn open(&self, request: &FollowJob) -> Result<(JobInfo, Call)> {
        let open = |link: Link, _| async move {
            let call = link.call(request.clone()).await?;
            Ok((call.expect().await?, call))
        };
        self.sandbox.client().retry(open).await
    }
}

impl JobStream {
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// As it was when the stream began.
    pub fn info(&self) -> &JobInfo {
        &self.info
    }

    /// If this is cancelled, nothing is lost.
    pub async fn next_event(&mut self) -> Result<JobEvent> {
        let mut losses = Losses::default();
        let received = loop {
            match self.call.receive().await {
                Ok(received) => break received,
                Err(fault) => losses.count(self.job.sandbox.client(), fault.into())?,
            }
            self.call = self.job.open(&self.request).await?.1;
        };
        let expected = self.request.offset.unwrap_or_default();
        let output = match received {
            Received::More(Body::JobOutput(output)) => *output,
            Received::More(Body::Chunk(chunk)) => {
                JobOutput { stream: chunk.stream, data: chunk.data, offset: expected, unix_s: 0.0 }
            }
            Received::Last(Body::Exit(exit)) => {
                return Ok(JobEvent::End(JobInfo { exit: Some(exit), ..self.info.clone() }));
            }
            Received::Last(Body::JobInfo(info)) => {
                let has_all =
                    self.request.without_output || !self.request.until_end || expected >= info.end_offset;
                return self.check_whole(has_all).map(|()| JobEvent::End(*info));
            }
            Received::More(other) | Received::Last(other) => return Err(other.unexpected().into()),
        };
        self.check_whole(output.offset == expected)?;
        self.request.offset = Some(output.offset.saturating_add(output.data.len() as u64));
        Ok(JobEvent::Output(output))
    }

    /// Skips its output.
    pub async fn end(&mut self) -> Result<JobInfo> {
        loop {
            if let JobEvent::End(info) = self.next_event().await? {
                return Ok(info);
            }
        }
    }

    fn check_whole(&self, is_whole: bool) -> Result<()> {
        if is_whole || self.request.is_passive {
            return Ok(());
        }
        Err(Fault::new(Code::ResultExpired, "the sandbox no longer has that part of the job's output").into())
    }
}
