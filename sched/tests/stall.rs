//! The fair clock, on programs whose every millisecond is known.

use std::time::Duration;

use dsec_sched::stall::{Lap, Meter, Outage, Sample};

const SPAN_MS: u64 = 23;

/// `program` gives, for each millisecond, its runnable threads and the cores that it gets. Gives the seconds counted.
fn counted_s(cores_limit: f64, seconds: u64, program: impl Fn(u64) -> (u32, f64)) -> f64 {
    let (mut meter, mut cpu_ms, mut counted) = (Meter::new(cores_limit, Duration::ZERO), 0.0, Duration::ZERO);
    for time_ms in 1..=1000 * seconds {
        let (cores_wanted, cores_got) = program(time_ms);
        cpu_ms += cores_got;
        if time_ms % SPAN_MS == 0 {
            let cpu_used = Duration::from_secs_f64(cpu_ms / 1000.0);
            let sample = Sample { cpu_used, cores_wanted, ..Sample::default() };
            counted += meter.lap(Duration::from_millis(time_ms), &sample).counted;
        }
    }
    counted.as_secs_f64()
}

#[track_caller]
fn assert_near(counted_s: f64, expected_s: f64) {
    assert!((counted_s - expected_s).abs() < 0.15, "{counted_s} s were counted, not {expected_s}");
}

#[test]
fn all_time_counts_on_an_idle_node() {
    assert_near(counted_s(2.0, 10, |_| (0, 0.0)), 10.0);
    assert_near(counted_s(2.0, 10, |_| (1, 1.0)), 10.0);
    assert_near(counted_s(2.0, 10, |ms| if ms % 10 < 5 { (1, 1.0) } else { (0, 0.0) }), 10.0);
}

#[test]
fn a_sandboxs_own_limit_is_its_own_doing() {
    assert_near(counted_s(2.0, 10, |_| (64, 2.0)), 10.0);
    assert_near(counted_s(0.25, 10, |ms| (1, if ms % 100 < 25 { 1.0 } else { 0.0 })), 10.0);
}

#[test]
fn waiting_for_a_core_does_not_count() {
    assert_near(counted_s(1.0, 16, |ms| (1, if ms % 32 < 4 { 1.0 } else { 0.0 })), 2.0);
    assert_near(counted_s(2.0, 16, |_| (8, 0.5)), 4.0);
    assert_near(counted_s(1.0, 16, |_| (1, 0.0)), 0.0);
}

#[test]
fn sleep_counts_under_overload_too() {
    assert_near(counted_s(1.0, 10, |ms| if ms % 100 < 20 { (0, 0.0) } else { (1, 0.125) }), 3.0);
}

/// One lap each 500 ms, with the store's oldest read waiting since the start.
fn laps(threads: &[&[(i32, bool)]]) -> Vec<Lap> {
    let mut meter = Meter::new(1.0, Duration::ZERO);
    let lap = |(index, threads): (u32, &&[(i32, bool)])| {
        let now = Duration::from_millis(500) * index;
        meter.lap(now, &Sample { threads: threads.to_vec(), store_wait: Some(now), ..Sample::default() })
    };
    (1..).zip(threads).map(lap).collect()
}

#[test]
fn only_its_own_waits_for_the_store_hold_it_back() {
    let (blocked, asleep): (&[_], &[_]) = (&[(7, true)], &[(7, false)]);
    let counted = |laps: Vec<Lap>| laps.iter().map(|lap| lap.counted).sum::<Duration>();
    assert_eq!(counted(laps(&[blocked; 4])), Duration::ZERO);
    assert_eq!(counted(laps(&[asleep; 4])), Duration::from_secs(2));
}

#[test]
fn a_reader_that_is_killed_in_an_outage_is_noticed() {
    let blocked: &[_] = &[(7, true)];
    let outages = |laps: Vec<Lap>| laps.iter().map(|lap| lap.outage).collect::<Vec<_>>();
    assert_eq!(outages(laps(&[blocked, blocked, blocked, &[]]))[2..], [Outage::Waiting, Outage::GivenUp]);
    assert_eq!(outages(laps(&[blocked, &[]])), [Outage::None; 2]);
}

#[test]
fn a_wait_for_the_disk_counts_unless_it_gets_nowhere() {
    let counted = |progress_ms: fn(u64) -> u64| {
        let mut meter = Meter::new(1.0, Duration::ZERO);
        let lap = |index| {
            let sample =
                Sample { disk_wait: Some(Duration::from_millis(progress_ms(index))), ..Sample::default() };
            meter.lap(Duration::from_secs(index), &sample).counted
        };
        (1..=4).map(lap).sum::<Duration>().as_secs()
    };
    assert_eq!((counted(|_| 7), counted(|index| index)), (0, 4));
}
