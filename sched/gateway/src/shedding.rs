//! Bounds the memory that clients hold. A slow reader holds up only its own calls, each at a small window. This is for
//! those that have thousands of them.

use std::time::Duration;

use dsec_proto::{Code, Fault, Link};
use tokio::time::sleep;

use crate::state::Gateway;
use crate::state::clients::CLOSE_TIMEOUT;

const PERIOD: Duration = Duration::from_millis(25);

pub async fn run<T>(gateway: &Gateway) -> T {
    let (clients, most) = (&gateway.clients, gateway.options.max_buffered_bytes);
    loop {
        sleep(PERIOD).await;
        let (mut excess_bytes, mut without_calls) = (clients.held_bytes().saturating_sub(most), Vec::new());
        let mut links = if excess_bytes > 0 { most_to_blame_last(clients.links()) } else { Vec::new() };
        while let Some(link) = links.pop().filter(|_| excess_bytes > 0) {
            let held_bytes = link.held_bytes();
            let message = format!(
                "the gateway holds {} MiB for this connection, and at most {} MiB for all: read faster, or make fewer calls at once",
                held_bytes >> 20,
                most >> 20
            );
            let fault = Fault::new(Code::Overloaded, message);
            match link.refuse_calls(excess_bytes, &fault) {
                0 => without_calls.push((link, held_bytes, fault)),
                refused => gateway.counters.shed_calls.update(|count| count + refused as u64),
            }
            excess_bytes = excess_bytes.saturating_sub(held_bytes);
        }
        if !without_calls.is_empty() {
            sleep(CLOSE_TIMEOUT).await;
        }
        for (link, _, fault) in
            without_calls.into_iter().filter(|(link, before, _)| link.held_bytes() > before / 2)
        {
            link.refuse(fault);
            gateway.counters.shed_clients.update(|count| count + 1);
        }
    }
}

/// If slow clients hold most of the memory, they go first, since each of many may hold less than a good one.
fn most_to_blame_last(links: Vec<Link>) -> Vec<Link> {
    let mut links: Vec<_> = links.into_iter().map(|it| (it.is_held_up(), it.held_bytes(), it)).collect();
    let held_by = |slow| links.iter().filter(|link| link.0 == slow).map(|link| link.1).sum::<usize>();
    let slow_hold_most = held_by(true) > held_by(false);
    links.sort_by_key(|(is_slow, held_bytes, _)| (*is_slow && slow_hold_most, *held_bytes));
    links.into_iter().map(|(.., link)| link).collect()
}
