use crate::{assert_near, ideal};

/// The chance of a wait in an M/M/c queue.
fn erlang_c(servers: u32, offered: f64) -> f64 {
    let blocked = (1..=servers).fold(1.0, |last, count| offered * last / (f64::from(count) + offered * last));
    blocked / (1.0 - offered / f64::from(servers) * (1.0 - blocked))
}

#[test]
fn seats_are_an_m_m_c_queue() {
    for (seats, lifetime) in [(1, 0.6), (8, 6.0)] {
        let outcome = ideal(&format!(
            "duration=300000s; w.sandboxes=300000; node.seats={seats}; w.lifetime={{mean='{lifetime}s'}}"
        ));
        let (waits, drain) = (erlang_c(seats, lifetime), f64::from(seats) / lifetime - 1.0);
        assert_near(outcome.create_latency_s.mean, waits / drain, 0.06);
        assert_near(outcome.create_latency_s.p99, (100.0 * waits).ln() / drain, 0.08);
    }
}

#[test]
fn seats_with_no_queue_lose_what_erlang_b_says_whatever_the_lifetimes() {
    let outcome = ideal(
        "duration=200000s; w.sandboxes=200000; node.seats=3; node.queue=0; w.lifetime={median='1.2131s', p90='4.3698s'}",
    );
    assert_near(outcome.failed_share(), (8.0 / 6.0) / (1.0 + 2.0 + 2.0 + 8.0 / 6.0), 0.02);
}

#[test]
fn littles_law_holds_for_the_living_and_for_the_waiting() {
    let outcome = ideal("duration=100000s; w.sandboxes=200000; node.seats=22; w.lifetime={mean='10s'}");
    assert_near(outcome.mean_concurrency, 2.0 * 10.0, 0.01);
    let waiting =
        outcome.samples.iter().map(|sample| sample.waiting).sum::<f64>() / outcome.samples.len() as f64;
    assert_near(waiting, 2.0 * outcome.create_latency_s.mean, 0.1);
}

#[test]
fn a_launcher_is_an_m_d_1_queue() {
    let outcome = ideal(
        "duration=1000s; w.sandboxes=70000; w.lifetime=1s; node.shards=1; service.launcher=10ms; service.variation=0",
    );
    assert_near(outcome.create_latency_s.mean, 0.01 * (1.0 + 0.7 / (2.0 * 0.3)), 0.04);
}

#[test]
fn a_shared_core_slows_commands_as_an_m_g_1_processor_sharing_queue() {
    let outcome =
        ideal("duration=20000s; w.sandboxes=120000; node.cores=1; w.commands_each=1; w.command_cpu=100ms");
    assert_near(outcome.command_latency_s.mean, 0.1 / (1.0 - 0.6), 0.04);
}

#[test]
fn sampled_commands_agree_with_simulating_each() {
    for sandboxes in [100, 230, 300] {
        let node = format!(
            "duration=0s; node.cores=8; w.sandboxes={sandboxes}; w.job_size={sandboxes}; w.lifetime=3h"
        );
        let [each, sampled] =
            ["each", "sampled"].map(|way| ideal(&format!("{node}; commands={way}")).command_latency_s);
        assert_near(sampled.count as f64, each.count as f64, 0.03);
        assert_near(sampled.mean, each.mean, 0.06);
        assert_near(sampled.p50, each.p50, 0.12);
        assert_near(sampled.p99, each.p99, 0.12);
    }
}

#[test]
fn gpus_are_an_m_m_c_queue_whose_servers_sharing_multiplies() {
    for (gpus, shares) in [(8, false), (2, true)] {
        let outcome = ideal(&format!(
            "duration=200000s; w.sandboxes=200000; w.lifetime={{mean='6s'}}; \
             cluster.gpu_nodes=1; node.gpus={gpus}; w.gpus=1; w.shares_gpus={shares}"
        ));
        assert_near(outcome.create_latency_s.mean, erlang_c(8, 6.0) / (8.0 / 6.0 - 1.0), 0.08);
        assert_near(outcome.waited_s.gpus, 200_000.0 * outcome.create_latency_s.mean, 0.01);
    }
}
