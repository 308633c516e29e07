//! The queue for a node's GPUs, under arbitrary histories.

use std::collections::{BTreeMap, VecDeque};

use dsec_sched::Ticket;
use dsec_sched::gpus::{Holder, Queue};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const GPUS: usize = 4;
const MAX_SHARING: usize = 3;

type Wish = (&'static str, usize, Holder);

fn wish() -> impl Strategy<Value = Wish> {
    (
        select(&["a", "b"][..]),
        1..=GPUS,
        select(&[Holder::SharingCall, Holder::ExclusiveCall, Holder::Sandbox][..]),
    )
}

struct Node {
    queue: Queue,
    waiting: BTreeMap<Ticket, Wish>,
    /// The oldest first.
    held: VecDeque<(Ticket, Wish, Vec<usize>)>,
}

impl Node {
    fn new() -> Self {
        Self { queue: Queue::new(GPUS, MAX_SHARING), waiting: BTreeMap::new(), held: VecDeque::new() }
    }

    fn request(&mut self, wish @ (project, count, holder): Wish) -> Ticket {
        let ticket = self.queue.request(project, count, holder);
        self.waiting.insert(ticket, wish);
        self.grant();
        ticket
    }

    fn end_oldest(&mut self) -> Wish {
        let (ticket, wish, _) = self.held.pop_front().expect("nobody waits while all are free");
        self.queue.withdraw(ticket);
        self.grant();
        wish
    }

    fn grant(&mut self) {
        while let Some((ticket, gpus)) = self.queue.grant_next() {
            let wish = self.waiting.remove(&ticket).unwrap();
            assert_eq!(gpus.len(), wish.1);
            self.held.push_back((ticket, wish, gpus));
        }
        for gpu in 0..GPUS {
            let holders: Vec<_> = self.held.iter().filter(|(.., gpus)| gpus.contains(&gpu)).collect();
            let shares = |(ticket, wish, _): &&(_, Wish, _)| {
                wish.2 == Holder::SharingCall && self.queue.was_shared(*ticket)
            };
            assert!(holders.len() <= 1 || (holders.len() <= MAX_SHARING && holders.iter().all(shares)));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0xd5ec), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nobody_starves_in_a_crowd_that_comes_again_at_once(crowd in vec(wish(), 1..20), newcomer in wish()) {
        let mut node = Node::new();
        crowd.iter().for_each(|wish| _ = node.request(*wish));
        let ticket = node.request(newcomer);
        for _ in 0..crowd.len().pow(2) + 20 {
            let wish = node.end_oldest();
            node.request(wish);
        }
        prop_assert!(!node.waiting.contains_key(&ticket));
        while !node.held.is_empty() {
            node.end_oldest();
        }
        prop_assert_eq!((node.waiting.len(), node.queue.load().wanted), (0, 0));
    }
}

#[test]
fn calls_overtake_one_that_waits_for_a_sandbox_but_sandboxes_do_not() {
    let mut node = Node::new();
    let wishes =
        [(1, Holder::Sandbox), (GPUS, Holder::Sandbox), (1, Holder::Sandbox), (1, Holder::ExclusiveCall)];
    let [_, large, small, _] = wishes.map(|(count, holder)| node.request(("a", count, holder)));
    assert_eq!(node.waiting.keys().copied().collect::<Vec<_>>(), [large, small]);
}

#[test]
fn a_failed_gpu_is_given_to_nobody() {
    let mut node = Node::new();
    node.queue.set_failed(0, true);
    let all = node.request(("a", GPUS, Holder::SharingCall));
    node.request(("a", GPUS - 1, Holder::SharingCall));
    assert_eq!((node.queue.unsatisfiable(), &node.held[0].2[..]), (Some(all), &[1, 2, 3][..]));
}
