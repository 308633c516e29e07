//! The little of DNS that a stub resolver needs. No query is passed on as it came, so only a name can leave.

use std::net::IpAddr;
use std::time::Duration;

use hickory_proto::op::{Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

const TTL_S: u32 = 30;
pub const TTL: Duration = Duration::from_secs(TTL_S as u64);

/// So many fit in 512 bytes beside the longest name, and so no answer needs TCP.
const MAX_ADDRESSES: usize = 8;

#[derive(Debug)]
pub struct Question {
    metadata: Metadata,
    query: Query,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Addresses(Vec<IpAddr>),
    NoSuchName,
    Failure,
}

impl Question {
    /// Whatever follows the question is not read.
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(datagram);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        let query = Query::read(&mut decoder).ok()?;
        let is_plain = (metadata.message_type, metadata.op_code) == (MessageType::Query, OpCode::Query);
        (is_plain && counts.queries == 1).then_some(Self { metadata, query })
    }

    /// In lower case, with no dot at the end. A byte that no host name has comes with a backslash.
    pub fn name(&self) -> String {
        let mut name = self.query.name.to_lowercase();
        name.set_fqdn(false);
        name.to_ascii()
    }

    /// Many programs ask for the name of each peer, and do as well without.
    pub fn is_reverse(&self) -> bool {
        self.query.query_type == RecordType::PTR && self.name().ends_with(".arpa")
    }

    /// Those of `addresses` that belong in its answer.
    pub fn select(&self, addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
        let kind = |address: &IpAddr| if address.is_ipv4() { RecordType::A } else { RecordType::AAAA };
        let asked = (self.query.query_class, self.query.query_type);
        let fitting = addresses.into_iter().filter(|address| (DNSClass::IN, kind(address)) == asked);
        fitting.take(MAX_ADDRESSES).collect()
    }

    pub fn reply(&self, answer: Answer) -> Option<Vec<u8>> {
        let mut message = Message::response(self.metadata.id, OpCode::Query);
        message.metadata.recursion_desired = self.metadata.recursion_desired;
        message.metadata.recursion_available = true;
        message.add_query(self.query.clone());
        match answer {
            Answer::NoSuchName => message.metadata.response_code = ResponseCode::NXDomain,
            Answer::Failure => message.metadata.response_code = ResponseCode::ServFail,
            Answer::Addresses(addresses) => {
                let record =
                    |address| Record::from_rdata(self.query.name.clone(), TTL_S, RData::from(address));
                message.add_answers(self.select(addresses).into_iter().map(record));
            }
        }
        message.to_vec().ok()
    }
}
