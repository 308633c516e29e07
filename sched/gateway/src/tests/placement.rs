//! Which node a create goes to.

use std::time::Duration;

use dsec_proto::Code;
use dsec_proto::message::{Create, Done, Drain, Pair};
use futures_lite::future::zip;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::cluster::{Client, Cluster, START_TIME, for_seeds, request, until_reported};

async fn create_many(client: &Client, count: usize) -> Vec<String> {
    try_join_all((0..count).map(|_| client.create(request()))).await.unwrap()
}

async fn set_draining(client: &Client, node: u32, is_draining: bool) {
    client.0.ask::<Done>(Drain { node, is_draining, wait_s: 0.0 }).await.unwrap();
}

#[test]
fn a_burst_is_spread_before_any_node_reports_it() {
    for_seeds(5, async || {
        let cluster = Cluster::start(&[100; 4]).await;
        create_many(&cluster.operator(0), 200).await;
        assert!(cluster.loads().iter().all(|load| (45..=55).contains(load)), "{:?}", cluster.loads());
    });
}

#[test]
fn a_create_spills_to_the_next_node_if_its_first_is_full() {
    for_seeds(20, async || {
        let cluster = Cluster::start(&[1; 3]).await;
        create_many(&cluster.operator(0), 2).await;
        // The other gateway's reports still show three empty nodes.
        let start = Instant::now();
        cluster.operator(1).create(request()).await.unwrap();
        assert_eq!(cluster.loads(), [1; 3]);
        assert!(start.elapsed() < 2 * START_TIME, "it waited in a full node's queue");
    });
}

#[test]
fn a_queued_create_finds_room_that_comes_free_on_any_node() {
    for_seeds(20, async || {
        let cluster = Cluster::start(&[1; 3]).await;
        let client = cluster.operator(0);
        let leaver = create_many(&client, 3).await.remove(fastrand::usize(..3));
        let stop_later = async {
            sleep(Duration::from_secs(5)).await;
            client.stop(&leaver).await;
        };
        let (made, ()) = zip(client.create(request()), stop_later).await;
        assert_eq!(cluster.host_of(&made.unwrap()).node.id, cluster.host_of(&leaver).node.id);
    });
}

#[test]
fn a_full_cluster_refuses_a_create_at_its_timeout() {
    for_seeds(5, async || {
        let cluster = Cluster::start(&[1; 3]).await;
        let client = cluster.operator(0);
        create_many(&client, 3).await;
        let start = Instant::now();
        let fault = client.create(Create { timeout_s: Some(20.0), ..request() }).await.unwrap_err();
        assert_eq!((fault.code, start.elapsed().as_secs()), (Code::Overloaded, 20));
        assert_eq!(cluster.loads(), [1; 3]);
    });
}

#[test]
fn a_create_goes_to_the_node_of_the_sandbox_that_it_must_be_near() {
    for_seeds(5, async || {
        let cluster = Cluster::start(&[20; 4]).await;
        let client = cluster.operator(0);
        let first = client.create(request()).await.unwrap();
        for _ in 0..9 {
            client
                .create(Create { labels: vec![Pair::new("dsec.near", &first)], ..request() })
                .await
                .unwrap();
        }
        assert_eq!(cluster.host_of(&first).node.sandboxes().len(), 10);
    });
}

#[test]
fn a_draining_node_keeps_its_sandboxes_and_gets_no_more() {
    for_seeds(10, async || {
        let cluster = Cluster::start(&[50; 2]).await;
        let (client, other) = (cluster.operator(0), cluster.operator(1));
        let kept = client.create(request()).await.unwrap();
        let node = &cluster.host_of(&kept).node;
        set_draining(&client, node.id, true).await;
        // The second gateway has not heard yet, so it is the node that refuses.
        zip(create_many(&client, 10), create_many(&other, 10)).await;
        assert_eq!(node.sandboxes().len(), 1);
        other.run(&kept).await.unwrap();

        set_draining(&client, node.id, false).await;
        create_many(&client, 10).await;
        assert!(node.sandboxes().len() > 1);
    });
}

#[test]
fn a_cluster_that_is_all_draining_says_so() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[5; 2]).await;
        let client = cluster.operator(0);
        zip(set_draining(&client, 0, true), set_draining(&client, 1, true)).await;
        until_reported().await;
        let fault = client.create(request()).await.unwrap_err();
        assert!(fault.code == Code::Unavailable && fault.message.contains("draining"), "{fault}");
    });
}
