//! Last uses, expiry and pruning, as two nodes see them. Time is an argument, so nothing waits for it.

use std::thread;
use std::time::{Duration, SystemTime};

use dsec_image::store::{Filter, LEASE_TERM, Use, from_unix_ms, to_unix_ms};
use dsec_image::{Config, ErrorKind, Image, ImageId, Store};

use crate::store::{import, on_every_store, tar};
use crate::{Fixture, PROJECT};

on_every_store![
    a_name_expires_with_its_layer_and_leaves_nothing,
    a_use_on_another_node_puts_expiry_off,
    a_dead_node_s_use_ends_with_its_last_report,
    a_tag_and_a_replacement_do_not_expire,
    a_leased_layer_is_freed_once_it_is_given_up,
    a_sweep_schedules_a_name_whose_publisher_died,
    a_node_that_reports_no_uses_keeps_what_it_has_leased,
    a_prune_takes_what_passes_every_filter_and_is_unused,
    a_prune_spares_what_was_used_or_replaced_after_it_chose,
    a_project_sees_only_its_own_uses_and_prunes_only_its_own_images,
    expiry_never_takes_a_name_that_was_published_again,
];

const TTL: Duration = Duration::from_mins(1);
const NODE: u32 = 7;

fn pack(store: &Store, project: &str, name: &str, size: usize) -> Image {
    store.with_ttl(Some(TTL)).add_layer(project, name, &[], &tar(size)[..], Config::default()).unwrap()
}

/// Just past so many times to live from now, in whole milliseconds.
fn after(ttls: u32) -> SystemTime {
    from_unix_ms(to_unix_ms(SystemTime::now() + TTL * ttls + Duration::from_secs(3)))
}

fn used(project: &str, name: &str, until: Option<SystemTime>) -> Vec<Use> {
    vec![Use { image: ImageId::new(project, name).unwrap(), ended_unix_ms: until.map(to_unix_ms) }]
}

fn expire(store: &Store, now: SystemTime) -> Vec<String> {
    store.expire(now).unwrap().names.iter().map(|id| id.name().to_owned()).collect()
}

fn prune(store: &Store, project: &str, filter: &Filter) -> Vec<String> {
    let chosen = store.prunable(project, filter, SystemTime::now()).unwrap();
    store.prune(project, &chosen, filter).unwrap().into_iter().map(|it| it.image.name).collect()
}

fn all() -> Filter {
    Filter { unused_for: Some(Duration::ZERO), ..Filter::default() }
}

#[track_caller]
fn assert_nothing_is_left(fixture: &Fixture) {
    fixture.assert_empty();
    for folder in ["expiring", "removals", "unnamed", "reports", "used/default", "images/.composed"] {
        assert_eq!(fixture.objects.list(folder).unwrap(), [""; 0], "in {folder}");
    }
}

fn a_name_expires_with_its_layer_and_leaves_nothing(fixture: &Fixture) {
    let (base, answer) = (import(fixture, "base", 1), pack(&fixture.store, PROJECT, "answer", 2));
    fixture.store.compose(&[base, answer.clone()]).unwrap();
    fixture.store.settle_uses(&used(PROJECT, "answer", Some(SystemTime::now()))).unwrap();

    let early = fixture.other.expire(SystemTime::now()).unwrap();
    assert!(early.names.is_empty() && early.next_due.is_some_and(|due| due < after(1)));
    let late = fixture.other.expire(after(1)).unwrap();
    assert_eq!((late.names.len(), late.collected.stored_bytes), (1, answer.layers[0].stored_bytes));
    assert_eq!(fixture.store.find(PROJECT, "answer").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(fixture.objects.list("images/.composed").unwrap(), [""; 0]);
    fixture.store.remove(PROJECT, "base").unwrap();
    assert_nothing_is_left(fixture);
}

fn a_use_on_another_node_puts_expiry_off(fixture: &Fixture) {
    let (user, collector) = (&fixture.store, &fixture.other);
    pack(user, PROJECT, "answer", 1);
    user.report_uses(NODE, used(PROJECT, "answer", None)).unwrap();
    assert_eq!(expire(collector, after(1)), [""; 0]);
    assert!(collector.list(PROJECT, SystemTime::now()).unwrap()[0].usage.is_in_use);

    let ended = after(3);
    user.report_uses(NODE, used(PROJECT, "answer", Some(ended))).unwrap();
    assert_eq!(expire(collector, ended + TTL / 4), [""; 0]);
    user.settle_uses(&used(PROJECT, "answer", Some(ended))).unwrap();
    user.report_uses(NODE, Vec::new()).unwrap();
    assert_eq!(collector.list(PROJECT, ended).unwrap()[0].usage.last, Some(ended));
    assert!(collector.prunable(PROJECT, &Filter::default(), ended + TTL / 2).unwrap().is_empty());

    assert_eq!(expire(collector, after(4) + Duration::from_secs(1)), ["answer"]);
    assert_nothing_is_left(fixture);
}

fn a_dead_node_s_use_ends_with_its_last_report(fixture: &Fixture) {
    pack(&fixture.store, PROJECT, "answer", 1);
    fixture.store.report_uses(NODE, used(PROJECT, "answer", None)).unwrap();
    assert_eq!(expire(&fixture.other, after(0) + LEASE_TERM - TTL), [""; 0]);
    assert_eq!(expire(&fixture.other, after(0) + Duration::from_hours(25)), ["answer"]);
    assert_nothing_is_left(fixture);
}

fn a_tag_and_a_replacement_do_not_expire(fixture: &Fixture) {
    pack(&fixture.store, PROJECT, "answer", 1);
    let kept = fixture.store.tag(PROJECT, "answer", "kept", None).unwrap();
    pack(&fixture.store, PROJECT, "replaced", 2);
    let replaced = import(fixture, "replaced", 3);

    assert_eq!(expire(&fixture.other, after(1)), ["answer"]);
    assert_eq!(fixture.store.images(PROJECT).unwrap(), [kept.clone(), replaced]);
    assert!(fixture.extract(&kept).is_ok());
    // A tag is as private as the pack.
    assert_eq!(fixture.store.find("other", "kept").unwrap_err().kind(), ErrorKind::NotFound);
}

fn a_leased_layer_is_freed_once_it_is_given_up(fixture: &Fixture) {
    let layer = pack(&fixture.store, PROJECT, "answer", 1).layers[0].digest;
    fixture.store.lease(NODE, &layer).unwrap();
    assert_eq!(expire(&fixture.other, after(1)), ["answer"]);

    let unnamed = fixture.store.unnamed_layers().unwrap();
    assert_eq!(unnamed, [layer].into());
    assert_eq!(fixture.store.free_given_up(&unnamed, SystemTime::now()).unwrap().layers, 0);
    fixture.store.end_lease(NODE, &layer).unwrap();
    assert_eq!(fixture.store.free_given_up(&unnamed, SystemTime::now()).unwrap().layers, 1);
    assert_nothing_is_left(fixture);
}

fn a_sweep_schedules_a_name_whose_publisher_died(fixture: &Fixture) {
    pack(&fixture.store, PROJECT, "answer", 1);
    let [entry] = &fixture.objects.list("expiring").unwrap()[..] else { panic!("there is one name") };
    fixture.objects.delete(&format!("expiring/{entry}")).unwrap();
    fixture.objects.put_heartbeat("expiring/1.damaged", b"{").unwrap();

    assert_eq!(expire(&fixture.other, SystemTime::now()), [""; 0]);
    assert_eq!(expire(&fixture.other, after(1)), ["answer"]);
    assert_nothing_is_left(fixture);
}

fn a_node_that_reports_no_uses_keeps_what_it_has_leased(fixture: &Fixture) {
    let lease = format!("leases/00000007.{}", pack(&fixture.store, PROJECT, "answer", 1).layers[0].digest);
    fixture.objects.put_heartbeat(&lease, br#"{"version":1}"#).unwrap();
    assert_eq!(expire(&fixture.other, after(1)), [""; 0]);
    assert_eq!(prune(&fixture.other, PROJECT, &all()), [""; 0]);
    fixture.objects.delete(&lease).unwrap();
    assert_eq!(expire(&fixture.other, after(3)), ["answer"]);
}

fn a_prune_takes_what_passes_every_filter_and_is_unused(fixture: &Fixture) {
    let building = format!("_tmp/{}-a", to_unix_ms(SystemTime::now()) / 1000);
    for (size, (name, run)) in
        [("a-1", "1"), ("a-2", "2"), ("a-busy", "1"), ("b-1", "1"), (&building, "1")].into_iter().enumerate()
    {
        let config = Config { labels: [("run".into(), run.into())].into(), ..Config::default() };
        fixture.store.import(PROJECT, name, &tar(size)[..], config).unwrap();
    }
    fixture.store.report_uses(NODE, used(PROJECT, "a-busy", None)).unwrap();

    let prune = |filter| prune(&fixture.other, PROJECT, &filter);
    assert_eq!(prune(Filter::default()), [""; 0]);
    assert_eq!(prune(Filter { unused_for: Some(TTL * 60), ..all() }), [""; 0]);
    let labels = vec![("run".into(), "1".into())];
    assert_eq!(prune(Filter { prefix: Some("a-".into()), labels, unused_for: None }), ["a-1"]);
    assert_eq!(prune(all()), ["a-2", "b-1"]);
    assert_eq!(fixture.layer_counts(), (2, 0));
}

fn a_prune_spares_what_was_used_or_replaced_after_it_chose(fixture: &Fixture) {
    let [idle, ..] =
        [("idle", 1), ("replaced", 2), ("used", 3)].map(|(name, size)| import(fixture, name, size));
    let chosen = fixture.other.prunable(PROJECT, &all(), SystemTime::now()).unwrap();
    assert_eq!(chosen.len(), 3);
    import(fixture, "replaced", 4);
    fixture.store.report_uses(NODE, used(PROJECT, "used", None)).unwrap();

    let pruned = fixture.other.prune(PROJECT, &chosen, &all()).unwrap();
    assert_eq!(Vec::from_iter(pruned.iter().map(|it| &it.image)), [&idle]);
    assert_eq!(fixture.other.freed_of(&pruned).unwrap().stored_bytes, idle.layers[0].stored_bytes);
}

fn a_project_sees_only_its_own_uses_and_prunes_only_its_own_images(fixture: &Fixture) {
    import(fixture, "shared", 1);
    pack(&fixture.store, "a", "work", 2);
    pack(&fixture.store, "b", "work", 3);
    fixture.store.report_uses(NODE, [used("a", "shared", None), used("a", "work", None)].concat()).unwrap();

    let seen = |project| {
        let images = fixture.other.list(project, SystemTime::now()).unwrap();
        Vec::from_iter(images.iter().map(|it| (it.is_shared, it.usage.is_in_use)))
    };
    assert_eq!(seen("a"), [(true, true), (false, true)]);
    assert_eq!(seen("b"), [(true, false), (false, false)]);
    assert_eq!(seen(PROJECT), [(false, true)]);
    assert_eq!(prune(&fixture.other, PROJECT, &all()), [""; 0]);
    assert_eq!(prune(&fixture.other, "a", &all()), [""; 0]);
    assert_eq!(prune(&fixture.other, "b", &all()), ["work"]);
    assert_eq!(fixture.layer_counts(), (2, 0));
}

fn expiry_never_takes_a_name_that_was_published_again(fixture: &Fixture) {
    for round in 0..8 {
        pack(&fixture.store, PROJECT, "answer", 1);
        let kept = thread::scope(|scope| {
            scope.spawn(|| expire(&fixture.other, after(1)));
            thread::sleep(Duration::from_millis(round));
            import(fixture, "answer", 2)
        });
        assert_eq!(fixture.other.image(PROJECT, "answer").unwrap(), kept);
        assert!(fixture.extract(&kept).is_ok());
    }
}
