//! All of a node's cached layers: opening, filling and closing them, within one limit of size.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use dsec_image::Digest;
use dsec_image::blob::{CHUNK_BYTES, Decoder, Index};
use tracing::warn;

use crate::POISONED;
use crate::file::CacheFile;
use crate::idle::IdleFiles;
use crate::layer::{Layer, State};
use crate::message::{Cause, Failure, Inherited, Notice, Opened, Order, Saved, SavedLayer};
use crate::outbox::Outbox;

/// Eviction looks at every chunk, so it frees a sixteenth of the cache at a time, or this much.
const MAX_EVICTION_BYTES: u64 = 256 << 20;

#[derive(Debug)]
pub struct Cache {
    limit_bytes: AtomicU64,
    total_bytes: Arc<AtomicU64>,
    mount_point: PathBuf,
    /// Held while opening, closing and evicting. It is taken before a layer's lock, and never by a read.
    idle: Mutex<IdleFiles>,
    open: RwLock<Open>,
    epoch: Instant,
}

#[derive(Debug, Default)]
struct Open {
    by_digest: HashMap<Digest, Arc<Layer>>,
    by_number: HashMap<u64, Arc<Layer>>,
    ever_opened: u64,
}

impl Cache {
    pub fn new(directory: &Path, limit_bytes: u64, mount_point: &Path, keeps_pins: bool) -> io::Result<Self> {
        let total_bytes = Arc::<AtomicU64>::default();
        let idle = IdleFiles::open(directory, total_bytes.clone(), keeps_pins)?;
        Ok(Self {
            limit_bytes: limit_bytes.into(),
            total_bytes,
            mount_point: mount_point.into(),
            idle: Mutex::new(idle),
            open: RwLock::default(),
            epoch: Instant::now(),
        })
    }

    pub fn shrink_to_limit(&self) -> io::Result<()> {
        self.shrink_to(self.limit_bytes()).map(drop)
    }

    pub fn set_limit(&self, limit_bytes: u64) {
        self.limit_bytes.store(limit_bytes, Relaxed);
    }

    fn limit_bytes(&self) -> u64 {
        self.limit_bytes.load(Relaxed)
    }

    fn layers(&self) -> Vec<Arc<Layer>> {
        self.open.read().expect(POISONED).by_digest.values().cloned().collect()
    }

    /// The layers that a dead engine may have mounted. Those that it was still opening are closed.
    pub fn hand_over(&self) -> Vec<Inherited> {
        let (announced, rest): (Vec<_>, _) =
            self.layers().into_iter().partition(|layer| layer.view().is_announced);
        rest.iter().for_each(|layer| self.close(layer.digest));
        announced.iter().map(|layer| layer.to_inherited()).collect()
    }

    /// For the next build of this process, once no shard sends orders.
    pub fn save(&self) -> Saved {
        let save = |Inherited { layer, waited, .. }| {
            let open = self.named(&layer)?;
            let state = open.view();
            let index = state.file.index().encode();
            Some(SavedLayer { layer, index, number: open.number, is_resident: state.is_resident, waited })
        };
        let layers = self.hand_over().into_iter().filter_map(save).collect();
        Saved { layers, ever_opened: self.open.read().expect(POISONED).ever_opened }
    }

    /// Reads of a layer that cannot be opened again would fail unseen, so that is an error.
    pub fn restore(&self, Saved { layers, ever_opened }: Saved) -> io::Result<()> {
        self.open.write().expect(POISONED).ever_opened = ever_opened;
        for SavedLayer { layer, index, number, is_resident, waited } in layers {
            let opened = self.open(layer, &index, Some(number), &Outbox::default());
            let layer = opened.map_err(|failure| io::Error::other(failure.message))?;
            let state = &mut *layer.edit();
            (state.is_resident, state.is_announced, state.earlier_wait) = (is_resident, true, waited);
        }
        Ok(())
    }

    pub fn numbered(&self, number: u64) -> Option<Arc<Layer>> {
        self.open.read().expect(POISONED).by_number.get(&number).cloned()
    }

    pub fn handle(&self, order: Order, payload: &[u8], shard: &Outbox, decoder: &mut Decoder) {
        match order {
            Order::Open { layer, whole, record } => match self.open(layer, payload, None, shard) {
                Ok(layer) => {
                    layer.hand_to(shard.clone(), record);
                    self.load(&layer, whole);
                }
                Err(failure) => shard.send([Notice::Opened { layer, outcome: Err(failure) }]),
            },
            Order::Deliver { layer, read, frame_bytes } => {
                let Some(layer) = self.named(&layer) else {
                    return shard.send([Notice::Settled { read }]);
                };
                let mut rest = payload;
                for (position, chunk) in read.chunks.clone().enumerate() {
                    let frame = frame_bytes.as_ref().map_err(Failure::clone).map(|lengths| {
                        rest.split_off(..lengths[position].min(rest.len())).unwrap_or_default()
                    });
                    if let Err(failure) = frame.and_then(|frame| self.accept(&layer, chunk, frame, decoder)) {
                        layer.fail(chunk, &failure);
                    }
                }
                layer.settle(read);
            }
            Order::Noted { layer } => self.named(&layer).iter().for_each(|layer| layer.release_failure()),
            Order::Close { layer } => self.close(layer),
        }
    }

    fn named(&self, digest: &Digest) -> Option<Arc<Layer>> {
        self.open.read().expect(POISONED).by_digest.get(digest).cloned()
    }

    fn open(
        &self,
        digest: Digest,
        index: &[u8],
        number: Option<u64>,
        shard: &Outbox,
    ) -> Result<Arc<Layer>, Failure> {
        if let Some(layer) = self.named(&digest) {
            return Ok(layer);
        }
        let index = Index::decode(index, &digest);
        let index =
            index.ok_or_else(|| Failure::new(Cause::Damage, "its index does not match its digest"))?;
        let mut idle = self.idle.lock().expect(POISONED);
        let file = CacheFile::open(&idle.take(&digest), index).map_err(|error| {
            let _ = idle.put_back(digest);
            Failure::of_disk(error)
        })?;

        let mut open = self.open.write().expect(POISONED);
        open.ever_opened += u64::from(number.is_none());
        let number = number.unwrap_or(fuser::INodeNo::ROOT.0 + open.ever_opened);
        let layer =
            Arc::new(Layer::new(digest, number, file, shard.clone(), self.epoch, self.total_bytes.clone()));
        open.by_digest.insert(digest, layer.clone());
        open.by_number.insert(number, layer.clone());
        Ok(layer)
    }

    /// Asks for what a mount needs, which is the metadata unless the layer is wanted `whole`.
    fn load(&self, layer: &Arc<Layer>, whole: bool) {
        let mut state = layer.edit();
        if whole && !state.is_resident && layer.size_bytes > self.limit_bytes() {
            return state.tell(Notice::Opened { layer: layer.digest, outcome: Err(self.too_small()) });
        }
        state.is_resident |= whole && !state.is_announced;
        let whole = state.is_resident;

        let mut needed: BTreeSet<_> = (0..state.file.index().chunk_count()).collect();
        let was_whole = state.file.is_whole();
        needed.retain(|&chunk| (whole || state.is_metadata(chunk)) && !state.file.verify_leftover(chunk));
        if !was_whole {
            layer.seal_if_whole(&state);
        }
        state.tell(Notice::Needed { layer: layer.digest, chunks: needed.iter().copied().collect() });
        state.opening = Some(needed);
        self.announce_if_loaded(layer, &mut state);
    }

    fn announce_if_loaded(&self, layer: &Layer, state: &mut State) {
        if state.opening.take_if(|needed| needed.is_empty()).is_some() {
            // Even a whole one, or an error of the cache's disk would reach its reader unseen.
            let source = self.mount_point.join(layer.number.to_string());
            let opened = Opened { source, is_lazy: true, cached: state.file.stored_runs() };
            state.is_announced = true;
            state.tell(Notice::Opened { layer: layer.digest, outcome: Ok(opened) });
        }
    }

    fn accept(
        &self,
        layer: &Arc<Layer>,
        chunk: usize,
        frame: &[u8],
        decoder: &mut Decoder,
    ) -> Result<(), Failure> {
        let plain = decoder.decode(&layer.contents.index, chunk, frame);
        let plain =
            plain.ok_or_else(|| Failure::new(Cause::Damage, format!("chunk {chunk} fails its checksum")))?;
        // Threads that pass this at once overshoot the limit by a chunk each.
        if self.total_bytes.load(Relaxed) + CHUNK_BYTES as u64 > self.limit_bytes() {
            self.make_room(layer, self.limit_bytes())?;
        }
        let mut can_evict = true;
        while let Err(failure) = layer.fill(chunk, plain) {
            if !(can_evict && matches!(failure.cause, Cause::NoRoom)) {
                return Err(failure);
            }
            // The disk has less room than the limit allows, and another thread may take what this frees.
            can_evict = self.make_room(layer, self.total_bytes.load(Relaxed)).is_ok();
        }
        let mut state = layer.edit();
        if let Some(needed) = &mut state.opening {
            needed.remove(&chunk);
        }
        self.announce_if_loaded(layer, &mut state);
        Ok(())
    }

    /// Evicts until a chunk, and some more, fits under `ceiling_bytes`.
    fn make_room(&self, asker: &Layer, ceiling_bytes: u64) -> Result<(), Failure> {
        let batch_bytes = (ceiling_bytes / 16).clamp(CHUNK_BYTES as u64, MAX_EVICTION_BYTES);
        let shrunk = self.shrink_to(ceiling_bytes.saturating_sub(batch_bytes)).map_err(Failure::of_disk)?;
        if shrunk.was_crowded {
            asker.view().tell(Notice::Crowded);
        }
        if shrunk.total_bytes + CHUNK_BYTES as u64 > ceiling_bytes { Err(self.too_small()) } else { Ok(()) }
    }

    /// Deletes closed layers first, and then chunks of open ones, both least recently used first.
    fn shrink_to(&self, goal_bytes: u64) -> io::Result<Shrunk> {
        let mut idle = self.idle.lock().expect(POISONED);
        let total_bytes = || self.total_bytes.load(Relaxed);
        while total_bytes() > goal_bytes
            && let Some(path) = idle.take_oldest()
        {
            std::fs::remove_file(path).unwrap_or_else(|error| warn!(%error, "cannot delete a cached layer"));
        }
        let mut left_bytes = total_bytes();
        let was_crowded = left_bytes > goal_bytes;
        if was_crowded {
            let (layers, mut chunks) = (self.layers(), Vec::new());
            for layer in &layers {
                chunks.extend(layer.evictable().into_iter().map(|(used, chunk)| (used, layer, chunk)));
            }
            chunks.sort_unstable_by_key(|(used, ..)| *used);
            for (_, layer, chunk) in chunks {
                layer.evict(chunk)?;
                left_bytes = left_bytes.min(total_bytes());
                if left_bytes <= goal_bytes {
                    break;
                }
            }
        }
        Ok(Shrunk { total_bytes: left_bytes, was_crowded })
    }

    fn close(&self, digest: Digest) {
        let mut idle = self.idle.lock().expect(POISONED);
        let mut open = self.open.write().expect(POISONED);
        let Some(layer) = open.by_digest.remove(&digest) else { return };
        open.by_number.remove(&layer.number);
        drop(open);
        layer.close();
        idle.put_back(digest).unwrap_or_else(|error| warn!(%error, "a cached layer has gone"));
    }

    fn too_small(&self) -> Failure {
        let limit_mb = self.limit_bytes() >> 20;
        Failure::new(Cause::NoRoom, format!("the layers in use do not fit the cache_size_mb of {limit_mb}"))
    }
}

struct Shrunk {
    total_bytes: u64,
    /// Whether open layers had to give up chunks.
    was_crowded: bool,
}
