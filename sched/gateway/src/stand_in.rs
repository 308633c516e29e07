//! Nodes that keep ids and answer polls, and run nothing. All are on one thread.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dsec_proto::message::{
    Backend, Create, Done, Exit, Locate, Located, NodeStatus, Placed, ProjectUse, SandboxInfo, fingerprint,
};
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Call, Link, Result, SandboxId, project, socket};
use tokio::net::TcpListener;
use tokio::task::{LocalSet, spawn_local};

const SEATS: u32 = 3200;
const RECENT_IMAGES: usize = 2048;

pub struct Handle {
    pub endpoint: String,
    count: Arc<AtomicUsize>,
}

impl Handle {
    pub fn of_real(endpoint: String) -> Self {
        Self { endpoint, count: Arc::default() }
    }

    pub fn sandboxes(&self) -> usize {
        self.count.load(Relaxed)
    }
}

#[derive(Default)]
struct Node {
    id: u32,
    count: Arc<AtomicUsize>,
    sandboxes: RefCell<HashSet<SandboxId>>,
    keys: RefCell<HashMap<String, SandboxId>>,
    images: RefCell<VecDeque<u32>>,
}

pub fn start(count: u32) -> io::Result<Vec<Handle>> {
    let (mut handles, mut sockets) = (Vec::new(), Vec::new());
    for id in 1..=count {
        let (socket, count) = (std::net::TcpListener::bind("127.0.0.1:0")?, Arc::<AtomicUsize>::default());
        socket.set_nonblocking(true)?;
        handles.push(Handle { endpoint: format!("tcp://{}", socket.local_addr()?), count: count.clone() });
        sockets.push((id, socket, count));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || {
        let tasks = LocalSet::new();
        for (id, socket, count) in sockets {
            tasks.spawn_local(Rc::new(Node { id, count, ..Node::default() }).accept(socket));
        }
        runtime.block_on(tasks);
    });
    Ok(handles)
}

impl Node {
    async fn accept(self: Rc<Self>, socket: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(socket)?;
        loop {
            let (node, (stream, _)) = (self.clone(), listener.accept().await?);
            stream.set_nodelay(true)?;
            spawn_local(async move {
                let link = Link::new(Mux::callee(Some(crate::TOKEN.into())));
                let on_call = |call: Call, request| {
                    let node = node.clone();
                    spawn_local(async move {
                        let outcome = node.answer(&call, request).await;
                        call.finish(outcome);
                    });
                };
                link.close(socket::drive(&link, &stream, on_call).await);
            });
        }
    }

    async fn answer(&self, call: &Call, request: Body) -> Result<Body> {
        if let Some(id) = request.sandbox().map(str::parse::<SandboxId>).transpose()? {
            return match request {
                _ if !self.sandboxes.borrow().contains(&id) => Err(id.unknown()),
                Body::Exec(_) => Ok(Exit::default().into()),
                _ => Ok(describe(id, String::new()).into()),
            };
        }
        match request {
            Body::Poll(_) => return Ok(self.status().into()),
            Body::Create(create) => {
                call.send(self.create(*create)).await?;
                call.expect::<Done>().await?;
            }
            Body::Claim(_) => {
                call.send(Done {}).await?;
                while call.next_item::<Placed>().await?.is_some() {
                    call.send(Done {}).await?;
                }
            }
            other => {
                for name in Locate::try_from(other)?.keys {
                    let Some(id) = self.keys.borrow().get(&name).copied() else { continue };
                    call.send(Located { name, sandbox: Some(id.to_string()), node: None }).await?;
                }
            }
        }
        Ok(Done {}.into())
    }

    fn create(&self, Create { image, key, .. }: Create) -> SandboxInfo {
        let id = SandboxId::new(std::array::from_fn(|_| fastrand::u8(..)), self.id, 0);
        self.sandboxes.borrow_mut().insert(id);
        self.keys.borrow_mut().extend(key.map(|key| (key, id)));
        self.count.fetch_add(1, Relaxed);
        let mut images = self.images.borrow_mut();
        images.push_front(fingerprint(&image));
        images.truncate(RECENT_IMAGES);
        describe(id, image)
    }

    fn status(&self) -> NodeStatus {
        let count = self.sandboxes.borrow().len() as u64;
        let mut images = Vec::from(self.images.borrow().clone());
        images.sort_unstable();
        images.dedup();
        NodeStatus {
            id: Some(self.id),
            backends: vec![Backend::Container],
            seats: SEATS,
            seats_taken: count.try_into().unwrap_or(u32::MAX),
            projects: vec![ProjectUse {
                project: project::DEFAULT.into(),
                sandboxes: count,
                cpu_millis: 0,
                memory_mb: 0,
            }],
            images,
            ..NodeStatus::default()
        }
    }
}

fn describe(id: SandboxId, image: String) -> SandboxInfo {
    let (project, backend, state) = (project::DEFAULT.into(), "container".into(), "running".into());
    SandboxInfo { id: id.to_string(), project, backend, state, image, ..SandboxInfo::default() }
}
