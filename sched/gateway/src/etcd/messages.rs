//! The messages of etcd's v3 API, with only the fields that are used. The tags are those of its `rpc.proto` and
//! `kv.proto`. They are written out so that a build needs no `protoc`.

use prost::Message;

/// A request, with the gRPC method that takes it.
pub trait Request: Message {
    const METHOD: &str;
    type Response: Message + Default;
}

macro_rules! methods {
    ($($method:literal: $request:ty => $response:ty,)*) => {$(
        impl Request for $request {
            const METHOD: &str = concat!("/etcdserverpb.", $method);
            type Response = $response;
        }
    )*};
}

methods! {
    "KV/Range": Range => RangeResponse,
    "KV/Put": Put => PutResponse,
    "KV/DeleteRange": Delete => (),
    "KV/Txn": Txn => TxnResponse,
    "Watch/Watch": Watch => WatchResponse,
    "Lease/LeaseGrant": LeaseGrant => Lease,
    "Lease/LeaseRevoke": LeaseRevoke => (),
    "Lease/LeaseKeepAlive": LeaseKeepAlive => Lease,
}

#[derive(Clone, Copy, Message)]
pub struct Header {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

#[derive(Message)]
pub struct Range {
    #[prost(string, tag = "1")]
    pub key: String,
    /// Empty for `key` alone.
    #[prost(string, tag = "2")]
    pub range_end: String,
}

#[derive(Message)]
pub struct RangeResponse {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<KeyValue>,
}

#[derive(Message)]
pub struct Put {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
    #[prost(int64, tag = "3")]
    pub lease: i64,
    #[prost(bool, tag = "4")]
    pub prev_kv: bool,
}

#[derive(Message)]
pub struct PutResponse {
    #[prost(message, optional, tag = "2")]
    pub prev_kv: Option<KeyValue>,
}

#[derive(Message)]
pub struct Delete {
    #[prost(string, tag = "1")]
    pub key: String,
}

#[derive(Message)]
pub struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<Operation>,
}

#[derive(Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(string, tag = "3")]
    key: String,
    /// Part of a `oneof`, so it is sent even if it is 0.
    #[prost(int64, optional, tag = "6")]
    mod_revision: Option<i64>,
}

impl Compare {
    /// Holds if `key` was last changed at `revision`, or is absent and `revision` is 0.
    pub fn unchanged_since(key: String, revision: i64) -> Self {
        const MOD_REVISION: i32 = 2;
        Self { target: MOD_REVISION, key, mod_revision: Some(revision) }
    }
}

/// Has exactly one of its fields.
#[derive(Message)]
pub struct Operation {
    #[prost(message, optional, tag = "2")]
    pub put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    pub delete: Option<Delete>,
}

#[derive(Message)]
pub struct TxnResponse {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
}

#[derive(Message)]
pub struct Watch {
    #[prost(message, optional, tag = "1")]
    pub create: Option<WatchCreate>,
}

#[derive(Message)]
pub struct WatchCreate {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
    #[prost(int64, tag = "3")]
    pub start_revision: i64,
}

#[derive(Message)]
pub struct WatchResponse {
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

#[derive(Message)]
pub struct Event {
    /// An enum of `PUT = 0` and `DELETE = 1`, which is a `bool` on the wire.
    #[prost(bool, tag = "1")]
    pub is_delete: bool,
    #[prost(message, optional, tag = "2")]
    pub kv: Option<KeyValue>,
}

#[derive(Message)]
pub struct LeaseGrant {
    #[prost(int64, tag = "1")]
    pub ttl_s: i64,
}

#[derive(Message)]
pub struct LeaseRevoke {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Message)]
pub struct LeaseKeepAlive {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Message)]
pub struct Lease {
    #[prost(int64, tag = "2")]
    pub id: i64,
    /// Not positive if it has ended.
    #[prost(int64, tag = "3")]
    pub ttl_s: i64,
}
