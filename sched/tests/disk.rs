use dsec_sched::disk::{Holding, Level, Space, headroom_bytes};

const MIB: u64 = 1 << 20;

/// Its floor is 256 MiB.
fn space(used_mb: u64) -> Space {
    Space {
        size_bytes: 2048 * MIB,
        capacity_bytes: 2048 * MIB,
        used_bytes: used_mb * MIB,
        unwritten_bytes: 0,
        has_failed: false,
    }
}

fn evicted(held: &[(u64, bool)]) -> Vec<usize> {
    let holding =
        |(holder, &(mb, is_growing)): (usize, &(u64, bool))| Holding { holder, bytes: mb * MIB, is_growing };
    let chosen = space(1900).choose_to_evict(held.iter().enumerate().map(holding).collect());
    chosen.into_iter().map(|holding| holding.holder).collect()
}

#[test]
fn the_level_falls_as_the_disk_fills_and_it_is_watched_more_closely() {
    let levels = [0, 1792, 1793, 2041, 4000].map(|used_mb| space(used_mb).level());
    assert_eq!(levels, [Level::Ample, Level::Ample, Level::Low, Level::Exhausted, Level::Exhausted]);
    assert_eq!(Space { has_failed: true, ..space(0) }.level(), Level::Failed);
    assert!(space(1800).period() * 10 < space(0).period());
}

#[test]
fn a_host_that_fills_up_leaves_the_headroom_ample() {
    for size_bytes in (8..24).map(|power| MIB << power) {
        let used_bytes = size_bytes / 3;
        let capacity_bytes = size_bytes.min(used_bytes + headroom_bytes(size_bytes));
        assert_eq!(Space { size_bytes, capacity_bytes, used_bytes, ..space(0) }.level(), Level::Ample);
    }
}

#[test]
fn only_the_writes_of_others_crowd_a_sandbox() {
    let flooded = Space { unwritten_bytes: 500 * MIB, ..space(600) };
    assert!(flooded.is_held_up_by_others(100 * MIB) && space(1900).is_held_up_by_others(100 * MIB));
    assert!(!flooded.is_held_up_by_others(500 * MIB) && !space(600).is_held_up_by_others(100 * MIB));
    assert!(space(600).is_held_up_by_others(MIB));
}

#[test]
fn a_writer_over_its_share_goes_before_a_larger_one_at_rest() {
    assert_eq!(evicted(&[(1100, false), (700, true), (100, true)]), [1]);
}

#[test]
fn the_largest_makes_room_for_a_writer_within_its_share() {
    assert_eq!(evicted(&[(700, false), (900, false), (300, true)]), [1]);
}

#[test]
fn nobody_at_rest_goes_for_space_that_is_on_its_way_back() {
    assert_eq!(evicted(&[(1000, false), (10, true)]), [0; 0]);
}

#[test]
fn those_left_fit_and_none_within_its_share_is_chosen() {
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let held: Vec<_> = (0..rng.usize(1..12)).map(|_| (rng.u64(..900), rng.bool())).collect();
        let (chosen, share_bytes) = (evicted(&held), space(0).share_bytes(held.len()));
        assert!(chosen.iter().all(|index| held[*index].0 * MIB > share_bytes), "seed {seed}");
        let left_mb: u64 =
            (0..held.len()).filter(|index| !chosen.contains(index)).map(|index| held[index].0).sum();
        assert!(left_mb <= 1792, "seed {seed}");
    }
}
