//! Admission and the lifecycle under arbitrary histories.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use dsec_sched::{
    Admission, Capacity, Ending, Lifecycle, MAX_CALLS, Permit, QueueFull, Refusal, State, Ticket,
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
    Pause { ttl_ms: u64 },
    Resume,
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
        8 => (1..900_u64).prop_map(|ttl_ms| Event::Pause { ttl_ms }),
        15 => Just(Event::Resume),
        40 => (0..400_u64).prop_map(|ms| Event::Wait { ms }),
        1 => select(&[Ending::Stopped, Ending::Abandoned, Ending::Lost][..]).prop_map(Event::End),
    ];
    vec(event, 0..100)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn admission_is_fair_bounded_and_wastes_no_permit(permits in 1..6_u32, queue in 0..6_u32, cores in 1..6_u32, visits in visits()) {
        let mut admission = Admission::new(Capacity { permits, queue, cores });
        let mut waiting: VecDeque<(Ticket, u32)> = VecDeque::new();
        let mut admitted: Vec<(Ticket, Permit)> = Vec::new();
        for visit in visits {
            match visit {
                Visit::Request { cores } => match admission.request("default", cores) {
                    Ok(ticket) => waiting.push_back((ticket, cores)),
                    Err(QueueFull) => prop_assert_eq!((admitted.len(), waiting.len()), (permits as usize, queue as usize)),
                },
                Visit::Withdraw(_) if admitted.is_empty() => {}
                Visit::Withdraw(index) => match index.index(admitted.len() + waiting.len()) {
                    at if at < admitted.len() => admission.withdraw(admitted.remove(at).0),
                    at => admission.withdraw(waiting.remove(at - admitted.len()).unwrap().0),
                },
            }
            while let Some((ticket, permit)) = admission.admit_next() {
                let (first, wanted) = waiting.pop_front().unwrap();
                prop_assert_eq!(ticket, first);
                let load = |core: u32| admitted.iter().filter(|(_, permit)| permit.cores.contains(&core)).count();
                let (given, passed_over): (Vec<u32>, Vec<u32>) = (0..cores).partition(|core| permit.cores.contains(core));
                prop_assert_eq!(given.len(), wanted.clamp(1, cores) as usize);
                prop_assert!(given.iter().all(|given| passed_over.iter().all(|other| load(*given) <= load(*other))));
                admitted.push((ticket, permit));
            }
            let numbers: BTreeSet<u32> = admitted.iter().map(|(_, permit)| permit.number).collect();
            prop_assert!(numbers.len() == admitted.len() && numbers.iter().all(|number| *number < permits));
            prop_assert!(waiting.len() <= queue as usize);
            prop_assert!(waiting.is_empty() || admitted.len() == permits as usize);
        }
    }

    #[test]
    fn restored_permits_are_never_given_out(permits in 1..12_u32, restored in vec((0..12_u32, vec(0..8_u32, 1..3)), 0..12), leaving in vec(any::<Index>(), 0..12)) {
        let mut admission = Admission::new(Capacity { permits, queue: 100, cores: 4 });
        let mut admitted: Vec<_> = restored.into_iter().map(|(number, cores)| (admission.restore(Permit { number, cores }, 1), number)).collect();
        prop_assert!((0..30).all(|_| admission.request("default", 1).is_ok()));
        for index in leaving {
            while let Some((ticket, permit)) = admission.admit_next() {
                prop_assert!(admitted.len() < permits as usize);
                prop_assert_eq!(Some(permit.number), (0..).find(|free| admitted.iter().all(|(_, taken)| taken != free)));
                admitted.push((ticket, permit.number));
            }
            prop_assert!(admitted.len() >= permits as usize);
            admission.withdraw(admitted.remove(index.index(admitted.len())).0);
        }
    }

    /// Looks at the lifecycle only when it asks to be looked at, as the engine does.
    #[test]
    fn a_sandbox_expires_exactly_when_idle_and_ends_once(ttl_ms in 100..600_u64, events in events()) {
        let ttl = Duration::from_millis(ttl_ms);
        let mut life = Lifecycle::new(ttl);
        let (mut now, mut check) = (Duration::ZERO, Duration::ZERO);
        let (mut expected, mut calls, mut last_active) = (State::Starting, 0, now);
        let (mut pause_ends, mut time_paused) = (now, Duration::ZERO);
        for event in events {
            match event {
                Event::Started => {
                    life.started(now);
                    if expected == State::Starting {
                        (expected, last_active) = (State::Running, now);
                    }
                }
                Event::BeginCall => {
                    let is_alive = matches!(expected, State::Running | State::Paused);
                    prop_assert_eq!(life.begin_call().is_ok(), is_alive);
                    calls += u32::from(is_alive);
                }
                Event::FinishCall if calls == 0 => {}
                Event::FinishCall => {
                    life.finish_call(now);
                    (calls, last_active) = (calls - 1, now);
                }
                Event::Pause { ttl_ms } => {
                    let ttl = Duration::from_millis(ttl_ms);
                    prop_assert_eq!(life.pause(now, ttl), expected == State::Running);
                    if expected == State::Running {
                        (expected, pause_ends, check) = (State::Paused, now + ttl, now);
                    }
                }
                Event::Resume => {
                    prop_assert_eq!(life.resume(now), expected == State::Paused);
                    if expected == State::Paused {
                        (expected, last_active, check) = (State::Running, now, now);
                    }
                }
                Event::Wait { ms } => {
                    let expiry = if expected == State::Paused { pause_ends } else { last_active + ttl };
                    time_paused += Duration::from_millis(if expected == State::Paused { ms } else { 0 });
                    now += Duration::from_millis(ms);
                    while check <= now {
                        match life.next_check(check) {
                            Some(next) => check = next,
                            None => prop_assert!(check == expiry && life.end(Ending::Expired)),
                        }
                    }
                    if (expected == State::Paused || (expected == State::Running && calls == 0)) && now >= expiry {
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
            prop_assert!(matches!(expected, State::Ended(_)) || life.time_paused(now) == time_paused);
            let runs_a_command = expected == State::Running && calls > 0;
            prop_assert!(!runs_a_command || life.reclaimable_for(now + Duration::from_secs(3600)).is_none());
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

#[test]
fn an_idle_sandbox_gives_up_its_memory_once_and_then_seldom() {
    let (mut life, at) = (Lifecycle::new(Duration::from_secs(3600)), Duration::from_secs);
    life.started(at(10));
    assert_eq!((life.reclaimable_for(at(10)), life.reclaimable_for(at(15))), (None, Some(at(5))));
    life.note_reclaimed(at(15));
    assert_eq!((life.reclaimable_for(at(74)), life.reclaimable_for(at(75))), (None, Some(at(65))));
    life.begin_call().unwrap();
    life.finish_call(at(20));
    assert_eq!(life.reclaimable_for(at(22)), Some(at(2)));
}
