//! What can be known of an accelerator without starting a guest.

use std::path::Path;
use std::process::{Command, Stdio};

use dsec_linux::{Context, Error, Result};
use kvm_ioctls::{Cap, Kvm};

const NEEDED: [Cap; 6] =
    [Cap::Irqchip, Cap::Pit2, Cap::Irqfd, Cap::Ioeventfd, Cap::ImmediateExit, Cap::Xsave2];

/// An error says why KVM is of no use. It runs no guest code, which on a PVM host can hang beyond any timeout.
pub fn kvm() -> Result<()> {
    let kvm = Kvm::new().step("open /dev/kvm")?;
    let problem = if !["kvm_intel", "kvm_amd"].iter().any(|name| Path::new("/sys/module").join(name).exists())
        || Path::new("/sys/module/kvm_pvm").exists()
    {
        "/dev/kvm has neither VT-x nor AMD-V behind it, and cannot boot a stock kernel".to_owned()
    } else if let Some(lacking) = NEEDED.into_iter().find(|capability| !kvm.check_extension(*capability)) {
        format!("it lacks the capability {lacking:?}")
    } else {
        return Ok(());
    };
    Err(Error::new("use KVM", problem))
}

pub fn emulator() -> Result<()> {
    let ran = Command::new(crate::qemu::PROGRAM).arg("--version").stdout(Stdio::null()).status();
    ran.map(drop).step("run QEMU, which is in the package qemu-system-x86")
}
