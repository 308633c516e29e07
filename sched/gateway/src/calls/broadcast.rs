//! Calls that go to every node.

use std::rc::Rc;

use dsec_proto::link::Received;
use dsec_proto::message::{CollectGarbage, Collected, Done, Paused, Search, Stopped};
use dsec_proto::{Body, Call, Fault, Result, search};
use futures_util::future::{join_all, try_join_all};

use crate::nodes::{Connection, Node};
use crate::state::Gateway;

/// A listing leaves out the nodes that are unreachable. A stop or a pause does what it can, and then says so.
pub async fn by_label(gateway: &Gateway, call: &Call, request: Body) -> Result<Body> {
    let connections = gateway.nodes.settled_connections().await?;
    if matches!(request, Body::List(_) | Body::ListUsage(_)) {
        try_join_all(connections.iter().map(|connection| pass_on(call, connection, request.clone()))).await?;
        return Ok(Done {}.into());
    }
    let missed = missed_node(gateway);
    let (count, verb, answer) = if matches!(request, Body::StopMatching(_)) {
        let count =
            ask_all::<Stopped>(call, &connections, &request).await?.iter().map(|part| part.count).sum();
        (count, "stopped", Stopped { count }.into())
    } else {
        let paused: Paused = ask_all(call, &connections, &request).await?.into_iter().sum();
        (paused.count, "paused", paused.into())
    };
    missed.map_or(Ok(answer), |fault| {
        Err(Fault { message: format!("{count} were {verb}, but {fault}"), ..fault })
    })
}

pub async fn search(gateway: &Gateway, call: &Call, request: Search) -> Result<Done> {
    let (limit, connections) = (request.limit()?, gateway.nodes.settled_connections().await?);
    if let Some(fault) = missed_node(gateway).filter(|_| request.needs_all_nodes) {
        return Err(Fault { message: format!("the search would be incomplete, since {fault}"), ..fault });
    }
    let parts =
        try_join_all(connections.iter().map(|connection| connection.open(call, request.clone()))).await?;
    search::merge(call, &parts, limit).await
}

fn missed_node(gateway: &Gateway) -> Option<Fault> {
    let is_missed = |node: &Rc<Node>| node.is_expected() && node.current_connection().is_none();
    gateway.nodes.all().into_iter().find(is_missed).map(|node| node.unreachable())
}

/// One after another, since each lets go of its idle layers and then sweeps the one store.
pub async fn collect_garbage(gateway: &Gateway) -> Result<Collected> {
    let mut sum = Collected::default();
    for connection in gateway.nodes.settled_connections().await? {
        let Collected { layers, stored_bytes } = connection.link.ask(CollectGarbage {}).await?;
        sum = Collected { layers: sum.layers + layers, stored_bytes: sum.stored_bytes + stored_bytes };
    }
    Ok(sum)
}

async fn pass_on(call: &Call, connection: &Connection, request: Body) -> Result<()> {
    let part = connection.open(call, request).await?;
    while let Received::More(item) = part.receive().await? {
        call.send(item).await?;
    }
    Ok(())
}

/// One node's fault does not cancel the others' work.
async fn ask_all<T: TryFrom<Body, Error = Fault>>(
    call: &Call,
    connections: &[Connection],
    request: &Body,
) -> Result<Vec<T>> {
    let ask = async |connection: &Connection| connection.open(call, request.clone()).await?.expect().await;
    join_all(connections.iter().map(ask)).await.into_iter().collect()
}
