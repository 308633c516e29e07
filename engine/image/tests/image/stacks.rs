//! Images made of other images' layers. What a sandbox sees of them is tested end to end.

use dsec_image::{Config, Error, Image};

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
