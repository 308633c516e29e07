use dsec_simulator::Outcome;

use crate::{assert_near, ideal, load, run};

/// A twentieth of the report's cluster, for an hour.
fn small(settings: &str) -> Outcome {
    let hour = "duration=1h; surge.start=20min; surge.length=5min; surge.sandboxes=15000; cluster.nodes=8; \
        workload.container.sandboxes=27000; workload.container.job_size=300; workload.microvm.sandboxes=3000";
    run(&load("paper", &format!("{hour}; {settings}")).unwrap())
}

#[test]
fn a_seed_gives_one_outcome() {
    let json = |seed| {
        serde_json::to_string(&small(&format!("seed={seed}; failures.every=10min")).summary()).unwrap()
    };
    assert!(json(1) == json(1) && json(1) != json(2));
}

#[test]
fn each_mechanism_moves_what_it_is_for() {
    let on = small("");
    let eager = small("mechanisms.lazy_loading=false");
    assert!(
        eager.fetched_bytes > 8.0 * on.fetched_bytes
            && eager.create_latency_s.p50 > 10.0 * on.create_latency_s.p50
    );
    assert!(small("mechanisms.memory_sharing=false").at_peak.memory_share > 1.1 * on.at_peak.memory_share);
    let cold = small("mechanisms.prefer_cached=false");
    assert!(cold.cache_hit_share < on.cache_hit_share && cold.fetched_bytes > 1.2 * on.fetched_bytes);
    assert!(small("node.cache=0B").fetched_bytes > on.fetched_bytes);
    assert!(small("cluster.store_bandwidth=5GB/s").create_latency_s.p99 > 5.0 * on.create_latency_s.p99);

    let spread = |outcome: &Outcome| outcome.at_peak.most_on_a_node - outcome.at_peak.fewest_on_a_node;
    let [chosen, blind] =
        [3, 1].map(|size| small(&format!("mechanisms.prefer_cached=false; cluster.sample={size}")));
    assert!(spread(&blind) > 2.0 * spread(&chosen));

    let [reclaiming, not] =
        [true, false].map(|is_on| small(&format!("node.memory=700GB; mechanisms.reclaim={is_on}")));
    assert!(
        not.reclaimed_bytes == 0.0 && reclaiming.peak_concurrency as f64 > 1.1 * not.peak_concurrency as f64
    );
}

#[test]
fn burst_nodes_take_only_eligible_overflow() {
    assert_eq!(small("cluster.burst_nodes=4").created_on_burst_nodes, 0);
    let (alone, helped) = (small("node.seats=1400"), small("node.seats=1400; cluster.burst_nodes=4"));
    assert!(alone.failed_share() > 0.01 && helped.failed_share() == 0.0 && helped.created_on_burst_nodes > 0);
    let barred = "workload.container.may_burst=false; workload.microvm.may_burst=false";
    assert_eq!(small(&format!("node.seats=1400; cluster.burst_nodes=4; {barred}")).created_on_burst_nodes, 0);
}

#[test]
fn latency_sensitive_commands_do_not_feel_the_others() {
    for way in ["each", "sampled"] {
        let p50 = |is_sensitive| {
            let text = format!(
                "duration = '0 s'\ncommands = '{way}'\ncluster.nodes = 1\nnode.cores = 4\nservice.command = '1 ms'\n\
                 service.command_wait = '0 s'\nservice.best_effort_share = '0%'\n\
                 [workload.quick]\nsandboxes = 20\nlifetime = '10 min'\npreempted = 0\nthink_time = '0.2 s'\ncommand_cpu = '10 ms'\nlatency_sensitive = {is_sensitive}\n\
                 [workload.heavy]\nsandboxes = 40\nlifetime = '10 min'\npreempted = 0\nthink_time = '1 s'\ncommand_cpu = '5 s'"
            );
            run(&load(&text, "").unwrap()).command_latency_s.p50
        };
        assert!(p50(true) < 0.013 && p50(false) > 0.05, "{way}: {} and {}", p50(true), p50(false));
    }
}

#[test]
fn a_quota_caps_concurrency_and_a_pause_frees_memory_and_lengthens_a_life() {
    let capped = ideal("w.sandboxes=20000; w.quota=25");
    assert!(capped.peak_concurrency == 25 && capped.refused.quota > 0);

    let job = "duration=0s; w.job_size=1000; w.memory=1GB; w.lifetime=10min; w.preempted=100%";
    let paused = ideal(&format!("{job}; w.pause=5min"));
    assert_near(paused.completion_s, 900.0, 0.01);
    assert_near(paused.reclaimed_bytes, 1e12, 0.01);
    assert_eq!(ideal(&format!("{job}; w.pause=2h")).ended_early.expired, 1000);
}

/// A run checks its own invariants, and one that fails names its seed. `DSEC_SIM_SEEDS` asks for more.
#[test]
fn a_sweep_of_seeds_with_faults_keeps_every_invariant() {
    let (seeds, mut seen) =
        (std::env::var("DSEC_SIM_SEEDS").map_or(200, |count| count.parse().unwrap()), [0; 7]);
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let choices = [
            "cluster.nodes: 1 2 7",
            "cluster.burst_nodes: 0 2",
            "cluster.gateways: 1 3",
            "cluster.poll_period: 0.1s 20s",
            "cluster.store_bandwidth: 1GB/s 1TB/s",
            "node.seats: 5 60 3200",
            "node.queue: 0 20 35000",
            "node.memory: 4GB 30GB 1TB",
            "node.cores: 1 8",
            "node.cache: 0B 1TB",
            "failures.every: 20s 3min",
            "failures.repair: 0s 1min",
            "commands: each sampled",
            "mechanisms.reclaim: true false",
            "mechanisms.lazy_loading: true true false",
            "mechanisms.memory_sharing: true false",
            "w.quota: 0 0 40",
            "w.timeout: 0.05s 5s 2min",
            "w.preempted: 0 60%",
            "w.pause: 1min 2h",
            "w.commands_each: 0 0 3",
        ];
        let choose = |(key, values): (&str, &str)| {
            format!("{key}={};", random.choice(values.split(' ').collect::<Vec<_>>()).unwrap())
        };
        let settings: String =
            choices.iter().filter_map(|choice| choice.split_once(": ")).map(choose).collect();
        let text = "duration = '10 min'\n[workload.w]\nsandboxes = 600\njob_size = { mean = 60 }\nlifetime = { mean = '2 min' }\nbases = 9\n\
            [workload.other]\nsandboxes = 100\njob_size = 10\nlifetime = '1 min'\nlatency_sensitive = true";
        let Outcome { refused, ended_early: early, created_on_burst_nodes, .. } =
            run(&load(text, &format!("{settings} seed={seed}")).unwrap());
        let counts = [
            refused.timeout,
            refused.no_room,
            refused.quota,
            early.node_failed,
            early.out_of_memory,
            early.expired,
            created_on_burst_nodes,
        ];
        seen.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }
    assert!(!seen.contains(&0), "the sweep missed a way to fail: {seen:?}");
}

#[test]
fn work_done_ahead_delays_only_the_creates_that_find_no_spare() {
    let node =
        "node.cores=2; node.shards=1; service.variation=0; service.launcher=1ms; service.create_ahead=9ms";
    assert_near(ideal(node).create_latency_s.p99, 0.001, 0.01);
    let burst = ideal(&format!("{node}; node.spares=2; w.sandboxes=12; w.job_size=12; w.submit_rate=1e9/s"));
    assert_near(burst.create_latency_s.max, 2.0 * 0.001 + 10.0 * 0.01, 0.05);
}

#[test]
fn waits_have_tails_and_a_first_command_costs_more() {
    let outcome = ideal(
        "w.sandboxes=20000; w.commands_each=4; w.command_cpu=0s; service.variation=0; service.command=1ms; \
         service.first_command=2ms; service.create_wait={ median = '1 ms', p99 = '10 ms' }",
    );
    assert_near(outcome.create_latency_s.p50, 0.001, 0.05);
    assert_near(outcome.create_latency_s.p99, 0.01, 0.1);
    assert_near(outcome.command_latency_s.mean, 0.0015, 0.01);
}

#[test]
fn best_effort_commands_keep_their_share_of_a_core_from_a_create() {
    let outcome = ideal(
        "node.cores=1; service.variation=0; service.launcher=10ms; service.best_effort_share=20%; w.sandboxes=2; \
         w.job_size=2; w.submit_rate=1/s; w.commands_each=1; w.command_cpu=5s",
    );
    assert_near(outcome.create_latency_s.max, 0.01 / 0.8, 0.01);
}

#[test]
fn commands_that_crowd_the_cores_slow_admission() {
    let job = "w.sandboxes=60; w.job_size=60; w.submit_rate=5/s; w.commands_each=1; w.command_cpu=10s";
    let longest = |cores| ideal(&format!("{job}; w.think_time=0s; node.cores={cores}")).create_latency_s.max;
    assert!(longest(64) < 0.001 && longest(1) > 5.0, "{} and {}", longest(64), longest(1));
}
