//! The fetch queue's policy.

use std::collections::HashSet;
use std::iter::from_fn;

use dsec_cache::queue::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LAYERS: usize = 14;
const CHUNKS: usize = 48;

fn starts(queue: &mut Queue) -> Vec<(usize, usize, bool)> {
    from_fn(|| queue.start()).map(|read| (read.chunks.start, read.chunks.end, read.is_guess)).collect()
}

#[test]
fn adjacent_misses_merge_and_repeated_ones_share_a_read() {
    let mut queue = Queue::default();
    let layer = queue.add(CHUNKS);
    [8, 7, 9, 8, 20, 0, 1].into_iter().for_each(|chunk| queue.miss(layer, chunk));
    assert_eq!(starts(&mut queue), [(7, 10, false), (20, 21, false), (0, 1, false), (1, 2, false)]);
    queue.miss(layer, 8);
    assert_eq!(starts(&mut queue), []);
}

#[test]
fn a_sequential_reader_waits_for_few_of_its_chunks() {
    let mut queue = Queue::default();
    let layer = queue.add(1000);
    let (mut fetched, mut misses) = (HashSet::new(), 0);
    for chunk in 0..1000 {
        if !fetched.contains(&chunk) {
            misses += 1;
            queue.miss(layer, chunk);
            while let Some(read) = queue.start() {
                fetched.extend(read.chunks.clone());
                queue.finish(&read);
            }
        }
    }
    assert!(misses < 50, "{misses}");
}

#[test]
fn a_layer_whose_reads_hang_leaves_room_for_another() {
    let mut queue = Queue::default();
    let (stalled, other) = (queue.add(1000), queue.add(CHUNKS));
    (0..1000).for_each(|chunk| queue.miss(stalled, chunk));
    assert_eq!(starts(&mut queue).len(), MAX_READS_PER_LAYER);
    queue.miss(other, 5);
    assert_eq!(starts(&mut queue), [(5, 6, false)]);
}

#[derive(Clone, Debug)]
enum Step {
    Miss(usize, usize),
    Prefetch(usize, Vec<usize>),
    Start,
    Finish(usize),
    Reopen(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let (layer, chunk) = (0..LAYERS, 0..CHUNKS + 4);
    prop_oneof![
        8 => (layer.clone(), chunk.clone()).prop_map(|(layer, chunk)| Step::Miss(layer, chunk)),
        2 => (layer.clone(), prop::collection::vec(chunk, 0..12)).prop_map(|(layer, chunks)| Step::Prefetch(layer, chunks)),
        10 => Just(Step::Start),
        3 => any::<usize>().prop_map(Step::Finish),
        1 => layer.prop_map(Step::Reopen),
    ]
}

/// What an observer knows of a queue.
#[derive(Default)]
struct Model {
    queue: Queue,
    reading: Vec<Read>,
    /// Missed, and not yet in a read.
    owed: HashSet<(Key, usize)>,
    ever_read: HashSet<(Key, usize)>,
}

impl Model {
    fn is_reading(&self, key: Key, chunk: usize) -> bool {
        self.reading.iter().any(|read| read.key == key && read.chunks.contains(&chunk))
    }

    fn count(&self, which: impl Fn(&Read) -> bool) -> usize {
        self.reading.iter().filter(|read| which(read)).count()
    }

    fn start(&mut self) -> bool {
        let could_serve_demand = self.reading.len() < MAX_READS
            && self.owed.iter().any(|(key, _)| self.count(|read| read.key == *key) < MAX_READS_PER_LAYER);
        let read = self.queue.start();
        assert_eq!(read.as_ref().is_some_and(|read| !read.is_guess), could_serve_demand, "demand goes first");
        let Some(read) = read else { return false };

        assert!((1..=MAX_CHUNKS_PER_READ).contains(&read.chunks.len()) && read.chunks.end <= CHUNKS);
        assert!(read.chunks.start > 0 || read.chunks.len() == 1, "chunk 0 is stored apart");
        let key = read.key;
        for chunk in read.chunks.clone() {
            assert!(!self.is_reading(key, chunk), "misses share a read");
            assert_eq!(self.owed.remove(&(key, chunk)), !read.is_guess);
            assert!(self.ever_read.insert((key, chunk)) || !read.is_guess, "no guess is made twice");
        }
        if read.chunks.start > 0 && read.chunks.len() < MAX_CHUNKS_PER_READ && !read.is_guess {
            assert!(!self.owed.contains(&(key, read.chunks.end)), "adjacent misses merge");
        }
        self.reading.push(read);
        assert!(self.reading.len() <= MAX_READS && self.count(|read| read.is_guess) <= MAX_GUESSES);
        assert!(self.count(|read| read.key == key) <= MAX_READS_PER_LAYER);
        assert!(self.count(|read| read.key == key && read.is_guess) <= MAX_GUESSES_PER_LAYER);
        true
    }

    fn finish(&mut self, which: usize) -> bool {
        let Some(which) = which.checked_rem(self.reading.len()) else { return false };
        self.queue.finish(&self.reading.swap_remove(which));
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_miss_is_read_once_before_any_guess_and_within_the_limits(steps in prop::collection::vec(step(), 0..500)) {
        let mut model = Model::default();
        let mut keys = [(); LAYERS].map(|()| model.queue.add(CHUNKS));
        for step in steps {
            match step {
                Step::Miss(layer, chunk) => {
                    model.queue.miss(keys[layer], chunk);
                    if chunk < CHUNKS && !model.is_reading(keys[layer], chunk) {
                        model.owed.insert((keys[layer], chunk));
                    }
                }
                Step::Prefetch(layer, chunks) => model.queue.prefetch(keys[layer], chunks),
                Step::Start => _ = model.start(),
                Step::Finish(which) => _ = model.finish(which),
                Step::Reopen(layer) => {
                    model.queue.remove(keys[layer]);
                    model.owed.retain(|(key, _)| *key != keys[layer]);
                    keys[layer] = model.queue.add(CHUNKS);
                }
            }
        }
        while model.start() || model.finish(0) {}
        prop_assert!(model.owed.is_empty());
    }
}
