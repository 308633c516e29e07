//! The overcommit policy on a model of a node, under arbitrary histories.

use std::time::Duration;

use dsec_sched::{Admission, Capacity, Headroom, Reading, Thresholds, Ticket, choose_to_reclaim};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Event {
    /// It will use this percentage of the allowance, as late as the window lets it.
    Request {
        percent: u64,
    },
    Stop(Index),
    Wait {
        ms: u64,
    },
    Measure,
}

fn thresholds() -> impl Strategy<Value = Thresholds> {
    (0..500_u64, 0..500_u64, 0..200_u64, 1..1000_u64).prop_map(|(reclaim, queue, allowance, window_ms)| {
        Thresholds {
            reclaim_below_bytes: reclaim,
            queue_below_bytes: queue,
            max_stall: 0.1,
            burst_allowance_bytes: allowance,
            burst_window: Duration::from_millis(window_ms),
        }
    })
}

fn readings() -> impl Strategy<Value = Reading> {
    (0..500_u64, 0..500_u64, 0.0..0.2).prop_map(|(free_bytes, cached, stall)| Reading {
        available_bytes: free_bytes + cached,
        free_bytes,
        stall,
    })
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        4 => (0..=100_u64).prop_map(|percent| Event::Request { percent }),
        1 => any::<Index>().prop_map(Event::Stop),
        2 => (0..400_u64).prop_map(|ms| Event::Wait { ms }),
        2 => Just(Event::Measure),
    ];
    vec(event, 0..200)
}

fn has_room(thresholds: Thresholds, reading: Reading) -> bool {
    let mut headroom = Headroom::new(thresholds);
    headroom.observe(reading, Duration::ZERO);
    headroom.has_room()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_burst_within_its_allowance_eats_the_reserve(thresholds in thresholds(), total in 500..2000_u64, events in events()) {
        let Thresholds { queue_below_bytes: reserve, burst_allowance_bytes: allowance, burst_window, .. } = thresholds;
        let mut admission = Admission::new(Capacity { permits: 1000, queue: 0, cores: 1 });
        let (mut headroom, mut now) = (Headroom::new(thresholds), Duration::ZERO);
        let mut waiting = Vec::new();
        // Each with its bytes, and the time from which a reading shows them.
        let mut admitted: Vec<(Ticket, u64, Duration)> = Vec::new();
        for event in events {
            match event {
                Event::Request { percent } => waiting.push((admission.request("default", 1).unwrap(), allowance * percent / 100)),
                Event::Stop(_) if admitted.is_empty() => {}
                Event::Stop(index) => {
                    let (ticket, ..) = admitted.remove(index.index(admitted.len()));
                    admission.withdraw(ticket);
                    headroom.withdraw(ticket);
                }
                Event::Wait { ms } => now += Duration::from_millis(ms),
                Event::Measure => {
                    let used: u64 = admitted.iter().filter(|(.., shown)| *shown <= now).map(|(_, bytes, _)| bytes).sum();
                    headroom.observe(Reading { available_bytes: total - used, free_bytes: 0, stall: 0.0 }, now);
                    // Once a burst has settled, only what it uses counts.
                    if admitted.iter().all(|(.., shown)| *shown <= now) {
                        prop_assert_eq!(headroom.has_room(), total - used >= reserve + allowance);
                    }
                }
            }
            while headroom.has_room() && let Some((ticket, _)) = admission.admit_next() {
                headroom.admitted(ticket, now);
                let (first, bytes) = waiting.remove(0);
                prop_assert_eq!(ticket, first);
                admitted.push((ticket, bytes, now + burst_window));
            }
            prop_assert!(admitted.iter().map(|(_, bytes, _)| bytes).sum::<u64>() + reserve <= total);
        }
    }

    #[test]
    fn work_waits_only_while_reclaim_is_asked_for_and_that_makes_room(thresholds in thresholds(), reading in readings()) {
        let shortfall = thresholds.shortfall_bytes(reading);
        prop_assert!(has_room(thresholds, reading) || shortfall > 0);
        let after = Reading {
            available_bytes: reading.available_bytes + shortfall,
            free_bytes: reading.free_bytes + shortfall,
            ..reading
        };
        prop_assert!(has_room(thresholds, after) && thresholds.shortfall_bytes(after) == 0);
    }

    #[test]
    fn stalls_count_only_when_little_is_free(thresholds in thresholds(), free_bytes in 0..1000_u64) {
        let calm = Reading { available_bytes: 1 << 20, free_bytes, stall: 0.05 };
        let is_much_free = free_bytes >= thresholds.queue_below_bytes + thresholds.burst_allowance_bytes;
        prop_assert!(has_room(thresholds, calm));
        prop_assert_eq!(has_room(thresholds, Reading { stall: 0.5, ..calm }), is_much_free);
    }

    #[test]
    fn the_longest_idle_are_chosen_and_no_more_than_needed(sandboxes in vec((0..100_u64, 0..50_u64), 0..30), shortfall in 0..600_u64) {
        let idle = sandboxes.iter().map(|(idle_s, _)| Duration::from_secs(*idle_s)).enumerate().collect();
        let mut asked = Vec::new();
        let chosen = choose_to_reclaim(idle, shortfall, |index| {
            asked.push(*index);
            sandboxes[*index].1
        });
        prop_assert_eq!(&asked, &chosen);
        let spared: Vec<_> = (0..sandboxes.len()).filter(|index| !chosen.contains(index)).collect();
        prop_assert!(chosen.is_sorted_by(|a, b| sandboxes[*a].0 >= sandboxes[*b].0));
        prop_assert!(chosen.iter().all(|chosen| spared.iter().all(|other| sandboxes[*chosen].0 >= sandboxes[*other].0)));
        let held = |some: &[usize]| some.iter().map(|index| sandboxes[*index].1).sum::<u64>();
        prop_assert!(spared.is_empty() || held(&chosen) >= shortfall);
        prop_assert!(chosen.split_last().is_none_or(|(_, fewer)| held(fewer) < shortfall));
    }
}
