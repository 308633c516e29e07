//! Calls for a sandbox, which go by its id.

use dsec_proto::message::{Done, Drain};
use dsec_proto::{Code, SandboxId};
use dsec_sched::quota::Quota;
use futures_lite::future::zip;
use tokio::time::{Instant, sleep};

use super::cluster::{Cluster, NODE_TIMEOUT, START_TIME, for_seeds, request, until_reported};

#[test]
fn any_gateway_finds_a_sandbox_by_its_id() {
    for_seeds(3, async || {
        let cluster = Cluster::start(&[2; 4]).await;
        let (maker, other) = (cluster.operator(0), cluster.operator(1));
        for _ in 0..8 {
            // A stand-in fails a command for a sandbox that is not its own.
            other.run(&maker.create(request()).await.unwrap()).await.unwrap();
        }
        assert_eq!(cluster.loads(), [2; 4]);
    });
}

#[test]
fn an_id_that_names_no_node_is_unknown() {
    for_seeds(1, async || {
        let (cluster, id) = (Cluster::start(&[1]).await, SandboxId::new([7; 10], 99, 0));
        assert_eq!(cluster.operator(0).run(&id.to_string()).await.unwrap_err(), id.unknown());
    });
}

#[test]
fn a_call_waits_for_a_node_that_has_just_gone() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[1; 2]).await;
        let client = cluster.operator(0);
        let sandbox = client.create(request()).await.unwrap();
        let host = cluster.host_of(&sandbox);
        host.go_down();
        sleep(START_TIME).await;
        let come_back = async {
            sleep(NODE_TIMEOUT / 2).await;
            host.come_back();
        };
        zip(client.run(&sandbox), come_back).await.0.unwrap();
    });
}

#[test]
fn calls_for_a_node_that_stays_away_fail_at_once_until_it_returns() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[1; 2]).await;
        let client = cluster.operator(0);
        let (lost, kept) = (client.create(request()).await.unwrap(), client.create(request()).await.unwrap());
        cluster.host_of(&lost).go_down();
        sleep(2 * NODE_TIMEOUT).await;

        let start = Instant::now();
        let fault = client.run(&lost).await.unwrap_err();
        assert!(fault.code == Code::Unavailable && !fault.is_loss(), "{fault:?}");
        assert_eq!(Instant::now(), start);
        client.run(&kept).await.unwrap();

        cluster.host_of(&lost).come_back();
        until_reported().await;
        client.run(&lost).await.unwrap();
    });
}

#[test]
fn only_the_operator_drains() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[1]).await;
        cluster.add_project("lab", Quota::default());
        let fault =
            cluster.member(0, "lab").0.ask::<Done>(Drain { node: 0, is_draining: true, wait_s: 0.0 }).await;
        assert_eq!(fault.unwrap_err().code, Code::Forbidden);
        cluster.operator(0).create(request()).await.unwrap();
    });
}
