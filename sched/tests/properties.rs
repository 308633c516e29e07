//! Admission and the lifecycle under arbitrary histories.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use dsec_sched::{
    Admission, Capacity, Ending, Lifecycle, MAX_CALLS, QueueFull, Refusal, Seat, State, Ticket,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Visit {
    Request { cores: u32 },
    Withdraw(Index),
}

#[derive(Clone, Debug)]
enum Event {
    Started,
    BeginCall,
    FinishCall,
    Wait { ms: u64 },
    End(Ending),
}

fn visits() -> impl Strategy<Value = Vec<Visit>> {
    let request = (0..8_u32).prop_map(|cores| Visit::Request { cores });
    vec(prop_oneof![3 => request, 2 => any::<Index>().prop_map(Visit::Withdraw)], 0..200)
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        10 => Just(Event::Started),
        20 => Just(Event::BeginCall),
        30 => Just(Event::FinishCall),
        40 => (0..400_u64).prop_map(|ms| Event::Wait { ms }),
        1 => select(&[Ending::Stopped, Ending::Abandoned, Ending::Lost][..]).prop_map(Event::End),
    ];
    vec(event, 0..100)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn admission_is_fair_bounded_and_wastes_no_seat(seats in 1..6_u32, queue in 0..6_u32, cores in 1..6_u32, visits in visits()) {
        let mut admission = Admission::new(Capacity { seats, queue, cores });
        let mut waiting: VecDeque<(Ticket, u32)> = VecDeque::new();
        let mut seated: Vec<(Ticket, Seat)> = Vec::new();
        for visit in visits {
            match visit {
                Visit::Request { cores } => match admission.request(cores) {
                    Ok(ticket) => waiting.push_back((ticket, cores)),
                    Err(QueueFull) => prop_assert_eq!((seated.len(), waiting.len()), (seats as usize, queue as usize)),
                },
                Visit::Withdraw(_) if seated.is_empty() => {}
                Visit::Withdraw(index) => match index.index(seated.len() + waiting.len()) {
                    at if at < seated.len() => admission.withdraw(seated.remove(at).0),
                    at => admission.withdraw(waiting.remove(at - seated.len()).unwrap().0),
                },
            }
            while let Some((ticket, seat)) = admission.admit_next() {
                let (first, wanted) = waiting.pop_front().unwrap();
                prop_assert_eq!(ticket, first);
                let load = |core: u32| seated.iter().filter(|(_, seat)| seat.cores.contains(&core)).count();
                let (given, passed_over): (Vec<u32>, Vec<u32>) = (0..cores).partition(|core| seat.cores.contains(core));
                prop_assert_eq!(given.len(), wanted.clamp(1, cores) as usize);
                prop_assert!(given.iter().all(|given| passed_over.iter().all(|other| load(*given) <= load(*other))));
                seated.push((ticket, seat));
            }
            let numbers: BTreeSet<u32> = seated.iter().map(|(_, seat)| seat.number).collect();
            prop_assert!(numbers.len() == seated.len() && numbers.iter().all(|number| *number < seats));
            prop_assert!(waiting.len() <= queue as usize);
            prop_assert!(waiting.is_empty() || seated.len() == seats as usize);
        }
    }

    /// Looks at the lifecycle only when it asks to be looked at, as the engine does.
    #[test]
    fn a_sandbox_expires_exactly_when_idle_and_ends_once(ttl_ms in 100..600_u64, events in events()) {
        let ttl = Duration::from_millis(ttl_ms);
        let mut life = Lifecycle::new(ttl);
        let (mut now, mut check) = (Duration::ZERO, Duration::ZERO);
        let (mut expected, mut calls, mut last_active) = (State::Starting, 0, now);
        for event in events {
            match event {
                Event::Started => {
                    life.started(now);
                    if expected == State::Starting {
                        (expected, last_active) = (State::Running, now);
                    }
                }
                Event::BeginCall => {
                    prop_assert_eq!(life.begin_call().is_ok(), expected == State::Running);
                    calls += u32::from(expected == State::Running);
                }
                Event::FinishCall if calls == 0 => {}
                Event::FinishCall => {
                    life.finish_call(now);
                    (calls, last_active) = (calls - 1, now);
                }
                Event::Wait { ms } => {
                    now += Duration::from_millis(ms);
                    while check <= now {
                        match life.next_check(check) {
                            Some(next) => check = next,
                            None => prop_assert!(check == last_active + ttl && life.end(Ending::Expired)),
                        }
                    }
                    if expected == State::Running && calls == 0 && now >= last_active + ttl {
                        expected = State::Ended(Ending::Expired);
                    }
                }
                Event::End(ending) => {
                    let alive = !matches!(expected, State::Ended(_));
                    prop_assert_eq!(life.end(ending), alive);
                    expected = if alive { State::Ended(ending) } else { expected };
                }
            }
            prop_assert_eq!((life.state(), life.calls()), (expected, calls));
        }
    }
}

#[test]
fn calls_past_the_limit_are_refused_until_one_finishes() {
    let mut life = Lifecycle::new(Duration::from_secs(1));
    life.started(Duration::ZERO);
    assert!((0..MAX_CALLS).all(|_| life.begin_call().is_ok()));
    assert_eq!(life.begin_call(), Err(Refusal::TooManyCalls));
    life.finish_call(Duration::ZERO);
    assert_eq!(life.begin_call(), Ok(()));
}
