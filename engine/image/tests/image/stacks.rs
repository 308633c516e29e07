//! Images made of other images' layers. What a sandbox sees of them is tested end to end.

use dsec_image::{ArchiveError, Config, Error, Image, Limit};

use crate::archives::Tar;
use crate::{Fixture, PROJECT};

fn tar(path: &str) -> Vec<u8> {
    Tar::default().file(path, b"data").finish()
}

fn add(fixture: &Fixture, below: &Image, tar: &[u8]) -> Result<Image, Error> {
    fixture.store.add_layer(PROJECT, "added", &below.layers, tar, Config::default())
}

#[test]
fn a_tag_keeps_the_layers_and_may_change_the_config() {
    let fixture = Fixture::new();
    let config = Config { cmd: Some(vec!["run".into()]), ..Config::default() };
    let source = fixture.import("source", &tar("a")[..]).unwrap();
    fixture.store.tag(PROJECT, "source", "changed", Some(config.clone())).unwrap();
    fixture.store.tag(PROJECT, "changed", "same", None).unwrap();
    fixture.store.remove(PROJECT, "source").unwrap();

    let same = fixture.store.find(PROJECT, "same").unwrap();
    assert_eq!((&same.layers, &same.config), (&source.layers, &config));
    assert!(fixture.extract(&same).is_ok());
    assert_eq!(fixture.store.tag(PROJECT, "scratch", "empty", None).unwrap().layers, []);
}

#[test]
fn a_layer_that_is_added_again_moves_to_the_top() {
    let fixture = Fixture::new();
    let one = fixture.import("base", &tar("a")[..]).unwrap();
    let two = add(&fixture, &one, &tar("b")).unwrap();
    let again = add(&fixture, &two, &tar("a")).unwrap();
    let digests: Vec<_> = again.layers.iter().map(|layer| layer.digest).collect();
    assert_eq!(digests, [two.layers[1].digest, one.layers[0].digest]);
}

#[test]
fn nothing_is_published_over_a_lost_layer_or_from_a_cut_tar() {
    let fixture = Fixture::new();
    let base = fixture.import("base", &tar("a")[..]).unwrap();
    assert!(matches!(add(&fixture, &base, b""), Err(Error::BadArchive(_))));
    fixture.store.remove(PROJECT, "base").unwrap();
    assert!(matches!(add(&fixture, &base, &tar("b")), Err(Error::LayerNotFound(_))));
    fixture.assert_empty();
}

#[test]
fn a_composition_is_worked_out_once_and_has_a_fix_up_only_if_it_needs_one() {
    let fixture = Fixture::new();
    let private = crate::archives::header(tar::EntryType::Directory, 0o700);
    let base = Tar::default().entry(private, b"private", b"", b"").finish();
    let base = fixture.import("base", &base[..]).unwrap();
    for (path, layers) in [("other/x", 2), ("private/x", 3)] {
        let parts = [base.clone(), fixture.import("toolkit", &tar(path)[..]).unwrap()];
        assert_eq!(fixture.store.composed(&parts).unwrap(), None);
        let composed = fixture.store.compose(&parts).unwrap();
        assert_eq!(composed.len(), layers);
        assert_eq!(fixture.store.composed(&parts).unwrap(), Some(composed));
    }
}

fn renamed(tar: Tar, to: &str, from: &str) -> Tar {
    tar.pax(&[("SCHILY.xattr.trusted.overlay.redirect", from)]).directory(to)
}

/// Adds small layers, and gives the last image and the most layers that any had.
fn go_on(fixture: &Fixture, mut image: Image, generations: usize) -> (Image, usize) {
    let mut most = 0;
    for number in 0..generations {
        image = add(fixture, &image, &tar(&format!("file{number}"))).unwrap();
        most = most.max(image.layers.len());
    }
    (image, most)
}

#[test]
fn layers_that_are_too_deep_together_do_not_end_the_merging_of_later_ones() {
    let fixture = Fixture::new();
    let path = |name: &str, depth| vec![name; depth].join("/");
    let deep = |name| (1..=200).fold(Tar::default(), |tar, depth| tar.directory(&path(name, depth)));
    let image =
        add(&fixture, &fixture.import("base", &tar("base")[..]).unwrap(), &deep("a").finish()).unwrap();
    let image = add(&fixture, &image, &renamed(deep("b"), &path("b", 201), "/a").finish()).unwrap();
    assert_eq!(go_on(&fixture, image, 20).1, 9);
}

#[test]
fn a_folder_that_is_renamed_to_many_places_is_not_copied_for_each() {
    let fixture = Fixture::new();
    let files = (0..2100).fold(Tar::default().directory("d"), |tar, it| tar.file(&format!("d/{it}"), b""));
    let renames = (0..2100).fold(Tar::default(), |tar, it| renamed(tar, &format!("to{it}"), "/d"));
    let image = add(&fixture, &fixture.import("base", &tar("base")[..]).unwrap(), &files.finish()).unwrap();
    let image = add(&fixture, &image, &renames.finish()).unwrap();
    fixture.store.tag(PROJECT, "added", "kept", None).unwrap();

    // A merge leaves the lower of the two alone.
    let (merged, _) = go_on(&fixture, image.clone(), 7);
    assert_eq!((merged.layers.len(), merged.layers[1].digest), (4, image.layers[1].digest));
    // A fix-up cannot.
    let error = add(&fixture, &image, &tar("implied/file")).unwrap_err();
    assert!(matches!(error, Error::BadArchive(ArchiveError::OverLimit(Limit::StackEntries))), "{error}");
}

#[test]
fn nor_are_its_xattrs() {
    let fixture = Fixture::new();
    let large =
        Tar::default().directory("d").pax(&[("SCHILY.xattr.user.large", [b'x'; 60_000])]).directory("d/e");
    let renames = (0..5000).fold(Tar::default(), |tar, it| renamed(tar, &format!("to{it}"), "/d"));
    let image = add(&fixture, &fixture.import("base", &tar("base")[..]).unwrap(), &large.finish()).unwrap();
    let image = add(&fixture, &image, &renames.finish()).unwrap();
    let (merged, _) = go_on(&fixture, image.clone(), 7);
    assert_eq!((merged.layers.len(), merged.layers[1].digest), (4, image.layers[1].digest));
}

#[test]
fn the_note_of_a_merge_goes_with_its_layer() {
    let fixture = Fixture::new();
    go_on(&fixture, fixture.import("base", &tar("base")[..]).unwrap(), 9);
    assert_eq!(fixture.count("store/converted/.merged"), 1);
    fixture.store.remove(PROJECT, "added").unwrap();
    assert_eq!(fixture.count("store/converted/.merged"), 0);
}
