//! The fault runs themselves. `make test-faults` runs far more seeds.

use dsec_simulator::faults::{Bug, Promise, run, run_all};

const SEEDS: std::ops::Range<u64> = 0..200;

#[test]
fn no_seed_breaks_a_promise_and_every_kind_of_fault_is_met() {
    let coverage =
        run_all(SEEDS, None).unwrap_or_else(|broken| panic!("{}\n{broken}", broken.trace.join("\n")));
    let faults =
        ["crashes", "torn tails", "writes failed", "clients lost", "repeats", "agents killed", "compactions"];
    for what in faults.into_iter().chain([
        "adoptions",
        "rollbacks",
        "crashes in a rollback",
        "results",
        "pauses",
        "commands forked",
        "reclaims interrupted",
    ]) {
        assert!(coverage.0.get(what) > Some(&0), "no {what} in {coverage:?}");
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let trace = || run_all(SEEDS, Some(Bug::LosesAWrite)).unwrap_err().trace;
    assert_eq!(trace(), trace());
}

#[test]
fn a_mistake_of_the_drivers_is_found_and_its_seed_finds_it_again() {
    let cases = [
        (Bug::LosesAWrite, Promise::AcknowledgedSandboxIsKept),
        (Bug::RunsAHeldStepAgain, Promise::CommandRunsOnce),
        (Bug::KeepsAPermit, Promise::NothingLeaks),
        (Bug::ShowsAFaultUnrecorded, Promise::NoResultIsTainted),
        (Bug::RollsBackUnrecorded, Promise::RollbackIsWhole),
    ];
    for (bug, promise) in cases {
        let broken =
            SEEDS.filter_map(|seed| run(seed, Some(bug)).err()).find(|broken| broken.promise == promise);
        let seed = broken.unwrap_or_else(|| panic!("{bug:?} broke no {promise:?}")).seed;
        assert!(run(seed, None).is_ok());
    }
}
