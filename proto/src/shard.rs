//! What shards ask of each other: the tables of `shard.fbs`.

use crate::generated::dsec as tables;
use crate::schema::{protocol, schema};

pub use tables::ShardBodyT as Body;

schema! {
    ShardFrame, ShardFrameArgs, shard_body_type;
    own:
        Admit = AdmitT, Permit = PermitT, AdmitCall = AdmitCallT, Recall = RecallT, Lend = LendT, Lent = LentT;
    shared:
        Hello, Welcome, Credit, Done, Fault, Chunk, EndOfInput, SandboxInfo, FnCall, Part, Exit;
}
protocol!();

pub type Link = crate::link::Link<Body>;
pub type Call = crate::link::Call<Body>;
