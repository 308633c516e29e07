//! A vCPU's vector registers. With AMX's tiles they outgrow the 4 KiB of KVM's first interface.

use std::io;

use kvm_bindings::{Xsave, kvm_xsave};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct Start(Box<kvm_xsave>);

/// How many words of a VM's vCPUs lie past the [`Start`].
#[derive(Clone, Copy)]
pub struct Area(usize);

/// KVM hides AMX from the guests of a process that has not asked before its first vCPU.
pub fn ask_for_amx() {
    const REQUEST_FOR_GUESTS: libc::c_int = 0x1025;
    const TILE_DATA: libc::c_ulong = 18;
    // SAFETY: the call takes only numbers. A processor without AMX refuses it.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_FOR_GUESTS, TILE_DATA) };
}

impl Area {
    pub fn of(vm: &VmFd) -> Self {
        let bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        Self(bytes.saturating_sub(size_of::<kvm_xsave>()).div_ceil(size_of::<u32>()))
    }

    pub fn save(self, vcpu: &VcpuFd) -> io::Result<(Start, Vec<u32>)> {
        let mut all = Xsave::new(self.0).map_err(io::Error::other)?;
        // SAFETY: it has the size that KVM named, which is fixed once a process has a vCPU.
        unsafe { vcpu.get_xsave2(&mut all) }?;
        let start = kvm_xsave { region: all.as_fam_struct_ref().xsave.region, ..kvm_xsave::default() };
        Ok((Start(start.into()), all.as_slice().into()))
    }

    /// The snapshot of a guest that had no AMX lacks the `rest`, and its start marks that as unused.
    pub fn restore(self, vcpu: &VcpuFd, Start(start): &Start, rest: &[u32]) -> io::Result<()> {
        let mut all = Xsave::new(self.0).map_err(io::Error::other)?;
        all.as_mut_slice().iter_mut().zip(rest).for_each(|(word, saved)| *word = *saved);
        // SAFETY: its length is left alone, and is the one that KVM named.
        unsafe {
            all.as_mut_fam_struct().xsave.region = start.region;
            Ok(vcpu.set_xsave2(&all)?)
        }
    }
}
