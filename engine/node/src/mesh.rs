//! Calls between shards: the frames of any other connection, carried by mailboxes instead of sockets,
//! since sockets between each pair of 192 shards would take more descriptors than all the sandboxes.
//!
//! A sender waits while a mailbox is full. Its frames then collect in its link, which holds its calls back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use dsec_proto::mux::Mux;
use dsec_proto::tls::Identity;
use dsec_proto::{Body, Call, Link};
use tokio::sync::mpsc::{self, Receiver, Sender};

use crate::runtime;

const MAILBOX_LETTERS: usize = 256;

#[derive(Debug)]
pub enum Mail {
    Frames(Frames),
    /// A client's socket, to be served.
    Connection(OwnedFd, Option<Identity>),
    Pressure(super::pressure::Request),
    /// Unless it is final, another engine will adopt the sandboxes.
    Shutdown {
        is_final: bool,
    },
}

#[derive(Debug)]
pub struct Frames {
    from: u16,
    /// The part that the receiver plays in the calls that these belong to.
    to: Side,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Side {
    Caller,
    Callee,
}

/// Every shard's mailbox, by index.
pub type Addresses = Arc<[Sender<Mail>]>;

pub fn mailboxes(shards: u16) -> (Addresses, Vec<Receiver<Mail>>) {
    let (senders, receivers): (Vec<_>, _) = (0..shards).map(|_| mpsc::channel(MAILBOX_LETTERS)).unzip();
    (senders.into(), receivers)
}

#[derive(Debug)]
pub struct Mesh {
    own_index: u16,
    addresses: Addresses,
    /// Made when first needed.
    links: RefCell<HashMap<(u16, Side), Link>>,
}

impl Mesh {
    pub fn new(own_index: u16, addresses: Addresses) -> Self {
        Self { own_index, addresses, links: RefCell::default() }
    }

    /// The link for calling a shard, which may be this one.
    pub fn to(&self, shard: u16) -> Link {
        self.link(shard, Side::Caller)
    }

    pub async fn post(&self, shard: u16, mail: Mail) {
        let _ = self.addresses[usize::from(shard)].send(mail).await;
    }

    /// Gives the calls that the frames open.
    pub fn deliver(&self, frames: &Frames) -> Vec<(Call, Body)> {
        self.link(frames.from, frames.to).receive(&frames.bytes).expect("shards keep to the protocol")
    }

    fn link(&self, peer: u16, side: Side) -> Link {
        self.links.borrow_mut().entry((peer, side)).or_insert_with(|| self.connect(peer, side)).clone()
    }

    fn connect(&self, peer: u16, side: Side) -> Link {
        let (mux, to) = match side {
            Side::Caller => (Mux::caller(None).expect("a greeting with no token fits a frame"), Side::Callee),
            Side::Callee => (Mux::callee(None), Side::Caller),
        };
        let link = Link::new(mux);
        let (source, from, mailbox) =
            (link.clone(), self.own_index, self.addresses[usize::from(peer)].clone());
        runtime::spawn(async move {
            while let Ok(bytes) = source.outgoing().await {
                let _ = mailbox.send(Mail::Frames(Frames { from, to, bytes })).await;
            }
        });
        link
    }
}
