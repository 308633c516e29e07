//! Quota trees, placement and turns between projects, under arbitrary histories.

use std::collections::BTreeMap;
use std::time::Duration;

use dsec_proto::message::Backend;
use dsec_sched::placement::{Fleet, NodeKey, Policy, Report, Room, Search, Wish, Work};
use dsec_sched::quota::{Accounts, Amount, Each, Quota, Resource, Tree, lineage};
use dsec_sched::{Admission, Capacity};
use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// Parents come first. Some names start like others, and sort between those and their children.
const PROJECTS: [&str; 9] = ["a", "a.x", "a0", "a/b", "a/b.x", "a/c", "a/b/d", "a/b/e", "a/b/d/f"];

const ANY: Wish = Wish { work: Work::CONTAINER, images: &[], may_burst: false, avoid: &[] };

fn changes() -> impl Strategy<Value = Vec<(&'static str, Quota)>> {
    let quota = proptest::array::uniform6(proptest::option::weighted(0.4, 0..30_u64)).prop_map(Each);
    vec((select(&PROJECTS[..]), quota), 0..40)
}

/// What a project takes of its parent's, or nothing if some limit is overdrawn.
fn claim(tree: &Tree, project: &str, resource: Resource) -> Option<u64> {
    let children = PROJECTS.iter().filter(|name| lineage(name).nth(1) == Some(project));
    let below = children.map(|child| claim(tree, child, resource)).sum::<Option<u64>>()?;
    tree.0[project][resource].map_or(Some(below), |limit| (below <= limit).then_some(limit))
}

fn is_sound(tree: &Tree) -> bool {
    Resource::ALL
        .iter()
        .all(|resource| PROJECTS.iter().all(|project| claim(tree, project, *resource).is_some()))
}

fn unlimited() -> Tree {
    Tree(PROJECTS.iter().map(|name| (name.to_string(), Quota::default())).collect())
}

fn report(size: u32, wanted: u32) -> Report {
    Report { permits: Room { size, wanted }, ..Report::default() }
}

/// Places sandboxes one after another, with no new report, and counts them by node.
fn place(fleet: &mut Fleet, wish: &Wish, count: usize, random: &mut Rng) -> BTreeMap<NodeKey, u32> {
    let mut placed = BTreeMap::new();
    for _ in 0..count {
        let key = fleet.choose(wish, random).unwrap();
        fleet.start(key, wish);
        fleet.finish(key, wish.work, true);
        *placed.entry(key).or_default() += 1;
    }
    placed
}

fn even_fleet(nodes: u32) -> Fleet {
    let mut fleet = Fleet::new(Policy::default());
    (0..nodes).for_each(|key| fleet.observe(key, report(3200, 1000), fleet.mark(key)));
    fleet
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_change_is_allowed_exactly_if_no_project_then_hands_down_more_than_it_has(changes in changes()) {
        let mut tree = unlimited();
        for (project, quota) in changes {
            let mut changed = tree.clone();
            changed.0.insert(project.into(), quota);
            prop_assert_eq!(tree.check_change(project, &quota).is_ok(), is_sound(&changed));
            if is_sound(&changed) {
                tree = changed;
            }
        }
    }

    #[test]
    fn a_sandbox_is_refused_exactly_if_some_branch_would_pass_its_limit(
        changes in changes(),
        steps in vec((select(&PROJECTS[..]), 0..6_u64, 0..6_u64, proptest::option::weighted(0.3, any::<Index>())), 0..80),
    ) {
        let (mut tree, mut accounts, mut alive) = (unlimited(), Accounts::default(), Vec::<(&str, Amount)>::new());
        tree.0.extend(changes.into_iter().map(|(project, quota)| (project.into(), quota)));
        for (project, cpu, memory, stop) in steps {
            let amount = Each([1, cpu, memory, 0, 0, 0]);
            alive.push((project, amount));
            let fits = PROJECTS.iter().all(|branch| Resource::HELD.iter().all(|resource| {
                let within = alive.iter().filter(|(name, _)| name == branch || name.starts_with(&format!("{branch}/")));
                within.map(|(_, amount)| amount[*resource]).sum::<u64>() <= tree.0[*branch][*resource].unwrap_or(u64::MAX)
            }));
            prop_assert_eq!(accounts.check(&tree, project, amount).is_ok(), fits);
            if fits { accounts.add(project, amount) } else { alive.pop(); }
            if let Some(index) = stop.filter(|_| !alive.is_empty()) {
                let (project, amount) = alive.swap_remove(index.index(alive.len()));
                accounts.remove(project, amount);
            }
        }
        alive.into_iter().for_each(|(project, amount)| accounts.remove(project, amount));
        prop_assert_eq!(accounts.all_used().count(), 0);
    }

    #[test]
    fn a_branch_is_never_more_than_a_second_ahead_of_its_rate(rate in 1..20_u64, arrivals in vec((select(&PROJECTS[3..]), 0..200_u64), 1..200)) {
        let (mut tree, mut accounts, mut now, mut starts) = (unlimited(), Accounts::default(), Duration::ZERO, Vec::new());
        tree.0.insert("a".into(), Each([None, None, None, Some(1000 * rate), None, None]));
        for (project, gap_ms) in arrivals {
            now += Duration::from_millis(gap_ms);
            starts.extend(accounts.pace(&tree, project, 1, now, Duration::from_secs(2)).map(|wait| now + wait));
        }
        prop_assert!(!starts.is_empty());
        for (first, from) in starts.iter().enumerate() {
            for (count, to) in (1..).zip(&starts[first..]) {
                prop_assert!(f64::from(count) <= rate as f64 * ((*to - *from).as_secs_f64() + 1.0) + 0.01);
            }
        }
    }

    #[test]
    fn a_node_is_chosen_whenever_one_fits_and_never_one_that_does_not(
        seed: u64,
        events in vec((0..40_u32, proptest::option::weighted(0.8, (any::<bool>(), any::<bool>(), 0..12_u32, 0..4_u32))), 0..120),
        avoid in vec(0..40_u32, 0..30),
        may_burst: bool,
    ) {
        let (mut fleet, mut random, mut fitting) = (Fleet::new(Policy::default()), Rng::with_seed(seed), BTreeMap::new());
        let wish = Wish { work: Work::Sandbox(Backend::MicroVm), images: &[1, 2], may_burst, avoid: &avoid };
        for (key, news) in events {
            match news {
                Some((runs_microvms, is_burst, wanted, image)) => {
                    let backends = [if runs_microvms { Backend::MicroVm } else { Backend::FullVm }, Backend(200)];
                    fleet.observe(key, Report { backends: backends.into_iter().collect(), is_burst, ..report(10, wanted) }, fleet.mark(key));
                    fleet.observe_images(key, &[image]);
                    fitting.insert(key, runs_microvms && (may_burst || !is_burst) && !avoid.contains(&key));
                }
                None => {
                    fleet.close(key);
                    fitting.remove(&key);
                }
            }
            prop_assert_eq!(fleet.open_nodes(), fitting.len());
            prop_assert!((-1e-9..=1.0 + 1e-9).contains(&fleet.utilisation()));
            match fleet.choose(&wish, &mut random) {
                Some(key) => prop_assert!(fitting[&key]),
                None => prop_assert!(!fitting.values().any(|fits| *fits)),
            }
        }
    }

    #[test]
    fn projects_take_turns_and_share_a_full_queue(queue in 1..30_u32, arrivals in vec(select(&PROJECTS[..3]), 0..100)) {
        let (mut admission, mut waiting) = (Admission::new(Capacity { permits: 1, queue, cores: 1 }), BTreeMap::new());
        admission.request("first", 1).unwrap();
        let mut admitted = admission.admit_next().unwrap().0;
        let count = |waiting: &BTreeMap<_, &str>, project: &str| waiting.values().filter(|name| **name == project).count();
        for project in arrivals {
            match admission.request(project, 1) {
                Ok(ticket) => _ = waiting.insert(ticket, project),
                Err(_) => prop_assert!(PROJECTS.iter().all(|other| count(&waiting, other) <= count(&waiting, project) + 1)),
            }
            if let Some(ticket) = admission.surplus() {
                prop_assert_ne!(waiting.remove(&ticket), Some(project));
                admission.withdraw(ticket);
            }
            prop_assert!(waiting.len() <= queue as usize);
        }
        let mut served = BTreeMap::new();
        while !waiting.is_empty() {
            admission.withdraw(admitted);
            admitted = admission.admit_next().unwrap().0;
            let project = waiting.remove(&admitted).unwrap();
            prop_assert!(waiting.range(..admitted).all(|(_, other)| *other != project));
            prop_assert!(waiting.values().all(|other| count(&served, other) >= count(&served, project)));
            served.insert(admitted, project);
        }
    }
}

#[test]
fn a_burst_on_stale_reports_is_spread_evenly() {
    let placed = place(&mut even_fleet(160), &ANY, 16_000, &mut Rng::with_seed(1));
    assert!(placed.len() == 160 && placed.values().all(|count| (90..=104).contains(count)), "{placed:?}");
}

#[test]
fn a_report_replaces_only_the_placements_that_it_covers() {
    let (mut fleet, mut random) = (even_fleet(1), Rng::with_seed(1));
    place(&mut fleet, &ANY, 200, &mut random);
    let mark = fleet.mark(0);
    place(&mut fleet, &ANY, 400, &mut random);
    fleet.observe(0, report(3200, 1200), mark);
    assert!((fleet.utilisation() - 0.5).abs() < 1e-9);
}

#[test]
fn a_create_that_a_poll_meets_on_its_way_counts_once() {
    // Whether the report shows it, and whether its answer comes before the report.
    for (is_shown, is_answered) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut fleet = Fleet::new(Policy::default());
        fleet.observe(0, report(10, 3), fleet.mark(0));
        fleet.start(0, &ANY);
        for _poll in 0..if is_answered { 1 } else { 3 } {
            let mark = fleet.mark(0);
            if is_answered {
                fleet.finish(0, ANY.work, true);
            }
            fleet.observe(0, report(10, 3 + is_shown), mark);
            assert!((fleet.utilisation() - 0.4).abs() < 1e-9, "{is_shown}, {is_answered}");
        }
    }
}

#[test]
fn a_pending_create_counts_once_although_another_sandbox_has_stopped() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.observe(0, report(10, 3), fleet.mark(0));
    fleet.start(0, &ANY);
    fleet.observe(0, Report { pending: 1, ..report(10, 3) }, fleet.mark(0));
    fleet.finish(0, ANY.work, true);
    assert!((fleet.utilisation() - 0.3).abs() < 1e-9);
}

#[test]
fn a_create_leaves_the_only_open_queue_while_another_node_is_awaited() {
    let (mut fleet, left) = (even_fleet(2), Duration::from_secs(60));
    let wait =
        |fleet: &Fleet| Search::default().next(fleet, ANY, left, &mut Rng::with_seed(1)).unwrap().queue_for;
    fleet.set_aside(1);
    assert_eq!(wait(&fleet), Some(Duration::from_secs(1)));
    fleet.close(1);
    assert_eq!(wait(&fleet), None);
}

#[test]
fn a_create_with_gpus_comes_to_wait_long_enough_for_its_turn() {
    let longest_wait_s = |work| {
        let (fleet, mut search) = (even_fleet(2), Search::default());
        let waits = (0..10).map(|_| search.next_wait(&fleet, work, Duration::from_secs(3600)));
        waits.max().flatten().unwrap().as_secs()
    };
    assert_eq!([Work::CONTAINER, Work::GpuContainer(1)].map(longest_wait_s), [8, 512]);
}

#[test]
fn an_images_sandboxes_gather_on_few_nodes_and_overload_none() {
    let (wish, mut random) = (Wish { images: &[7], ..ANY }, Rng::with_seed(1));
    assert!(place(&mut even_fleet(160), &wish, 28, &mut random).len() <= 2);
    let placed = place(&mut even_fleet(160), &wish, 8000, &mut random);
    assert!(placed.values().all(|count| *count <= 8000 / 160 + 60), "{placed:?}");
}

#[test]
fn a_node_that_is_short_of_memory_is_passed_over() {
    let mut fleet = even_fleet(3);
    fleet.observe(0, Report { memory_used: 0.9, ..report(3200, 10) }, fleet.mark(0));
    assert!(!place(&mut fleet, &ANY, 100, &mut Rng::with_seed(1)).contains_key(&0));
}

#[test]
fn work_with_gpus_goes_where_most_are_free_and_to_failed_ones_last() {
    let (mut fleet, mut random) = (Fleet::new(Policy { sample: 8, ..Policy::default() }), Rng::with_seed(1));
    for (key, (gpus, failed, wanted)) in (0..).zip([(0, 0, 0), (1, 0, 0), (4, 0, 2), (4, 0, 0), (4, 3, 0)]) {
        let gpus = dsec_sched::gpus::Load { gpus, failed, wanted };
        fleet.observe(key, Report { gpus, ..report(100, 0) }, fleet.mark(key));
    }
    let wish = Wish { work: Work::call(2), ..ANY };
    let mut next =
        |fleet: &mut Fleet| fleet.choose(&wish, &mut random).inspect(|key| fleet.start(*key, &wish));
    let mut chosen = [(); 3].map(|()| next(&mut fleet).unwrap());
    chosen.sort_unstable();
    assert_eq!(chosen, [2, 3, 3]);
    [2, 3].into_iter().for_each(|key| fleet.close(key));
    assert_eq!(next(&mut fleet), Some(4));
}
