//! Whether a GPU works, as the host sees it. What a workload says or does has no part in that.

use std::process::{Command, Stdio};

use dsec_linux::mount::{Attributes, Filesystem};
use dsec_linux::{Context, Error, Result};
use rustix::fs::{Mode, OFlags};

use super::{Gpu, Inventory, devices, make_device_files};

const NVIDIA_SMI: &str = "nvidia-smi";

impl Gpu {
    /// Whether its devices are there, and their driver lets them be opened. It may block for ever.
    pub fn check_devices(&self) -> Result<()> {
        let files = devices::find(self.nodes.iter())?;
        let dev = Filesystem::pseudo("tmpfs")?.mount(Attributes::MOUNT_ATTR_NOSUID)?;
        make_device_files(&dev, &files)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        files.iter().try_for_each(|file| {
            let opened = rustix::fs::openat(&dev, &file.path, flags, Mode::empty());
            opened.map(drop).step(format_args!("open /dev/{}", file.path.display()))
        })
    }

    /// What `nvidia-smi` calls it, or the GPU that it is a slice of. Specs have `0`, `0:1`, `gpu0`, `mig0:1` or a UUID.
    fn nvidia_id(&self) -> Option<&str> {
        let name = self.name.split_once('=')?.1;
        let index = name.trim_start_matches("gpu").trim_start_matches("mig").split(':').next()?;
        if name.starts_with("GPU-") { Some(name) } else { index.parse::<u32>().ok().and(Some(index)) }
    }
}

impl Inventory {
    /// Also asks the driver's own tool, if it has one, for errors that leave the devices open. A kernel that crashes
    /// causes none of those. It may block for ever.
    pub fn check_thoroughly(&self, gpu: usize) -> Result<()> {
        let gpu = &self.gpus[gpu];
        gpu.check_devices()?;
        let tool = self.driver.mounts.iter().find(|mount| mount.host_path.ends_with(NVIDIA_SMI));
        let Some((tool, id)) = tool.zip(gpu.nvidia_id()) else { return Ok(()) };
        let mut command = Command::new(&tool.host_path);
        command.args([
            "--query-gpu=ecc.errors.uncorrected.volatile.total",
            "--format=csv,noheader",
            "-i",
            id,
        ]);
        let output =
            command.env_clear().stdin(Stdio::null()).output().step(format_args!("run {NVIDIA_SMI}"))?;
        let said = String::from_utf8_lossy(&output.stdout);
        // One without ECC gives `[N/A]`, and a broken one may give such a note as `[GPU requires reset]`.
        let why = match said.trim() {
            said if !output.status.success() => {
                format!("{NVIDIA_SMI} ended with {}: {said:.256}", output.status)
            }
            said if said.parse::<u64>().is_ok_and(|count| count > 0) => {
                format!("it has {said} uncorrected ECC errors")
            }
            said if said.starts_with("[GPU") || said.contains("Error") => {
                format!("{NVIDIA_SMI} says {said:.256}")
            }
            _ => return Ok(()),
        };
        Err(Error::new("rely on it", why))
    }
}
