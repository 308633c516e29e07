//! What one client cannot take from the others.

use std::time::Duration;

use dsec_proto::message::{Create, Done, Fork};
use dsec_proto::{Code, Link};
use futures_util::FutureExt;
use tokio::time::sleep;

use super::cluster::{Cluster, for_seeds, request, until_reported};
use crate::nodes::MAX_CALLS;
use crate::state::clients::Room;

#[test]
fn a_client_cannot_fill_the_link_to_a_node() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[1]).await;
        let (good, silent) = (cluster.operator(0), cluster.operator(0));
        let sandbox = good.create(request()).await.unwrap();
        let mut calls = Vec::new();
        for _ in 0..MAX_CALLS + 10 {
            // The stand-in keeps these waiting for room.
            calls.push(silent.0.call(Fork { sandbox: sandbox.clone(), ..fork() }).await.unwrap());
            sleep(Duration::from_millis(1)).await;
        }
        until_reported().await;
        good.run(&sandbox).await.unwrap();
        assert!(
            cluster.gateways[0].nodes.all()[0].current_connection().unwrap().link.open_calls() < MAX_CALLS
        );
        assert!(!calls[0].was_answered());
        let refused = calls.iter().rfind(|call| call.was_answered()).unwrap();
        assert_eq!(refused.expect::<Done>().await.unwrap_err().code, Code::Overloaded);
    });
}

fn fork() -> Fork {
    Fork { count: 1, timeout_s: Some(60.0), ..Fork::default() }
}

#[test]
fn room_is_made_of_the_project_with_the_most_idle_connections() {
    for_seeds(1, async || {
        let cluster = Cluster::start(&[0]).await;
        ["modest", "greedy"].into_iter().for_each(|name| cluster.add_project(name, Default::default()));
        let clients = ["modest", "greedy", "greedy", "greedy"].map(|project| cluster.member(0, project));
        let _waiting = clients[1].0.call(Create { timeout_s: Some(600.0), ..request() }).await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(cluster.gateways[0].clients.make_room(), Room::Soon);
        sleep(Duration::from_secs(1)).await;
        let is_closed = |link: &Link| link.closed().now_or_never().is_some();
        assert_eq!(clients.each_ref().map(|client| is_closed(&client.0)), [false, false, true, false]);
    });
}
