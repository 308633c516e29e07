//! The checksums of a container's state. The scratch disk has none of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::chown;
use std::path::Path;

use dsec_linux::{Context, Result};
use dsec_sandbox::ids::ROOT;

use super::names_in;

const CHECKSUMS: &str = "checksums.json";

/// Comes last. It also gives the files to the sandbox's root, which is all that CRIU is when it restores.
pub fn seal(state: &Path) -> Result<()> {
    let seal = || {
        let sum = |name: String| {
            let path = state.join(&name);
            chown(&path, Some(ROOT), Some(ROOT)).and_then(|()| checksum(&path)).map(|sum| (name, sum))
        };
        let sums = names_in(state)?.into_iter().map(sum).collect::<io::Result<BTreeMap<_, _>>>()?;
        fs::write(state.join(CHECKSUMS), serde_json::to_vec(&sums)?)
    };
    seal().step("seal a checkpoint")
}

/// Names the first file that is missing, or is not as it was.
pub fn verify(state: &Path) -> Result<(), String> {
    let read = || io::Result::Ok(serde_json::from_slice(&fs::read(state.join(CHECKSUMS))?)?);
    let sums: BTreeMap<String, u32> = read().map_err(|error| format!("{CHECKSUMS}: {error}"))?;
    sums.into_iter().try_for_each(|(name, sum)| match checksum(&state.join(&name)) {
        Ok(found) if found == sum => Ok(()),
        Ok(_) => Err(format!("{name}: its checksum is wrong")),
        Err(error) => Err(format!("{name}: {error}")),
    })
}

pub fn checksum(path: &Path) -> io::Result<u32> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, crc32fast::Hasher::new(), [0; 64 << 10]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(hasher.finalize())
}
