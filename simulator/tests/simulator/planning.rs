use dsec_simulator::Result;
use dsec_simulator::plan::{Plan, Planner, Targets};

use crate::{IDEAL, assert_near, load};

const PLANNER: Planner = Planner {
    targets: Targets { create_p99_s: 5.0, command_p99_s: None, refused_share: 0.0 },
    seeds: 2,
    progress: &|_, _, _| (),
};

/// For 1,000 sandboxes at once.
fn plan(planner: &Planner, settings: &str) -> Result<Plan> {
    planner.plan(&load(
        IDEAL,
        &format!("duration=0s; w.job_size=100; w.submit_rate=10/s; w.timeout=20s; {settings}"),
    )?)
}

#[test]
fn the_fewest_nodes_are_found_from_below_and_from_above() {
    for nodes in [1, 50] {
        let plan = plan(&PLANNER, &format!("node.seats=150; cluster.nodes={nodes}")).unwrap();
        assert_eq!((plan.nodes, plan.binding_resource, plan.nodes_with_a_spare), (7, Some("seats"), 8));
        assert_near(plan.headroom_with_a_node_down, 1.05, 0.03);
    }
}

#[test]
fn the_resource_that_binds_is_named() {
    let memory = plan(&PLANNER, "w.memory=100MB; w.cold_memory=0; node.memory=30GB").unwrap();
    assert_eq!((memory.nodes, memory.binding_resource), (4, Some("memory")));
    let targets = Targets { command_p99_s: Some(1.5), ..PLANNER.targets };
    let cores = plan(&Planner { targets, ..PLANNER }, "node.cores=10; w.command_cpu=1s").unwrap();
    assert!((4..=6).contains(&cores.nodes) && cores.binding_resource == Some("cores"), "{}", cores.nodes);
}

#[test]
fn a_target_that_no_size_meets_says_why() {
    for (settings, cause) in [
        ("w.quota=10", "quota"),
        ("service.create_wait=6s", "an idle node"),
        ("w.base_size=100GB; cluster.store_bandwidth=1GB/s; w.timeout=1d", "the store's bandwidth"),
        ("w.memory=2TB", "too little of memory"),
    ] {
        let error = plan(&PLANNER, settings).unwrap_err().to_string();
        assert!(error.starts_with("no cluster size") && error.contains(cause), "{error}");
    }
}
