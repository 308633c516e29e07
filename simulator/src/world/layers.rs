//! A node's cache of layers, and the store behind it.
//!
//! A create waits for the start of each layer, or for all of it without lazy loading. That takes its turn on the
//! node's link and its share of the store. The rest of what is read comes later, and holds up only the store.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::sandbox::Stage;
use super::{Event, World};
use crate::pool::Class;

/// As many as a real node reports.
const REPORTED_IMAGES: usize = 2048;

#[derive(Debug, Default)]
pub struct Cache {
    layers: FxHashMap<u32, Layer>,
    bytes: f64,
    /// Those that nobody used at some time, the longest ago first, each with its count of releases then.
    idle: VecDeque<(u32, u32)>,
    reported: VecDeque<u32>,
    /// For those whose start is on its way: who waits for it.
    waiting: FxHashMap<u32, Vec<u32>>,
    link_busy_until: f64,
}

#[derive(Debug, Default)]
struct Layer {
    bytes: f32,
    users: u32,
    releases: u32,
    is_reported: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Fetch {
    node: u32,
    life: u32,
    layer: u32,
    link_done: f64,
}

impl World<'_> {
    pub(super) fn hold_layers(&mut self, slot: u32) {
        let (workload, key, (base, workspace)) =
            (self.workload(slot), self.sandboxes[slot].node, self.sandboxes[slot].order.layers);
        let shares = match self.scenario.mechanisms.lazy_loading {
            true => (workload.start_share.min(workload.read_share), workload.read_share),
            false => (1.0, 1.0),
        };
        let mut layers_left = 0;
        for (number, size) in [(base, workload.base_size)]
            .into_iter()
            .chain(workspace.map(|number| (number, workload.workspace_size)))
        {
            let node = &mut self.nodes[key as usize];
            let is_new = !node.cache.layers.contains_key(&number);
            let layer = node
                .cache
                .layers
                .entry(number)
                .or_insert(Layer { bytes: (size * shares.1) as f32, ..Layer::default() });
            layer.users += 1;
            if layer.users == 1 && number == base && self.scenario.mechanisms.memory_sharing {
                node.memory.used += workload.shared_memory.round();
            }
            node.cache.bytes += if is_new { f64::from(layer.bytes) } else { 0.0 };
            if !std::mem::replace(&mut layer.is_reported, true) {
                self.report_image(key, number);
            }
            self.statistics.layers_wanted += 1;
            self.statistics.layers_missed += u64::from(is_new);
            if is_new && size > 0.0 {
                self.fetch(key, number, size * shares.0, size * (shares.1 - shares.0));
            }
            if let Some(waiting) = self.nodes[key as usize].cache.waiting.get_mut(&number) {
                waiting.push(slot);
                layers_left += 1;
            }
        }
        self.evict(key);
        self.sandboxes[slot].stage = Stage::Fetching { layers_left };
        if layers_left == 0 {
            self.queue(slot);
        }
    }

    pub(super) fn release_layers(&mut self, slot: u32) {
        let (shared, (base, workspace)) =
            (self.workload(slot).shared_memory.round(), self.sandboxes[slot].order.layers);
        let (is_sharing, node) = (self.scenario.mechanisms.memory_sharing, self.node_of(slot));
        for number in [base].into_iter().chain(workspace) {
            let layer = node.cache.layers.get_mut(&number).expect("a layer in use is never evicted");
            layer.users -= 1;
            if layer.users == 0 {
                layer.releases += 1;
                node.cache.idle.push_back((number, layer.releases));
                node.memory.used -= if is_sharing && number == base { shared } else { 0.0 };
            }
        }
    }

    fn evict(&mut self, key: u32) {
        let cache = &mut self.nodes[key as usize].cache;
        while cache.bytes > self.scenario.node.cache
            && let Some((number, releases)) = cache.idle.pop_front()
        {
            if cache.layers.get(&number).is_some_and(|layer| (layer.users, layer.releases) == (0, releases)) {
                cache.bytes -= cache.layers.remove(&number).map_or(0.0, |layer| f64::from(layer.bytes));
            }
        }
    }

    fn report_image(&mut self, key: u32, image: u32) {
        if !self.scenario.mechanisms.prefer_cached {
            return;
        }
        let cache = &mut self.nodes[key as usize].cache;
        cache.reported.push_back(image);
        let oldest = (cache.reported.len() > REPORTED_IMAGES).then(|| cache.reported.pop_front()).flatten();
        oldest
            .and_then(|oldest| cache.layers.get_mut(&oldest))
            .into_iter()
            .for_each(|layer| layer.is_reported = false);
        for gateway in &mut self.gateways {
            gateway
                .image_news
                .extend([(key, image, true)].into_iter().chain(oldest.map(|oldest| (key, oldest, false))));
        }
    }

    fn fetch(&mut self, key: u32, layer: u32, first_bytes: f64, later_bytes: f64) {
        let (rate, node) = (self.scenario.node.fetch_rate, &mut self.nodes[key as usize]);
        node.cache.waiting.insert(layer, Vec::new());
        node.cache.link_busy_until = node.cache.link_busy_until.max(self.now) + first_bytes / rate;
        let fetch = Fetch { node: key, life: node.life, layer, link_done: node.cache.link_busy_until };
        self.store.add(self.now, Class::First, first_bytes / rate, Some(fetch));
        if later_bytes > 0.0 {
            self.store.add(self.now, Class::First, later_bytes / rate, None);
        }
        self.outcome.fetched_bytes += first_bytes + later_bytes;
        self.store.new_alarm().into_iter().for_each(|time| self.events.push(time, Event::Store));
    }

    pub(super) fn finish_reads(&mut self) {
        while let Some(read) = self.store.take_finished(self.now) {
            let arrival = |fetch: &Fetch| fetch.link_done.max(self.now) + self.scenario.cluster.store_latency;
            read.into_iter().for_each(|fetch| self.events.push(arrival(&fetch), Event::Fetched(fetch)));
        }
        self.store.new_alarm().into_iter().for_each(|time| self.events.push(time, Event::Store));
    }

    pub(super) fn finish_fetch(&mut self, Fetch { node, life, layer, .. }: Fetch) {
        let node = &mut self.nodes[node as usize];
        let waiting = if node.life == life { node.cache.waiting.remove(&layer) } else { None };
        for slot in waiting.unwrap_or_default() {
            match &mut self.sandboxes[slot].stage {
                Stage::Fetching { layers_left: left @ 2.. } => *left -= 1,
                _ => self.queue(slot),
            }
        }
    }
}
