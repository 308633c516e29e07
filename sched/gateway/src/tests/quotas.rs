//! What creates, forks and function calls are charged.

use std::cell::Cell;
use std::time::Duration;

use dsec_proto::message::{Charge, Create};
use dsec_proto::{Code, Result};
use dsec_sched::quota::{Amount, Quota, Resource};
use futures_lite::future::zip;
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::cluster::{Cluster, NODE_TIMEOUT, for_seeds, keyed, request, until_reported};

/// With the project `lab`, which has this one limit.
async fn cluster_with(capacities: &[u32], resource: Resource, limit: u64) -> Cluster {
    let (cluster, mut quota) = (Cluster::start(capacities).await, Quota::default());
    quota[resource] = Some(limit);
    cluster.add_project("lab", quota);
    cluster
}

fn is_over_quota<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|fault| fault.code == Code::QuotaExceeded)
}

#[test]
fn a_burst_gets_exactly_its_quota() {
    for_seeds(5, async || {
        let cluster = cluster_with(&[20; 3], Resource::Sandboxes, 5).await;
        let client = cluster.member(0, "lab");
        let outcomes = join_all((0..12).map(|_| client.create(request()))).await;
        assert_eq!(outcomes.iter().filter(|outcome| is_over_quota(outcome)).count(), 7);
        assert_eq!(cluster.sandboxes().len(), 5);
        // The other gateway has it from the nodes' reports.
        assert!(is_over_quota(&cluster.member(1, "lab").create(request()).await));
    });
}

#[test]
fn a_stop_makes_room_for_the_very_next_create() {
    for_seeds(5, async || {
        let cluster = cluster_with(&[5; 2], Resource::Sandboxes, 1).await;
        let client = cluster.member(0, "lab");
        for _ in 0..5 {
            client.stop(&client.create(request()).await.unwrap()).await;
        }
        until_reported().await;
        assert_eq!(cluster.gateways[0].quotas.used("lab").sandboxes, 0);
    });
}

#[test]
fn a_project_counts_against_the_one_above_it() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[5], Resource::Sandboxes, 1).await;
        cluster.add_project("lab/rl", Quota::default());
        cluster.member(0, "lab/rl").create(request()).await.unwrap();
        assert!(is_over_quota(&cluster.member(0, "lab").create(request()).await));
    });
}

#[test]
fn a_key_finds_its_sandbox_when_the_quota_is_used_up() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[5; 2], Resource::Sandboxes, 1).await;
        let client = cluster.member(0, "lab");
        let first = client.create(keyed("job")).await.unwrap();
        assert_eq!(client.create(keyed("job")).await, Ok(first));
    });
}

#[test]
fn an_unreachable_node_holds_none_of_a_quota() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[5; 2], Resource::Sandboxes, 1).await;
        let client = cluster.member(0, "lab");
        cluster.host_of(&client.create(request()).await.unwrap()).go_down();
        sleep(2 * NODE_TIMEOUT).await;
        client.create(request()).await.unwrap();
        assert_eq!(cluster.loads(), [1, 1]);
    });
}

#[test]
fn creates_and_copies_share_a_rate() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[50], Resource::CreatesPer1000S, 2_000).await;
        let (client, start) = (cluster.member(0, "lab"), Instant::now());
        let originals = try_join_all((0..10).map(|_| client.create(request()))).await.unwrap();
        // Two a second, and a project may be a second ahead.
        assert_eq!(start.elapsed().as_secs(), 4);
        client.fork(&originals[0], 10, "fork").await.unwrap();
        client.create(request()).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), 9);
    });
}

#[test]
fn each_copy_is_charged_its_originals_limits() {
    for (resource, room_for_four) in
        [(Resource::Sandboxes, 4), (Resource::CpuMillis, 8000), (Resource::MemoryMb, 400)]
    {
        for_seeds(1, async || {
            let cluster = cluster_with(&[20; 2], resource, room_for_four).await;
            let client = cluster.member(0, "lab");
            let limited = Create { cpu_cores_limit: Some(2.0), memory_limit_mb: Some(100), ..request() };
            let original = client.create(limited.clone()).await.unwrap();
            assert!(is_over_quota(&client.fork(&original, 4, "too many").await), "{resource:?}");
            client.fork(&original, 3, "enough").await.unwrap();
            // Before the node has reported the copies.
            assert!(is_over_quota(&client.create(limited).await), "{resource:?}");
            assert_eq!(cluster.host_of(&original).node.sandboxes().len(), 4);
        });
    }
}

#[test]
fn a_fork_that_fails_gives_its_charge_back() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[2], Resource::Sandboxes, 4).await;
        let client = cluster.member(0, "lab");
        let original = client.create(request()).await.unwrap();
        assert_eq!(client.fork(&original, 3, "fork").await.unwrap_err().code, Code::Overloaded);
        assert_eq!(cluster.gateways[0].quotas.used("lab").sandboxes, 1);
    });
}

#[test]
fn a_repeated_fork_gets_the_copies_that_fill_its_quota() {
    for_seeds(3, async || {
        let cluster = cluster_with(&[20], Resource::Sandboxes, 4).await;
        let client = cluster.member(0, "lab");
        let original = client.create(request()).await.unwrap();
        let lose_node = async { cluster.host_of(&cluster.half_made().await).hang_up() };
        assert!(zip(client.fork(&original, 3, "fork"), lose_node).await.0.unwrap_err().is_loss());
        sleep(Duration::from_secs(1)).await;

        let before = cluster.sandboxes();
        let copies = client.fork(&original, 3, "fork").await.unwrap();
        assert_eq!(before, copies.into_iter().chain([original]).collect());
        assert_eq!(cluster.sandboxes(), before);
    });
}

#[test]
fn the_attempt_of_an_earlier_fork_buys_no_new_copies() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[20], Resource::Sandboxes, 3).await;
        let client = cluster.member(0, "lab");
        let original = client.create(request()).await.unwrap();
        let copies = client.fork(&original, 2, "fork").await.unwrap();
        assert!(is_over_quota(&client.fork(&original, 3, "fork").await));
        client.stop(&copies[0]).await;
        assert!(is_over_quota(&client.fork(&original, 2, "fork").await));
        assert_eq!(cluster.loads(), [2]);
    });
}

#[test]
fn a_burst_on_two_gateways_gets_exactly_its_quota() {
    for_seeds(10, async || {
        let cluster = cluster_with(&[20; 3], Resource::Sandboxes, 7).await;
        let clients = [cluster.member(0, "lab"), cluster.member(1, "lab")];
        let create = async |_| {
            sleep(Duration::from_millis(fastrand::u64(..700))).await;
            clients[fastrand::usize(..2)].create(request()).await
        };
        let outcomes = join_all((0..20).map(create)).await;
        assert_eq!(outcomes.iter().filter(|outcome| is_over_quota(outcome)).count(), 13);
        assert_eq!(cluster.sandboxes().len(), 7);
    });
}

#[test]
fn two_gateways_share_a_rate_whichever_node_is_lost() {
    for lost in 0..3 {
        for_seeds(1, async || {
            let cluster = cluster_with(&[50; 3], Resource::CreatesPer1000S, 2_000).await;
            cluster.add_project("lab/rl", Quota::default());
            let clients = [cluster.member(0, "lab"), cluster.member(1, "lab/rl")];
            for _ in 0..2 {
                let start = Instant::now();
                try_join_all((0..20).map(|index| clients[index % 2].create(request()))).await.unwrap();
                assert_eq!(start.elapsed().as_secs(), 9);
                cluster.hosts[lost].go_down();
                until_reported().await;
            }
        });
    }
}

fn charge(is_fncall: bool, timeout_s: f64) -> Charge {
    Charge { amount: Amount::of(1000, 100, 0).used_by("lab").into(), is_fncall, timeout_s }
}

#[test]
fn function_calls_wait_for_the_room_that_sandboxes_leave() {
    for_seeds(5, async || {
        let cluster = cluster_with(&[5; 3], Resource::Sandboxes, 4).await;
        cluster.member(0, "lab").create(request()).await.unwrap();
        let (running, most) = (Cell::new(0), Cell::new(0));
        let run = async |index: usize| {
            let _room = cluster.hosts[index % 3].node.charge(charge(true, 600.0)).await.unwrap();
            running.update(|count| count + 1);
            most.update(|most| most.max(running.get()));
            sleep(Duration::from_millis(fastrand::u64(1..3000))).await;
            running.update(|count| count - 1);
        };
        join_all((0..100).map(run)).await;
        assert_eq!(most.get(), 3);
        until_reported().await;
        assert!(cluster.gateways.iter().all(|gateway| gateway.quotas.used("lab").sandboxes == 1));
    });
}

#[test]
fn a_backlog_of_function_calls_does_not_starve_a_create() {
    for_seeds(5, async || {
        let cluster = cluster_with(&[5], Resource::Sandboxes, 2).await;
        let run = async |_| {
            let _room = cluster.hosts[0].node.charge(charge(true, 600.0)).await.unwrap();
            sleep(Duration::from_millis(fastrand::u64(100..300))).await;
        };
        let create = async {
            sleep(Duration::from_secs(2)).await;
            cluster.member(0, "lab").create(request()).await.unwrap();
        };
        zip(join_all((0..100).map(run)), create).await;
    });
}

#[test]
fn a_function_call_keeps_its_room_from_both_gateways() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[5; 2], Resource::MemoryMb, 150).await;
        let (node, small) = (&cluster.hosts[0].node, Create { memory_limit_mb: Some(100), ..request() });
        let room = node.charge(charge(true, 1.0)).await.unwrap();
        for gateway in 0..2 {
            assert!(is_over_quota(&cluster.member(gateway, "lab").create(small.clone()).await));
        }
        for is_fncall in [true, false] {
            assert!(is_over_quota(&node.charge(charge(is_fncall, 5.0)).await));
        }
        drop(room);
        cluster.member(1, "lab").create(small).await.unwrap();
    });
}

#[test]
fn function_calls_and_a_workers_creates_share_the_rate() {
    for_seeds(1, async || {
        let cluster = cluster_with(&[5; 2], Resource::CreatesPer1000S, 2_000).await;
        let start = Instant::now();
        let ask = |index: usize| cluster.hosts[index % 2].node.charge(charge(index < 10, 60.0));
        try_join_all((0..20).map(ask)).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), 9);
    });
}
