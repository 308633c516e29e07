//! What an engine asks of agents and monitors: the tables of `guest.fbs`, and what else they agree on.
//!
//! A microVM's first block device is its disk. Its layers are on its one pmem device, or else on a second block
//! device. It is ready, and fit to be a template, once its agent has answered a `Hello`.

use crate::generated::dsec as tables;
use crate::schema::{protocol, schema};

pub use tables::{
    GuestBodyT as Body, LayerExtentT as LayerExtent, RemainsT as Remains, SmallFileT as SmallFile,
};

schema! {
    GuestFrame, GuestFrameArgs, guest_body_type;
    own:
        Setup = SetupT, TakeRefusals = TakeRefusalsT, Refusals = RefusalsT, Adopt = AdoptT, Feed = FeedT,
        Forget = ForgetT, SetClock = SetClockT, Detach = DetachT, Preload = PreloadT, UseCores = UseCoresT,
        Assemble = AssembleT, Suspend = SuspendT, Wake = WakeT, SetAddresses = SetAddressesT,
        ReadChanges = ReadChangesT, Flush = FlushT, WatchMachine = WatchMachineT,
        MachineState = MachineStateT, ReadDisk = ReadDiskT, Tick = TickT, Due = DueT,
        AskThreads = AskThreadsT, Threads = ThreadsT, StartMain = StartMainT,
        PrepareDump = PrepareDumpT, DumpReady = DumpReadyT;
    shared:
        Hello, Welcome, Credit, Done, Fault, Chunk, EndOfInput, Exec, Revised, Started, Signal, Exit, Resize,
        OpenSession, Session, CloseSession, Connect, Connected, ReadFile, WriteFile, Download, Upload, Part,
        Pause, Resume, Boot, Screenshot, TypeText, PressKeys, MovePointer, ReadConsole, ConsoleOutput,
        WriteConsole, RemoveFile, AwaitMain, StopMain, MainState, ReadLogs,
        StartJob, JobInfo, ListJobs, FollowJob, JobOutput, WriteJob, StatFile, FileInfo, MakeFolder, MoveFile,
        OpenWatcher, Watcher, ReadWatcher, FileEvent, CloseWatcher, ServeMount, SetNames, ListChanges,
        ChangedFiles;
}
protocol!(with commands, std::convert::identity, std::convert::identity);

pub type Link = crate::link::Link<Body>;
pub type Call = crate::link::Call<Body>;
pub type Frame = crate::frame::Frame<Body>;

/// Where the agent listens on vsock, for the host alone.
pub const AGENT_PORT: u32 = 1024;

/// Each distinct layer is a partition, and Linux gives a device no more.
pub const MAX_LAYERS: usize = 255;

/// With this on the kernel's command line, the agent is reached over a [`Line`](crate::serial::Line) on virtio-serial,
/// not over vsock.
pub const SERIAL_OPTION: &str = "dsec_serial";

/// With this there, the sandbox's root is the guest's real root.
pub const PRIVILEGED_OPTION: &str = "dsec_privileged";

/// The name of that line's port in a full VM.
pub const PORT_NAME: &str = "dsec.agent";
