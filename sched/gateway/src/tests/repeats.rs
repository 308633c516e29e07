//! However often a create is sent, and by whichever gateway, it has one sandbox.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use dsec_proto::Code;
use dsec_proto::message::Create;
use dsec_sched::quota::Quota;
use futures_lite::future::{self, zip};
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::cluster::{Cluster, NODE_TIMEOUT, for_seeds, keyed, request, until_reported};
use crate::stand_in::ORPHAN_TIMEOUT;

#[test]
fn a_repeat_finds_the_sandbox_whose_answer_was_lost() {
    for_seeds(10, async || {
        let (cluster, request) = (Cluster::start(&[5; 3]).await, request());
        let lose_node = async {
            let first = cluster.half_made().await;
            cluster.host_of(&first).hang_up();
            first
        };
        let (outcome, first) = zip(cluster.operator(0).create(request.clone()), lose_node).await;
        assert!(outcome.unwrap_err().is_loss());

        let again = cluster.operator(1).create(Create { is_repeat: true, ..request }).await.unwrap();
        assert_eq!(again, first);
        sleep(2 * ORPHAN_TIMEOUT).await;
        assert_eq!(cluster.sandboxes(), [first].into());
    });
}

#[test]
fn a_repeat_goes_on_without_a_lost_node_and_stops_its_sandbox_later() {
    for_seeds(10, async || {
        let cluster = Cluster::start(&[5; 3]).await;
        let lose_node = async {
            let first = cluster.half_made().await;
            cluster.host_of(&first).go_down();
            first
        };
        let (second, first) = zip(cluster.operator(0).create_with_repeats(request()), lose_node).await;
        let second = second.unwrap();
        assert_eq!(cluster.sandboxes(), [first.clone(), second.clone()].into());
        assert_ne!(first, second);

        // Long before the node would give up on it.
        cluster.host_of(&first).come_back();
        until_reported().await;
        assert_eq!(cluster.sandboxes(), [second].into());
    });
}

#[test]
fn a_create_that_its_client_cancels_leaves_nothing() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[1]).await;
        let client = cluster.operator(0);
        let create = async { panic!("it ended early: {:?}", client.create(request()).await) };
        future::or(create, cluster.half_made()).await;
        until_reported().await;
        assert_eq!(cluster.loads(), [0]);
    });
}

#[test]
fn one_key_sent_by_both_gateways_at_once_has_one_sandbox() {
    for_seeds(10, async || {
        let cluster = Cluster::start(&[5; 4]).await;
        let clients = [cluster.operator(0), cluster.operator(1)];
        let ids = try_join_all((0..6).map(|index| clients[index % 2].create(keyed("job")))).await.unwrap();
        assert_eq!(BTreeSet::from_iter(ids), cluster.sandboxes());
        assert_eq!(cluster.sandboxes().len(), 1);
    });
}

#[test]
fn a_key_never_gets_a_second_sandbox_while_any_one_node_is_away() {
    for_seeds(5, async || {
        let cluster = Cluster::start(&[5; 4]).await;
        let key = format!("job-{}", fastrand::u32(..));
        let sandbox = cluster.operator(0).create(keyed(&key)).await.unwrap();
        for host in cluster.hosts.iter() {
            host.go_down();
            sleep(2 * NODE_TIMEOUT).await;
            let again = cluster.operator(1).create(keyed(&key)).await.map_err(|fault| fault.code);
            let holds_it = host.node.id == cluster.host_of(&sandbox).node.id;
            assert_eq!(again, if holds_it { Err(Code::Unavailable) } else { Ok(sandbox.clone()) });
            host.come_back();
            until_reported().await;
        }
        assert_eq!(cluster.sandboxes(), [sandbox].into());
    });
}

#[test]
fn a_key_that_its_homes_have_never_seen_is_found_by_its_hash() {
    for_seeds(10, async || {
        let (cluster, key) = (Cluster::start(&[5; 6]).await, fastrand::u32(..).to_string());
        let first = cluster.direct(0).create(keyed(&key)).await.unwrap();
        assert_eq!(cluster.operator(0).create(keyed(&key)).await.unwrap(), first);
        assert_eq!(cluster.sandboxes(), [first].into());
    });
}

#[test]
fn a_key_is_unlocked_while_others_of_its_batch_still_wait() {
    for_seeds(3, async || {
        let cluster = Cluster::start(&[1]).await;
        let (client, start) = (cluster.operator(0), Instant::now());
        let twice =
            async |key| (client.create(keyed(key)).await, cluster.operator(1).create(keyed(key)).await);
        let (first, again) = future::or(twice("one"), twice("other")).await;
        assert_eq!(first.unwrap(), again.unwrap());
        assert!(start.elapsed() < Duration::from_secs(1));
    });
}

#[test]
fn a_stalled_journal_holds_up_only_the_keys_that_met_it_first() {
    for_seeds(3, async || {
        let cluster = Cluster::start(&[5; 4]).await;
        let (client, _stall) = (cluster.operator(0), cluster.hosts[0].node.journal.lock().await);
        client.create(keyed("first")).await.unwrap();
        for key in 0..10 {
            let start = Instant::now();
            client.create(keyed(&key.to_string())).await.unwrap();
            assert!(start.elapsed() < Duration::from_millis(500));
        }
        assert_eq!(cluster.sandboxes().len(), 11);
    });
}

#[test]
fn each_project_has_keys_of_its_own() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[5; 2]).await;
        for project in ["one", "other"] {
            cluster.add_project(project, Quota::default());
            cluster.member(0, project).create(keyed("job")).await.unwrap();
        }
        assert_eq!(cluster.sandboxes().len(), 2);
    });
}

#[test]
fn under_random_faults_the_sandboxes_that_remain_are_those_that_were_acknowledged() {
    const KEYS: u32 = 8;
    let up_to = |most: Duration| sleep(most.mul_f64(fastrand::f64()));
    for_seeds(40, async || {
        let cluster = Cluster::start(&[30; 4]).await;
        let clients = [cluster.operator(0), cluster.operator(1)];
        // One node at a time, which is what keys are promised to survive.
        let faults = async {
            for _ in 0..6 {
                let host = fastrand::choice(cluster.hosts.iter()).unwrap();
                cluster.half_made().await;
                host.go_down();
                up_to(if fastrand::u8(..4) == 0 { 2 * NODE_TIMEOUT } else { Duration::from_millis(50) })
                    .await;
                host.come_back();
                sleep(Duration::from_secs(1)).await;
            }
            std::future::pending().await
        };
        let create = async |_| {
            up_to(Duration::from_secs(10)).await;
            let key = fastrand::bool().then(|| fastrand::u32(..KEYS).to_string());
            let mut request = key.as_deref().map_or_else(request, keyed);
            loop {
                match fastrand::choice(&clients).unwrap().create_with_repeats(request.clone()).await {
                    Ok(id) => return (key.or(request.attempt), id),
                    Err(fault) => assert!(fault.retryable, "{fault:?}"),
                }
                request.is_repeat = true;
                sleep(Duration::from_secs(1)).await;
            }
        };
        let made = future::or(join_all((0..60).map(create)), faults).await;

        let mut by_name = HashMap::new();
        for (name, id) in made {
            assert_eq!(*by_name.entry(name).or_insert(id.clone()), id, "a key has two sandboxes");
        }
        cluster.hosts.iter().for_each(|host| host.come_back());
        sleep(ORPHAN_TIMEOUT + Duration::from_secs(1)).await;
        assert_eq!(cluster.sandboxes(), by_name.into_values().collect());
    });
}
