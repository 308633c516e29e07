//! The links to the shards, and the threads that carry out their orders.
//!
//! Any thread serves any link. It reads one order, and lets another thread read the next while it decompresses and
//! stores the chunks. So one layer can fill on many cores, and an idle cache has one thread however many shards it has.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, RwLock};

use dsec_image::blob::Decoder;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::POISONED;
use crate::cache::Cache;
use crate::message::{self, HEADER_BYTES, Notice, Order};
use crate::outbox::Outbox;

/// There is at most a thread for each core, but within these. Some may be waiting for a shard or for the disk.
const MIN_MOST_THREADS: usize = 4;
const MAX_THREADS: usize = 64;
/// A thread that has had no work for this long ends, unless it is the last that waits.
const MAX_IDLE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// A whole delivery fits, so that no thread waits for the rest of one.
const SOCKET_BYTES: usize = 1 << 20;
const ONE_ORDER: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

#[derive(Debug)]
pub struct Links {
    cache: Arc<Cache>,
    epoll: OwnedFd,
    links: Mutex<HashMap<u64, Arc<Link>>>,
    ever_made: AtomicU64,
    threads: Mutex<Threads>,
}

#[derive(Debug)]
struct Threads {
    /// Those that wait for an order, or are about to.
    idle: usize,
    /// How many more there may be.
    spare: usize,
}

#[derive(Debug)]
struct Link {
    number: u64,
    /// Held until the order that was read has its turn.
    input: Mutex<()>,
    socket: Arc<UnixStream>,
    outbox: Outbox,
    /// Deliveries share it. Any other order comes after all those before it, and before all that follow.
    turn: RwLock<()>,
}

/// What a thread keeps from one order to the next.
struct Tools {
    decoder: Decoder,
    /// It only grows: a new one for each message would have its pages faulted in again.
    bytes: Vec<u8>,
}

impl Links {
    pub fn start(cache: Arc<Cache>) -> io::Result<Arc<Self>> {
        let spare = crate::cores().clamp(MIN_MOST_THREADS, MAX_THREADS);
        let links = Arc::new(Self {
            cache,
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            links: Mutex::default(),
            ever_made: AtomicU64::new(0),
            threads: Mutex::new(Threads { idle: 0, spare }),
        });
        links.add_thread(&mut links.threads.lock().expect(POISONED))?;
        Ok(links)
    }

    /// Gives the shard's end.
    pub fn add(&self, greeting: Notice) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&theirs, SOCKET_BYTES);
        let (socket, number) = (Arc::new(ours), self.ever_made.fetch_add(1, Relaxed));
        let (input, outbox) = (Mutex::default(), Outbox::new(socket.clone()));
        outbox.send([greeting]);
        let link = Link { number, input, socket: socket.clone(), outbox, turn: RwLock::default() };
        self.links.lock().expect(POISONED).insert(number, link.into());
        epoll::add(&self.epoll, &socket, EventData::new_u64(number), ONE_ORDER)?;
        Ok(theirs.into())
    }

    /// Returns once every order that was sent has been carried out.
    pub fn remove_all(&self) -> io::Result<()> {
        let mut tools = Tools::new()?;
        let links = std::mem::take(&mut *self.links.lock().expect(POISONED));
        for link in links.into_values() {
            let _ = link.socket.shutdown(Shutdown::Both);
            let _ = epoll::delete(&self.epoll, &link.socket);
            while self.obey(&link, &mut tools).is_ok() {}
            drop(link.turn.write());
        }
        Ok(())
    }

    fn add_thread(self: &Arc<Self>, threads: &mut Threads) -> io::Result<()> {
        let (links, tools) = (self.clone(), Tools::new()?);
        std::thread::Builder::new().name("cache-in".into()).spawn(move || links.work(tools))?;
        (threads.idle, threads.spare) = (threads.idle + 1, threads.spare - 1);
        Ok(())
    }

    fn work(self: Arc<Self>, mut tools: Tools) {
        let (mut events, mut patience) = (Vec::with_capacity(1), Some(&MAX_IDLE));
        loop {
            let outcome = epoll::wait(&self.epoll, spare_capacity(&mut events), patience);
            let mut threads = self.threads.lock().expect(POISONED);
            let Some(event) = events.pop() else {
                if outcome.is_ok() && threads.idle > 1 {
                    (threads.idle, threads.spare) = (threads.idle - 1, threads.spare + 1);
                    return;
                }
                patience = patience.filter(|_| outcome.is_err());
                continue;
            };
            threads.idle -= 1;
            if threads.idle == 0 && threads.spare > 0 {
                // Without it, the next order waits for this one.
                let _ = self.add_thread(&mut threads);
            }
            drop(threads);

            let link = self.links.lock().expect(POISONED).get(&event.data.u64()).cloned();
            // After an error the link is not watched again.
            let _ = link.map(|link| self.obey(&link, &mut tools));
            self.threads.lock().expect(POISONED).idle += 1;
            patience = Some(&MAX_IDLE);
        }
    }

    /// Reads one order, and carries it out.
    fn obey(&self, link: &Link, Tools { decoder, bytes }: &mut Tools) -> io::Result<()> {
        let input = link.input.lock().expect(POISONED);
        (&*link.socket).read_exact(&mut bytes[..HEADER_BYTES])?;
        let length = message::length(bytes).expect("the header is there");
        bytes.resize(length.max(bytes.len()), 0);
        (&*link.socket).read_exact(&mut bytes[HEADER_BYTES..length])?;

        let order = message::decode(&bytes[..length]);
        let is_shared = matches!(order, Some((Order::Deliver { .. }, _)));
        let _turn = (is_shared.then(|| link.turn.read()), (!is_shared).then(|| link.turn.write()));
        drop(input);
        // It fails only for a link that has been removed.
        let _ = epoll::modify(&self.epoll, &link.socket, EventData::new_u64(link.number), ONE_ORDER);
        if let Some((order, payload)) = order {
            self.cache.handle(order, payload, &link.outbox, decoder);
        }
        Ok(())
    }
}

impl Tools {
    fn new() -> io::Result<Self> {
        Ok(Self { decoder: Decoder::new()?, bytes: vec![0; HEADER_BYTES] })
    }
}
