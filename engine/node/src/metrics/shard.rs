//! A shard's part of the metrics. It is all in memory.

use super::Sheet;
use crate::shard::Shard;

const STATES: [&str; 5] = ["starting", "running", "paused", "halted", "stopping"];

pub fn measure(shard: &Shard) -> Sheet {
    let mut sheet = Sheet::default();
    sandboxes(shard, &mut sheet);
    seats(shard, &mut sheet);
    pools(shard, &mut sheet);
    journal(shard, &mut sheet);
    shard.counters.measure(shard.layers.fetched(), &mut sheet);
    shard.latencies.measure(&mut sheet);
    sheet.gauge("dsec_connections", "Clients' connections.").add(&[], shard.connections.get() as f64);
    sheet
}

fn sandboxes(shard: &Shard, sheet: &mut Sheet) {
    let states = shard.sandboxes.states();
    let sandboxes = sheet.gauge("dsec_sandboxes", "Sandboxes by state.");
    for state in STATES {
        sandboxes.add(&[("state", state)], states.iter().filter(|other| **other == state).count() as f64);
    }
    let linked = shard.sandboxes.all().iter().filter(|sandbox| sandbox.network.has_address()).count();
    sheet.gauge("dsec_network_links", "Sandboxes that have a link to the router.").add(&[], linked as f64);
}

fn seats(shard: &Shard, sheet: &mut Sheet) {
    for (kind, load) in crate::shard::loads(shard).into_iter().flatten() {
        let labels = [("kind", kind)];
        sheet.gauge("dsec_seats", "How many the node admits at once.").add(&labels, load.seats.into());
        sheet.gauge("dsec_seats_taken", "How many are admitted.").add(&labels, load.taken as f64);
        sheet.gauge("dsec_queued", "How many wait to be admitted.").add(&labels, load.queued as f64);
    }
}

fn pools(shard: &Shard, sheet: &mut Sheet) {
    let (pools, cells, spare) = shard.pools.sizes();
    sheet.gauge("dsec_fncall_pools", "Pools of containers for function calls.").add(&[], pools as f64);
    let family = sheet.gauge("dsec_fncall_cells", "Containers in those pools.");
    family.add(&[("state", "spare")], spare as f64);
    family.add(&[("state", "busy")], cells.saturating_sub(spare) as f64);
}

fn journal(shard: &Shard, sheet: &mut Sheet) {
    let health = shard.ledger.health();
    let help = "What the journal retains, against journal.size_mb and journal.output_size_mb.";
    let retained = sheet.gauge("dsec_journal_bytes", help);
    retained.add(&[("part", "records")], health.size.record_bytes as f64);
    retained.add(&[("part", "output")], health.size.spilled_bytes as f64);
    sheet
        .gauge("dsec_journal_file_bytes", "The files of records, with those not yet compacted away.")
        .add(&[], health.file_bytes as f64);
    sheet
        .gauge("dsec_journal_unwritten_bytes", "Records that wait to be written.")
        .add(&[], health.unwritten_bytes as f64);
    sheet.counter("dsec_journal_records_total", "Records written.").add(&[], health.records_written as f64);
    sheet
        .gauge("dsec_journal_failing", "Shards whose last write to the journal failed.")
        .add(&[], health.is_failing.into());
}
