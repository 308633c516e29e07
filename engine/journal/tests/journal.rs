//! Files under damage, and indexes under any series of records.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use dsec_journal::{Budget, Damage, Folder, Index, Log, Reader, Record, Size};
use dsec_proto::journal::{Began, Body, Created, Ended, Finished, PauseChanged, Refused};
use dsec_proto::message::{
    Chunk, Exec, Exit, NetworkRule, Refusal, RefusalKind, SandboxInfo, SetNetworkRules,
};
use dsec_proto::tally::OTHERS;
use dsec_proto::{Code, Fault, SandboxId};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const HEADER_BYTES: usize = 44;
const AMPLE: Budget = budget(u64::MAX, u64::MAX);

const fn budget(record_bytes: u64, spilled_bytes: u64) -> Budget {
    Budget { size: Size { record_bytes, spilled_bytes }, retention: Duration::from_secs(100) }
}

fn id(sandbox: u8) -> SandboxId {
    SandboxId::new([sandbox; 10], 1, sandbox.into())
}

fn created(sandbox: u8) -> Body {
    let info = SandboxInfo { id: id(sandbox).to_string(), ..SandboxInfo::default() };
    Created { info: info.into(), key: Some(format!("key-{sandbox}")), ..Created::default() }.into()
}

fn began(sandbox: u8, number: u64, has_key: bool) -> Body {
    let key = Some(format!("key-{number}"));
    let command =
        Exec { sandbox: id(sandbox).to_string(), key, key_is_transient: !has_key, ..Exec::default() };
    Began { number, command: command.into(), ..Began::default() }.into()
}

fn finished(sandbox: u8, number: u64, spilled_bytes: u64) -> Body {
    let exit = Some(Exit::default().into());
    Finished { sandbox: id(sandbox).to_string(), number, exit, spilled_bytes, ..Finished::default() }.into()
}

fn withdrawn(sandbox: u8, number: u64) -> Body {
    let fault = Some(Fault { had_no_effect: true, ..Fault::invalid("no") }.into());
    Finished { sandbox: id(sandbox).to_string(), number, fault, ..Finished::default() }.into()
}

fn ended(sandbox: u8, unix_s: f64) -> Body {
    let reason = Fault::new(Code::SandboxNotFound, "stopped").into();
    Ended { sandbox: id(sandbox).to_string(), unix_s, reason, ..Ended::default() }.into()
}

fn refusal(kind: RefusalKind, target: &str) -> Refusal {
    Refusal { kind, target: target.into(), count: 1, unix_s: 0.0 }
}

fn refused(sandbox: u8, step: u64, target: &str) -> Body {
    Refused { sandbox: id(sandbox).to_string(), step, refusal: refusal(RefusalKind::Lookup, target).into() }
        .into()
}

fn events() -> impl Strategy<Value = Vec<Body>> {
    let event =
        (0..6_u8, 1..6_u64, any::<bool>(), 0..14).prop_map(|(sandbox, number, flag, kind)| match kind {
            0 | 1 => created(sandbox),
            2 => ended(sandbox, 0.0),
            3 => PauseChanged { sandbox: id(sandbox).to_string(), paused_unix_s: flag.then_some(1.0) }.into(),
            4 => withdrawn(sandbox, number),
            12 => refused(sandbox, number, if flag { "a" } else { "b" }),
            13 => {
                let rules = vec![NetworkRule { target: format!("{number}.example"), allow: flag }];
                SetNetworkRules { sandbox: id(sandbox).to_string(), rules, address: None }.into()
            }
            5..9 => began(sandbox, number, flag),
            _ => finished(sandbox, number, if flag { 5000 } else { 0 }),
        });
    vec(event, 0..120)
}

fn fill(budget: Budget, bodies: impl IntoIterator<Item = Body>) -> Index {
    let mut index = Index::new(budget);
    for body in bodies {
        index.apply(&body, Record::new(body.clone()).unwrap()).unwrap();
    }
    index
}

/// All that can be asked of the indexes.
fn view<'a>(indexes: impl IntoIterator<Item = &'a Index>) -> BTreeMap<u8, String> {
    let histories = indexes.into_iter().flat_map(|index| {
        (0..6).filter_map(move |sandbox| {
            let history = index.history(id(sandbox))?;
            let steps: Vec<_> =
                history.steps(0).map(|(_, entry)| (entry.began(), entry.finished())).collect();
            let keys: Vec<_> = (1..6).map(|number| history.step_of_key(&format!("key-{number}"))).collect();
            let own_key = index.sandbox_of_key(&format!("key-{sandbox}"));
            let containment = (history.network_rules(), history.refusals().during(..));
            Some((
                sandbox,
                format!(
                    "{:?}",
                    (
                        history.ended(),
                        history.paused_unix_s(),
                        history.size(),
                        steps,
                        keys,
                        own_key,
                        containment
                    )
                ),
            ))
        })
    });
    histories.collect()
}

fn chunks(payloads: &[Vec<u8>]) -> Vec<Record> {
    payloads
        .iter()
        .map(|data| Record::new(Chunk { data: data.clone(), ..Chunk::default() }).unwrap())
        .collect()
}

/// Gives where each record ends.
fn write(path: &Path, records: &[Record]) -> Vec<usize> {
    let mut log = Log::create(&[path]).unwrap();
    let append = |record| {
        log.append(std::slice::from_ref(record)).unwrap();
        usize::try_from(log.length).unwrap()
    };
    records.iter().map(append).collect()
}

/// As for a journal of the first release, which has no mirror.
fn recover(path: &Path) -> (Log, Vec<Record>) {
    let (log, records, _) = recover_both(&[path, tempfile::NamedTempFile::new().unwrap().path()]);
    (log, records)
}

fn recover_both(paths: &[&Path; 2]) -> (Log, Vec<Record>, Damage) {
    let mut records = Vec::new();
    let take = |record| {
        records.push(record);
        Ok(())
    };
    let (log, damage) = Log::recover(paths, take).unwrap();
    (log, records, damage)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_torn_tail_costs_only_the_torn_record(payloads in vec(vec(any::<u8>(), 0..80), 1..8), cut in any::<prop::sample::Index>(), junk in vec(any::<u8>(), 0..40)) {
        let (file, records) = (tempfile::NamedTempFile::new().unwrap(), chunks(&payloads));
        let ends = write(file.path(), &records);
        let bytes = fs::read(&file).unwrap();
        let torn = [&bytes[..HEADER_BYTES + cut.index(bytes.len() - HEADER_BYTES)], &junk].concat();
        fs::write(&file, &torn).unwrap();

        let whole = &records[..ends.iter().filter(|end| torn.get(..**end) == Some(&bytes[..**end])).count()];
        let (mut log, found) = recover(file.path());
        prop_assert_eq!(&found, whole);
        log.append(&records).unwrap();
        prop_assert_eq!(recover(file.path()).1, [whole, &records].concat());
    }

    #[test]
    fn a_damaged_byte_costs_one_record_and_never_passes(payloads in vec(vec(any::<u8>(), 0..80), 1..8), at in any::<prop::sample::Index>(), flip in 1..=255_u8) {
        let (file, mut records) = (tempfile::NamedTempFile::new().unwrap(), chunks(&payloads));
        let ends = write(file.path(), &records);
        let mut bytes = fs::read(&file).unwrap();
        let at = HEADER_BYTES + at.index(bytes.len() - HEADER_BYTES);
        bytes[at] ^= flip;
        fs::write(&file, &bytes).unwrap();

        prop_assert!(Reader::open(file.path(), bytes.len() as u64).unwrap().read(u64::MAX).is_err());
        records.remove(ends.iter().filter(|end| **end <= at).count());
        prop_assert_eq!(recover(file.path()).1, records);
    }

    #[test]
    fn any_damage_to_one_copy_costs_nothing(payloads in vec(vec(any::<u8>(), 0..80), 2..8), which in 0..2_usize, at in any::<prop::sample::Index>(), junk in vec(any::<u8>(), 0..300), is_cut in any::<bool>()) {
        let (folder, records) = (tempfile::tempdir().unwrap(), chunks(&payloads));
        let paths = ["log", "mirror"].map(|name| folder.path().join(name));
        Log::create(&paths).unwrap().append(&records).unwrap();
        let whole = fs::read(&paths[0]).unwrap();
        let at = at.index(whole.len());
        // Another version is refused.
        prop_assume!(!(8..12).contains(&at));
        let rest = whole.get(at + junk.len()..).filter(|_| !is_cut).unwrap_or_default();
        fs::write(&paths[which], [&whole[..at], &junk, rest].concat()).unwrap();

        let (_, found, damage) = recover_both(&[&paths[0], &paths[1]]);
        prop_assert_eq!((found, damage.lost_bytes), (records, 0));
        prop_assert_eq!(paths.map(|path| fs::read(path).unwrap()), [whole.clone(), whole]);
    }

    #[test]
    fn a_record_that_is_damaged_in_both_copies_is_known_to_be_lost(payloads in vec(vec(any::<u8>(), 1..80), 1..4), which in any::<prop::sample::Index>()) {
        let [log, mirror] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let ends = write(log.path(), &chunks(&payloads));
        let mut bytes = fs::read(&log).unwrap();
        bytes[which.get(&ends) - 1] ^= 1;
        [&log, &mirror].iter().for_each(|copy| fs::write(copy, &bytes).unwrap());
        prop_assert!(recover_both(&[log.path(), mirror.path()]).2.lost_bytes > 0);
    }

    #[test]
    fn the_mirror_of_another_journal_is_passed_over(ours in vec(vec(any::<u8>(), 0..80), 1..4), theirs in vec(vec(any::<u8>(), 0..80), 0..8)) {
        let [log, mirror] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        write(log.path(), &chunks(&ours));
        write(mirror.path(), &chunks(&theirs));
        let (_, found, damage) = recover_both(&[log.path(), mirror.path()]);
        prop_assert_eq!((found, damage), (chunks(&ours), Damage::default()));
    }

    #[test]
    fn a_rewritten_journal_says_the_same_even_twice_over(events in events()) {
        let index = fill(AMPLE, events);
        let bodies = || index.records().into_iter().map(|record| record.body().unwrap());
        for again in [fill(AMPLE, bodies()), fill(AMPLE, bodies().chain(bodies()))] {
            prop_assert_eq!(view([&again]), view([&index]));
            prop_assert_eq!(again.size(), index.size());
        }
    }

    #[test]
    fn no_budget_costs_a_live_sandbox_or_its_keys(events in events(), record_bytes in 0..8000_u64, spilled_bytes in 0..30_000_u64) {
        let (whole, tight) = (fill(AMPLE, events.clone()), fill(budget(record_bytes, spilled_bytes), events));
        for (id, history) in whole.live() {
            let numbers = |history: &dsec_journal::History| history.steps(0).map(|(number, _)| number).collect::<Vec<_>>();
            prop_assert_eq!(tight.history(id).map(numbers), Some(numbers(history)));
        }
        let mut sum = Size::default();
        (0..6).filter_map(|sandbox| tight.history(id(sandbox))).for_each(|history| sum += history.size());
        sum.record_bytes -= tight.stub_bytes();
        prop_assert_eq!(sum, tight.size());
    }
}

#[test]
fn output_that_holds_a_journal_does_not_pass_for_records() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write(file.path(), &[Record::new(created(1)).unwrap()]);
    let inner = fs::read(&file).unwrap();
    let end = write(file.path(), &chunks(&[[inner, vec![0; 64]].concat()]))[0];
    file.as_file().set_len(end as u64 - 1).unwrap();
    assert_eq!(recover(file.path()).1, []);
}

#[test]
fn any_number_of_shards_finds_every_sandbox_on_its_own() {
    let root = tempfile::tempdir().unwrap();
    let events =
        (0..6).flat_map(|sandbox| [created(sandbox), began(sandbox, 1, true), finished(sandbox, 1, 0)]);
    let index = fill(AMPLE, events.chain([ended(2, 0.0)]));
    Folder::new(root.path(), 1).recover(AMPLE).unwrap()[0].log.append(&index.records()).unwrap();

    for shards in [4, 3, 3, 7, 1] {
        let journals = Folder::new(root.path(), shards).recover(AMPLE).unwrap();
        assert_eq!(view(journals.iter().map(|journal| &journal.index)), view([&index]));
        assert!((0..6).map(id).all(|id| journals[usize::from(id.shard(shards))].index.history(id).is_some()));
    }
}

#[test]
fn a_talkative_sandbox_gives_up_its_own_and_not_its_neighbours() {
    let step = |sandbox, number| [began(sandbox, number, number == 1), finished(sandbox, number, 4096)];
    let events =
        [created(1), created(2), created(3), ended(3, 0.0)].into_iter().chain(step(1, 1)).chain(step(1, 2));
    let tight = budget(400_000, 100 * 4096);
    let mut index = fill(tight, events.chain((1..5000).flat_map(|number| step(2, number))));

    assert!(index.size().record_bytes <= tight.size.record_bytes);
    assert!(index.size().spilled_bytes <= tight.size.spilled_bytes);
    assert!(index.history(id(3)).unwrap().is_stub());
    assert!(index.take_discarded().iter().all(|(sandbox, _)| *sandbox != id(1)));
    assert_eq!(index.history(id(1)).unwrap().steps(0).count(), 2);
    let history = index.history(id(2)).unwrap();
    assert_eq!(
        (history.step_of_key("key-1"), history.step_of_key("key-2"), history.next_number()),
        (Some(1), None, 5000)
    );
}

#[test]
fn an_ended_sandbox_is_kept_for_the_retention() {
    let mut index = fill(AMPLE, [created(1), created(2), created(3), ended(1, 10.0), ended(2, 50.0)]);
    index.expire(120.0);
    assert_eq!(view([&index]).into_keys().collect::<Vec<_>>(), [2, 3]);
    assert_eq!(index.sandbox_of_key("key-1"), None);
    let is_known = |key| index.knows_key_hash(dsec_journal::key_hash(key));
    assert_eq!(["key-1", "key-2", "key-3"].map(is_known), [false, true, true]);
}

#[test]
fn a_key_outlasts_a_trajectory_that_another_shard_has_pushed_out() {
    let steps =
        |sandbox, count| (1..=count).flat_map(move |n| [began(sandbox, n, true), finished(sandbox, n, 0)]);
    let mut quiet =
        fill(budget(20_000, 0), [created(0)].into_iter().chain(steps(0, 5)).chain([ended(0, 50.0)]));
    assert_eq!(quiet.history(id(0)).unwrap().steps(0).count(), 5);

    quiet.share_with(fill(AMPLE, [created(1)].into_iter().chain(steps(1, 200))).own_use());
    let rewritten = fill(AMPLE, quiet.records().iter().map(|record| record.body().unwrap()));
    for mut index in [quiet, rewritten] {
        assert!(index.history(id(0)).unwrap().is_stub());
        index.expire(149.0);
        assert_eq!((index.sandbox_of_key("key-0"), index.size().record_bytes), (Some(id(0)), 0));
        index.expire(151.0);
        assert_eq!((index.sandbox_of_key("key-0"), index.stub_bytes()), (None, 0));
    }
}

#[test]
fn a_talkative_sandbox_is_trimmed_although_other_shards_always_have_ended_ones() {
    let mut index = fill(budget(20_000, 0), [created(0)]);
    index.share_with(fill(AMPLE, [created(1), ended(1, 0.0)]).own_use());
    for body in (1..3000).flat_map(|n| [began(0, n, false), finished(0, n, 0)]) {
        index.apply(&body, Record::new(body.clone()).unwrap()).unwrap();
    }
    assert!(index.history(id(0)).unwrap().steps(0).count() < 300);
}

#[test]
fn keys_that_fill_their_budget_refuse_more_and_are_all_kept() {
    let index = fill(budget(2000, 0), (0..100).flat_map(|sandbox| [created(sandbox), ended(sandbox, 0.0)]));
    assert_eq!(index.check_new_key().unwrap_err().code, Code::Overloaded);
    assert!((0..100).all(|sandbox| index.sandbox_of_key(&format!("key-{sandbox}")) == Some(id(sandbox))));
}

#[test]
fn a_key_stays_with_its_latest_sandbox_in_whatever_order_records_are_rewritten() {
    let again = Created { key: Some("key-1".into()), ..created(2).try_into().unwrap() };
    let index = fill(AMPLE, [created(1), again.into(), ended(2, 0.0)]);
    let rewritten = fill(AMPLE, index.records().iter().map(|record| record.body().unwrap()));
    assert_eq!(rewritten.sandbox_of_key("key-1"), Some(id(2)));
    assert_eq!(rewritten.size(), index.size());
}

#[test]
fn a_journal_of_version_1_opens() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("journal")).unwrap();
    fs::write(root.path().join("journal/1-0.log"), include_bytes!("version-1.log")).unwrap();
    let index = Folder::new(root.path(), 1).recover(AMPLE).unwrap().remove(0).index;

    let history = index.history(index.sandbox_of_key("rollout").unwrap()).unwrap();
    let step = history.step(history.step_of_key("greet").unwrap()).unwrap();
    assert_eq!(
        (history.created().info.image.as_str(), history.ended().unwrap().reason.code),
        ("debian", Code::SandboxNotFound)
    );
    assert_eq!(step.began().command.script.as_deref(), Some("echo hello"));
    assert_eq!(step.finished().unwrap().output[0].data, b"hello\n");
}

#[test]
fn a_journal_of_another_version_is_refused_and_left_alone() {
    let root = tempfile::tempdir().unwrap();
    let folder = Folder::new(root.path(), 1);
    folder.recover(AMPLE).unwrap();
    let path = root.path().join("journal/1-0.log");
    let mut bytes = fs::read(&path).unwrap();
    bytes[8] = 2;
    fs::write(&path, &bytes).unwrap();

    let refusal = folder.recover(AMPLE).unwrap_err().to_string();
    assert!(refusal.contains("1-0.log: it has version 2"), "{refusal}");
    assert_eq!(fs::read(&path).unwrap(), bytes);
}

#[test]
fn refusals_take_bounded_room_and_are_all_counted() {
    let mut index = fill(AMPLE, [created(0)]);
    let mut refuse = |step, refusal| {
        let body =
            Body::from(index.history(id(0)).unwrap().refusals().with(id(0).to_string(), step, refusal));
        index.apply(&body, Record::new(body.clone()).unwrap()).unwrap();
    };
    for (step, name) in (1..=40).flat_map(|step| (0..100).map(move |name| (step, name))) {
        refuse(step, refusal(RefusalKind::Lookup, &format!("{name}.example")));
    }
    refuse(41, refusal(RefusalKind::SystemCall, "bpf"));

    let refusals = index.history(id(0)).unwrap().refusals();
    assert!(refusals.during(..).len() < 520);
    assert_eq!(refusals.during(..=40).iter().map(|refusal| refusal.count).sum::<u64>(), 4000);
    assert!(refusals.during(1..=1).contains(&Refusal { count: 68, ..refusal(RefusalKind::Lookup, OTHERS) }));
    assert_eq!(refusals.during(41..), [refusal(RefusalKind::SystemCall, "bpf")]);
}
