use dsec_simulator::report::Report;
use dsec_simulator::scenario::PAPER;
use dsec_simulator::scenario::units::Unit;

use crate::{IDEAL, assert_near, ideal, load};

#[test]
fn a_mistake_is_refused_with_its_line_and_a_hint() {
    for (line, hint) in [
        ("node.memroy = '1 TB'", "did you mean node.memory?"),
        ("nodes = 4", "did you mean cluster.nodes?"),
        ("node.memory = '17 min'", "is not a size"),
        ("node.memory = 512", "is not a size"),
        ("node.memory = '1,500 GB'", "has a comma"),
        ("node.memory = 1.5 TB", "needs quotes"),
        ("duration = '5 m'", "is not a time"),
        ("duration = '-1 s'", "must be from 0 s"),
        ("duration = nan", "is not a time"),
        ("cluster.nodes = 0", "must be from 1 to 20,000"),
        ("cluster.nodes = 2.5", "a whole number"),
        ("cluster.burst_above = 80", "from 0% to 100%"),
        ("cluster.nodes = { mean = 3 }", "one value"),
        ("commands = 'all'", "each or sampled"),
        ("surge = { sandboxes = 5, start = '25 h' }", "within `duration`"),
        ("workload.w.lifetime = { median = '2 min', p99 = '1 min' }", "times its median"),
        ("workload.w.lifetime = { median = '2 min' }", "{ median, p90 }"),
        ("workload.w.trajectories = 'absent.jsonl'", "cannot read"),
        ("workload.other.quota = 3", "needs `sandboxes`"),
        ("workload.w.memory = [1, 2]", "cannot be a list"),
    ] {
        let error = load(&format!("workload.w.sandboxes = 10\n\n{line}\n"), "").unwrap_err().to_string();
        assert!(error.contains("line 3") && error.contains(hint), "{line}: {error}");
    }
    assert!(load("", "").unwrap_err().to_string().contains("[workload.mine]"));
}

#[test]
fn units_may_be_written_as_people_do() {
    for (unit, texts, value) in [
        (
            Unit::Time,
            &["17.4 min", "17.4min", " 17.4 minutes", "0.29 h", "1044 s", "1_044_000 ms", "1.044e3\u{a0}sec"]
                [..],
            1044.0,
        ),
        (Unit::Bytes, &["250 TB", "250000GB", "0.25 PB"], 250e12),
        (Unit::Bandwidth, &["400 Gbps", "50 GB/s", "50 GB / s"], 50e9),
        (Unit::Rate, &["2/s", "120 / min"], 2.0),
        (Unit::Share, &["5%", "5 %", "0.05"], 0.05),
    ] {
        texts.iter().for_each(|text| assert_near(unit.parse(text).unwrap(), value, 1e-9));
    }
}

#[test]
fn the_printed_scenario_is_the_built_in_one_and_marks_every_value() {
    let windows = format!("\u{feff}{}", PAPER.replace('\n', "\r\n"));
    assert_eq!(format!("{:?}", load(&windows, "").unwrap()), format!("{:?}", load("paper", "").unwrap()));
    for line in PAPER.lines().filter(|line| line.contains(" = ")) {
        assert!(
            ["quoted", "measured", "assumed", "fitted"]
                .iter()
                .any(|mark| line.contains(&format!("# {mark}"))),
            "{line}"
        );
    }
    let source = |text: &str| {
        load(text, "").unwrap().parameters.iter().find(|each| each.key == "cluster.nodes").unwrap().source
    };
    assert_eq!((source(PAPER), source(&PAPER.replace("nodes = 160", "nodes = 9"))), ("quoted", "assumed"));
}

#[test]
fn exported_trajectories_are_replayed() {
    let folder = tempfile::tempdir().unwrap();
    let step = |number, start, time| {
        format!("{{\"number\":{number},\"started_unix_s\":{start},\"duration_s\":{time},\"stdout\":\"\"}}\n")
    };
    std::fs::write(
        folder.path().join("one.jsonl"),
        step(1, 500, "2") + &step(2, 512, "null") + &step(3, 520, "5"),
    )
    .unwrap();
    let outcome = ideal(&format!("duration=0s; w.sandboxes=10; w.trajectories={}", folder.path().display()));
    assert_eq!(outcome.command_latency_s.count, 30);
    assert_near(outcome.completion_s, 25.0, 1e-6);
}

#[test]
fn a_report_has_its_plots_and_keeps_names_as_text() {
    let outcome = crate::run(&load(&IDEAL.replace("workload.w", "workload.'<b>'"), "").unwrap());
    let page = Report { title: "<script>", outcome: &outcome }.to_string();
    assert_eq!(page.matches("<svg").count(), 6);
    assert!(
        page.contains("workload.&lt;b&gt;.sandboxes")
            && !["<script", "NaN", "inf", "http"].iter().any(|text| page.contains(text))
    );
}
