//! A Compose file and its `.env`, as a client reads them. A panic there would end the trainer's process.
#![no_main]

use dsec_sdk::ComposeArgs;

const SEED: &str =
    concat!("A=1 # one\nexport TAG=\"${A:-x}\"\n===\n", include_str!("../../../sdk/tests/compose.yaml"));

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow([SEED.into()]), |input: &str| {
    let (variables, text) = input.split_once("===\n").unwrap_or(("", input));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(".env"), variables).unwrap();
    let _ = ComposeArgs::new().directory(folder.path()).text("compose.yaml", text).check();
});
