//! What the targets share. `tests/fuzz/run` runs them.

use std::path::Path;

/// Puts a target's first inputs into its corpus, before libFuzzer reads that.
pub fn sow(seeds: impl IntoIterator<Item = Vec<u8>>) {
    let Some(corpus) = std::env::var_os("DSEC_FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.into_iter().enumerate() {
        std::fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed)
            .expect("the corpus is a folder");
    }
}
