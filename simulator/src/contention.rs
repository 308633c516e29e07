//! What a node's commands do to each other, worked out and not simulated.
//!
//! Sandboxes that think and then share the cores are a closed queueing network. The number of commands under way is
//! that of a birth-death chain, whatever the distributions of the two times.

#[derive(Clone, Copy, Debug)]
pub struct Contention {
    /// A command's time over its work, on average.
    pub slowdown: f64,
    pub busy_cores: f64,
}

/// `duty` is the mean work of a command over the mean time between commands.
pub fn among(sandboxes: u32, duty: f64, cores: f64) -> Contention {
    let count = f64::from(sandboxes);
    let unhindered = count * duty / (1.0 + duty);
    if count <= cores || unhindered + 6.0 * unhindered.sqrt() < cores {
        return Contention { slowdown: 1.0, busy_cores: unhindered };
    }
    let (mut weight, mut total, mut running, mut busy) = (1.0, 1.0, 0.0, 0.0);
    for under_way in (1..=sandboxes).map(f64::from) {
        weight *= (count - under_way + 1.0) * duty / under_way.min(cores);
        total += weight;
        running += weight * under_way;
        busy += weight * under_way.min(cores);
        if total > 1e100 {
            (weight, running, busy, total) = (weight / total, running / total, busy / total, 1.0);
        }
    }
    Contention { slowdown: running / busy, busy_cores: busy / total }
}
