//! No Compose file may panic its reader, which runs in the trainer's own process.

use dsec_sdk::ComposeArgs;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const FILE: &str = include_str!("compose.yaml");

const PIECES: [&str; 32] = [
    "!",
    "!,",
    "!reset ",
    "!!",
    "&a ",
    "*base",
    "<<: ",
    "[",
    "]",
    "{",
    "}",
    ",",
    ": ",
    "- ",
    "? ",
    "|",
    ">",
    "\n",
    "\r",
    "\t",
    "'",
    "\"",
    "\\",
    "$",
    "${",
    "%",
    "#",
    "---\n",
    "é",
    "\u{2028}",
    "-1",
    "99999999999999999999",
];

fn check(text: &str) -> dsec_sdk::Result<Vec<String>> {
    ComposeArgs::new().env("TAG", "1").text("compose.yaml", text).check()
}

#[test]
fn the_sample_is_sound() {
    assert_eq!(check(FILE).unwrap(), Vec::<String>::new());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_taken_or_refused_by_name(
        edits in prop::collection::vec((any::<Index>(), 0..6_usize, select(&PIECES[..])), 1..4),
        end in prop::option::weighted(0.2, any::<Index>()),
    ) {
        let mut text = FILE.to_owned();
        for (at, cut, piece) in edits {
            let start = text.floor_char_boundary(at.index(text.len()));
            text.replace_range(start..text.floor_char_boundary(start + cut), piece);
        }
        text.truncate(text.floor_char_boundary(end.map_or(text.len(), |end| end.index(text.len()))));
        if let Err(error) = check(&text) {
            prop_assert!(error.to_string().contains("compose.yaml"), "{error}");
        }
    }
}
