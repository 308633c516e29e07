//! The public API: the tables of `api.fbs` as owned structs, under their names in the schema.

use std::time::Duration;

use crate::generated::dsec as tables;
use crate::schema::{protocol, schema};
use crate::{Result, limits};

pub use tables::{
    Action, AttachmentT as Attachment, Backend, Blame, BodyT as Body, Change, ChangedFileT as ChangedFile,
    Code, Condition, CursorT as Cursor, DependencyT as Dependency, DestinationT as Destination, Difference,
    GroupT as Group, HealthCheckT as HealthCheck, ImageConfigT as ImageConfig, JobOptionsT as JobOptions,
    KeyChoiceT as KeyChoice, KeyLockT as KeyLock, MainProcessT as MainProcess, MarkKind, MetricKind,
    MountPointT as MountPoint, NeighbourT as Neighbour, NetworkRuleT as NetworkRule, Outcome, PairT as Pair,
    PartKind, PrivateNetworkT as PrivateNetwork, ProjectUseT as ProjectUse, ProtectedPathT as ProtectedPath,
    Protection, Pull, QuotaT as Quota, RefusalKind, RefusalT as Refusal, ResourceLimitT as ResourceLimit,
    SampleT as Sample, ServiceT as Service, Share, Status, StoreQuotaT as StoreQuota, Stream,
    SystemOptionsT as SystemOptions, TerminalSizeT as TerminalSize,
};

schema! {
    Frame, FrameArgs, body_type;
    own:
        Hello = HelloT, Welcome = WelcomeT, Credit = CreditT, Done = DoneT, Fault = FaultT, Chunk = ChunkT,
        EndOfInput = EndOfInputT, Create = CreateT, SandboxInfo = SandboxInfoT, Inspect = InspectT,
        Stop = StopT, List = ListT, StopMatching = StopMatchingT, Stopped = StoppedT, Exec = ExecT,
        Started = StartedT, Signal = SignalT, Exit = ExitT, ReadFile = ReadFileT, WriteFile = WriteFileT,
        Download = DownloadT, Upload = UploadT, ImportImage = ImportImageT, ListImages = ListImagesT,
        RemoveImage = RemoveImageT, ImageInfo = ImageInfoT, FindImage = FindImageT, TagImage = TagImageT,
        PruneImages = PruneImagesT, StopWithCaller = StopWithCallerT,
        PackDiff = PackDiffT, CollectGarbage = CollectGarbageT, Collected = CollectedT, Resize = ResizeT,
        OpenSession = OpenSessionT, Session = SessionT, CloseSession = CloseSessionT, Connect = ConnectT,
        Connected = ConnectedT, FnCall = FnCallT, Part = PartT, Pause = PauseT,
        PauseMatching = PauseMatchingT, Resume = ResumeT, Paused = PausedT, ReadTrajectory = ReadTrajectoryT,
        Step = StepT, Measure = MeasureT, Metric = MetricT, ListUsage = ListUsageT, Usage = UsageT,
        SetNetworkRules = SetNetworkRulesT, Fork = ForkT, Boot = BootT, Screenshot = ScreenshotT,
        TypeText = TypeTextT, PressKeys = PressKeysT, MovePointer = MovePointerT, ReadConsole = ReadConsoleT,
        ConsoleOutput = ConsoleOutputT, WriteConsole = WriteConsoleT, ListNodes = ListNodesT, Drain = DrainT,
        NodeStatus = NodeStatusT, Project = ProjectT, SetProject = SetProjectT,
        RemoveProject = RemoveProjectT, ListProjects = ListProjectsT, CreateToken = CreateTokenT,
        Token = TokenT, ListTokens = ListTokensT, RevokeToken = RevokeTokenT, Poll = PollT, Claim = ClaimT,
        Book = BookT, Booked = BookedT, AwaitCharge = AwaitChargeT, Charge = ChargeT,
        KeyBatch = KeyBatchT, KeyReply = KeyReplyT, Revised = RevisedT, PeekScreen = PeekScreenT,
        RevisedWork = RevisedWorkT,
        Placed = PlacedT, Locate = LocateT, Located = LocatedT, RemoveFile = RemoveFileT,
        AwaitMain = AwaitMainT, StopMain = StopMainT, MainState = MainStateT, ReadLogs = ReadLogsT,
        SetDeadline = SetDeadlineT, Annotate = AnnotateT, StartJob = StartJobT, JobInfo = JobInfoT,
        ListJobs = ListJobsT, FollowJob = FollowJobT, JobOutput = JobOutputT, WriteJob = WriteJobT,
        StatFile = StatFileT, FileInfo = FileInfoT, MakeFolder = MakeFolderT, MoveFile = MoveFileT,
        OpenWatcher = OpenWatcherT, Watcher = WatcherT, ReadWatcher = ReadWatcherT, FileEvent = FileEventT,
        CloseWatcher = CloseWatcherT, ServeMount = ServeMountT, SetNames = SetNamesT, Plug = PlugT,
        Unplug = UnplugT, ReadUsage = ReadUsageT, TakeCheckpoint = TakeCheckpointT, Checkpoint = CheckpointT,
        Rollback = RollbackT, FindCheckpoint = FindCheckpointT, RemoveCheckpoint = RemoveCheckpointT,
        ListCheckpoints = ListCheckpointsT, Mark = MarkT, MoveOutcome = MoveOutcomeT, Hold = HoldT,
        MoveOut = MoveOutT, MoveIn = MoveInT, HistoryPart = HistoryPartT, ReadMarks = ReadMarksT,
        Search = SearchT, Summary = SummaryT, Summarize = SummarizeT, ListChanges = ListChangesT,
        ChangedFiles = ChangedFilesT;
}
protocol!(with commands, crate::revision::wrap_work, crate::revision::unwrap_work);

impl Body {
    /// The sandbox that a request addresses, which is all that routing needs to know of it.
    pub fn sandbox(&self) -> Option<&str> {
        Some(match self {
            Body::Inspect(request) => &request.sandbox,
            Body::Stop(request) => &request.sandbox,
            Body::Exec(request) => &request.sandbox,
            Body::Revised(request) => &request.command.sandbox,
            Body::Signal(request) => &request.sandbox,
            Body::ReadFile(request) => &request.sandbox,
            Body::WriteFile(request) => &request.sandbox,
            Body::Download(request) => &request.sandbox,
            Body::Upload(request) => &request.sandbox,
            Body::RemoveFile(request) => &request.sandbox,
            Body::AwaitMain(request) => &request.sandbox,
            Body::StopMain(request) => &request.sandbox,
            Body::ReadLogs(request) => &request.sandbox,
            Body::PackDiff(request) => &request.sandbox,
            Body::StopWithCaller(request) => &request.sandbox,
            Body::Resize(request) => &request.sandbox,
            Body::OpenSession(request) => &request.sandbox,
            Body::CloseSession(request) => &request.sandbox,
            Body::Connect(request) => &request.sandbox,
            Body::Pause(request) => &request.sandbox,
            Body::Resume(request) => &request.sandbox,
            Body::Fork(request) => &request.sandbox,
            Body::ReadTrajectory(request) => &request.sandbox,
            Body::SetNetworkRules(request) => &request.sandbox,
            Body::Screenshot(request) => &request.sandbox,
            Body::PeekScreen(request) => &request.sandbox,
            Body::TypeText(request) => &request.sandbox,
            Body::PressKeys(request) => &request.sandbox,
            Body::MovePointer(request) => &request.sandbox,
            Body::ReadConsole(request) => &request.sandbox,
            Body::WriteConsole(request) => &request.sandbox,
            Body::SetDeadline(request) => &request.sandbox,
            Body::Annotate(request) => &request.sandbox,
            Body::ListJobs(request) => &request.sandbox,
            Body::FollowJob(request) => &request.sandbox,
            Body::WriteJob(request) => &request.sandbox,
            Body::StatFile(request) => &request.sandbox,
            Body::MakeFolder(request) => &request.sandbox,
            Body::MoveFile(request) => &request.sandbox,
            Body::OpenWatcher(request) => &request.sandbox,
            Body::ReadWatcher(request) => &request.sandbox,
            Body::CloseWatcher(request) => &request.sandbox,
            Body::ServeMount(request) => &request.sandbox,
            Body::SetNames(request) => &request.sandbox,
            Body::Plug(request) => &request.sandbox,
            Body::Unplug(request) => &request.sandbox,
            Body::ReadUsage(request) => &request.sandbox,
            Body::StartJob(request) => &request.command.sandbox,
            Body::TakeCheckpoint(request) => &request.sandbox,
            Body::Rollback(request) => &request.sandbox,
            Body::ReadMarks(request) => &request.sandbox,
            Body::Summarize(request) => &request.sandbox,
            Body::ListChanges(request) => &request.sandbox,
            Body::ListCheckpoints(request) => request.sandbox.as_ref()?,
            Body::Hold(request) => &request.sandbox,
            Body::MoveOut(request) => &request.sandbox,
            Body::MoveIn(request) => &request.sandbox,
            _ => return None,
        })
    }

    /// The checkpoint that a request addresses. Its sandbox's shard has it, if any does.
    pub fn checkpoint(&self) -> Option<&str> {
        match self {
            Body::Create(request) => request.checkpoint.as_deref(),
            Body::FindCheckpoint(request) => Some(&request.checkpoint),
            Body::RemoveCheckpoint(request) => Some(&request.checkpoint),
            _ => None,
        }
    }

    /// Whether it is for a full VM's screen, keyboard, pointer or console.
    pub fn is_for_peripherals(&self) -> bool {
        matches!(
            self,
            Body::Screenshot(_)
                | Body::TypeText(_)
                | Body::PressKeys(_)
                | Body::MovePointer(_)
                | Body::ReadConsole(_)
                | Body::WriteConsole(_)
        )
    }
}

impl Backend {
    /// As users know it, such as `microvm`.
    pub fn name(self) -> String {
        self.variant_name().unwrap_or_default().to_lowercase()
    }

    pub fn named(name: &str) -> Result<Self> {
        let all = Self::ENUM_VALUES.iter().copied();
        all.clone().find(|backend| backend.name() == name).ok_or_else(|| {
            let names: Vec<_> = all.map(Self::name).collect();
            Fault::invalid(format!("the backend must be one of {}, not {name:?}", names.join(", ")))
        })
    }
}

impl Pair {
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into() }
    }
}

impl std::iter::Sum for Paused {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            count: sum.count + part.count,
            reclaimed_bytes: sum.reclaimed_bytes + part.reclaimed_bytes,
            resident_bytes: sum.resident_bytes + part.resident_bytes,
            has_swap: sum.has_swap || part.has_swap,
        })
    }
}

impl RefusalKind {
    /// The name that users see.
    pub fn label(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Lookup => "lookup",
            Self::SystemCall => "system_call",
            Self::Limit => "limit",
            _ => "other",
        }
    }
}

impl MarkKind {
    /// The name that users see.
    pub fn label(self) -> String {
        self.variant_name().unwrap_or("other").to_lowercase()
    }
}

impl Outcome {
    /// The name that users see.
    pub fn label(self) -> &'static str {
        match self {
            Self::NoCommand => "no_command",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::TimedOut => "timed_out",
            Self::OutOfMemory => "out_of_memory",
            Self::Faulted => "faulted",
            _ => "other",
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let all = Self::ENUM_VALUES.iter().copied();
        all.clone().find(|outcome| outcome.label() == name).ok_or_else(|| {
            let names: Vec<_> = all.map(Self::label).collect();
            Fault::invalid(format!("an outcome is one of {}, not '{name:.64}'", names.join(", ")))
        })
    }
}

impl Difference {
    /// The name that users see.
    pub fn label(self) -> String {
        self.variant_name().unwrap_or("other").to_lowercase()
    }
}

impl Action {
    /// The name that users see, which is that of the SDKs' call.
    pub fn label(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Interact => "interact",
            Self::Send => "send",
            Self::SendEof => "send_eof",
            Self::Interrupt => "interrupt",
            Self::Wait => "wait",
            Self::Kill => "kill",
            _ => "other",
        }
    }
}

impl Status {
    /// The name that users see.
    pub fn label(self) -> Result<&'static str> {
        match self {
            Self::Exited => Ok("exited"),
            Self::Signaled => Ok("signaled"),
            Self::TimedOut => Ok("timed_out"),
            Self::OutOfMemory => Ok("out_of_memory"),
            Self::Waiting => Ok("waiting"),
            Self::Running => Ok("running"),
            Self(other) => Err(Fault::new(Code::Protocol, format!("unknown command status {other}"))),
        }
    }
}

/// Checks the seconds that a request gives for `field`.
pub fn duration(field: &str, seconds: f64) -> Result<Duration> {
    if seconds > 0.0 && seconds <= limits::MAX_SECONDS {
        return Ok(Duration::from_secs_f64(seconds));
    }
    let most = limits::MAX_SECONDS;
    Err(Fault::invalid(format!("{field} must be more than 0 and at most {most} seconds, not {seconds}")))
}

impl Create {
    pub fn timeout(&self) -> Result<Duration> {
        duration("timeout", self.timeout_s.unwrap_or(limits::DEFAULT_CREATE_TIMEOUT_S))
    }

    /// For how long it may wait for a permit, if a gateway has other nodes to try.
    pub fn queue_for(&self, timeout: Duration) -> Option<Duration> {
        self.queue_for_s
            .map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default().min(2 * timeout))
    }

    /// The options of each sandbox that it makes: its own, or those of a group's services.
    pub fn sandboxes(&self) -> impl Iterator<Item = &Self> {
        let services = self.layout.iter().flat_map(|group| &group.services);
        self.layout
            .is_none()
            .then_some(self)
            .into_iter()
            .chain(services.filter_map(|it| it.options.as_deref()))
    }

    /// Each one's base, workspace and toolkits.
    pub fn images(&self) -> impl Iterator<Item = &String> {
        self.sandboxes().flat_map(|each| {
            [&each.image].into_iter().chain(&each.workspace).chain(each.toolkits.iter().flatten())
        })
    }
}

impl SandboxInfo {
    /// Those of a group.
    pub fn services(&self) -> &[Service] {
        self.layout.as_ref().map_or(&[], |group| &group.services)
    }
}

impl SystemOptions {
    pub fn shared_mounts(&self) -> impl Iterator<Item = &MountPoint> {
        self.mounts.iter().flatten().filter(|mount| mount.share != Share::None)
    }

    /// One for each mount that has one.
    pub fn holders(&self) -> impl Iterator<Item = &str> {
        self.mounts.iter().flatten().filter_map(|mount| mount.holder.as_deref())
    }

    /// Whether some of its files are a client's, or another sandbox's.
    pub fn has_outside_mounts(&self) -> bool {
        self.shared_mounts().next().is_some() || self.holders().next().is_some()
    }
}

impl AwaitMain {
    pub fn timeout(&self) -> Result<Option<Duration>> {
        self.timeout_s.map(|seconds| duration("timeout", seconds)).transpose()
    }
}

impl Fork {
    pub fn timeout(&self) -> Result<Duration> {
        duration("timeout", self.timeout_s.unwrap_or(limits::DEFAULT_CREATE_TIMEOUT_S))
    }

    /// The name under which a node journals one of the copies.
    pub fn attempt_of_copy(&self, index: u32) -> Option<String> {
        self.attempt.as_ref().map(|attempt| format!("{attempt} (clone {index} of {})", self.sandbox))
    }
}

impl Connect {
    pub fn timeout(&self) -> Result<Option<Duration>> {
        self.timeout_s.map(|seconds| duration("timeout", seconds)).transpose()
    }
}

impl Exec {
    /// The latest revision that this build knows.
    pub const REVISION: u32 = 1;

    /// The earliest that has all the fields that it sets. See `Revised`.
    pub fn revision(&self) -> u32 {
        u32::from(self.merge_output || self.action != Action::Run)
    }

    pub fn timeout(&self) -> Result<Option<Duration>> {
        self.timeout_s.map(|seconds| duration("timeout", seconds)).transpose()
    }

    pub fn output_cap_bytes(&self) -> Result<usize> {
        output_cap_bytes(self.max_output_bytes)
    }
}

/// How much of each output stream a call wants kept.
pub fn output_cap_bytes(asked: Option<i64>) -> Result<usize> {
    let Some(asked) = asked else { return Ok(limits::DEFAULT_OUTPUT_BYTES) };
    let most = limits::MAX_OUTPUT_BYTES;
    usize::try_from(asked)
        .ok()
        .filter(|bytes| *bytes <= most)
        .ok_or_else(|| Fault::invalid(format!("max_output_bytes must be from 0 to {most}, not {asked}")))
}

/// Checks that a process can be given these variables.
pub fn check_env(env: &[Pair]) -> Result<()> {
    match env
        .iter()
        .find(|pair| pair.name.is_empty() || pair.name.contains(['=', '\0']) || pair.value.contains('\0'))
    {
        Some(Pair { name, .. }) => Err(Fault::invalid(format!(
            "env '{name:.64}': a name cannot be empty or hold '=', and neither part a NUL byte"
        ))),
        None => Ok(()),
    }
}

/// Of an image's name, for `NodeStatus`. It is FNV-1a.
pub fn fingerprint(name: &str) -> u32 {
    let name = name.strip_suffix(":latest").unwrap_or(name);
    name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn cpu_millis(cores: f64) -> u32 {
    (cores * 1000.0).round() as u32
}
