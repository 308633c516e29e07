//! The records of a journal: the tables of `journal.fbs`.

use crate::generated::dsec as tables;
use crate::schema::schema;

pub use tables::{JournalBodyT as Body, ManifestPartT as ManifestPart};

schema! {
    JournalFrame, JournalFrameArgs, journal_body_type;
    own:
        Created = CreatedT, PauseChanged = PauseChangedT, Ended = EndedT, Began = BeganT,
        Finished = FinishedT, Refused = RefusedT, MainExited = MainExitedT, Manifest = ManifestT,
        Marked = MarkedT, Relaunched = RelaunchedT, Shared = SharedT, Changed = ChangedT;
    shared:
        Exec, Chunk, SetNetworkRules, Placed, SetDeadline, Annotate, ChangedFiles;
}
