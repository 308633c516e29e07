//! Calls between shards: the frames of any other connection, carried by mailboxes instead of sockets,
//! since sockets between each pair of 192 shards would take more descriptors than all the sandboxes.
//!
//! A sender waits while a mailbox is full. Its frames then collect in its link, which holds its calls back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use dsec_proto::Result;
use dsec_proto::link::{Call, Link};
use dsec_proto::mux::Mux;
use dsec_proto::schema::Protocol;
use tokio::sync::mpsc::{self, Receiver, Sender};

use crate::runtime;

const MAILBOX_CAPACITY: usize = 256;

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

/// Every shard's mailbox for one kind of mail, by index.
pub type Addresses<M> = Arc<[Sender<M>]>;

pub fn mailboxes<M>(shards: u16) -> (Addresses<M>, Vec<Receiver<M>>) {
    let (senders, receivers): (Vec<_>, _) = (0..shards).map(|_| mpsc::channel(MAILBOX_CAPACITY)).unzip();
    (senders.into(), receivers)
}

/// One shard's links to all shards, in one schema.
#[derive(Clone, Debug)]
pub struct Mesh<S: Protocol> {
    own_index: u16,
    addresses: Addresses<Frames>,
    /// Made when first needed.
    links: Rc<RefCell<Links<S>>>,
}

type Links<S> = HashMap<(u16, Side), Link<S>>;

impl<S: Protocol + 'static> Mesh<S> {
    pub fn new(own_index: u16, addresses: Addresses<Frames>) -> Self {
        Self { own_index, addresses, links: Rc::default() }
    }

    /// The link for calling a shard, which may be this one.
    pub fn to(&self, shard: u16) -> Link<S> {
        self.link(shard, Side::Caller)
    }

    pub fn shards(&self) -> u16 {
        self.addresses.len().try_into().expect("shards are counted in 16 bits")
    }

    /// Makes the same call to every shard, so that they work side by side.
    pub async fn call_all(&self, project: Option<&str>, request: &S) -> Result<Vec<Call<S>>> {
        let mut calls = Vec::new();
        for shard in 0..self.shards() {
            calls.push(self.to(shard).call_for(project, request.clone()).await?);
        }
        Ok(calls)
    }

    /// Gives `on_call` each call that a shard makes. It waits for nothing but mail, so shards that wait on each
    /// other's mailboxes cannot deadlock.
    pub async fn serve(self, mut mailbox: Receiver<Frames>, on_call: impl Fn(Call<S>, S)) {
        while let Some(Frames { from, to, bytes }) = mailbox.recv().await {
            let opened = self.link(from, to).receive(&bytes).expect("shards keep to the protocol");
            opened.into_iter().for_each(|(call, request)| on_call(call, request));
        }
    }

    fn link(&self, peer: u16, side: Side) -> Link<S> {
        self.links.borrow_mut().entry((peer, side)).or_insert_with(|| self.connect(peer, side)).clone()
    }

    fn connect(&self, peer: u16, side: Side) -> Link<S> {
        let (mux, to) = match side {
            Side::Caller => (Mux::caller(None).expect("a greeting with no token fits a frame"), Side::Callee),
            Side::Callee => (Mux::callee(None), Side::Caller),
        };
        let link = Link::new(mux);
        let (source, from) = (link.clone(), self.own_index);
        let mailbox = self.addresses[usize::from(peer)].clone();
        runtime::spawn(async move {
            while let Ok(bytes) = source.outgoing().await {
                let _ = mailbox.send(Frames { from, to, bytes }).await;
            }
        });
        link
    }
}
