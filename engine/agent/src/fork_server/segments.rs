//! System V shared memory that a call has left.
//!
//! The kernel frees an IPC namespace some time after its last process, and until then its segments
//! would count against the next call in the same cgroups.

use super::step::signal_all;

const SHM_INFO: libc::c_int = 14;

/// Each is freed at once, or with the last process that has it attached.
pub fn remove_all() {
    // A `struct shm_info`, which begins with the number of segments.
    let mut info = [0_i32; 64];
    // SAFETY: the kernel writes a `struct shm_info`, which is smaller than `info`.
    unsafe { libc::shmctl(0, SHM_INFO, info.as_mut_ptr().cast()) };
    if info[0] == 0 {
        return;
    }
    signal_all();
    let table = std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    for id in table.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse().ok()) {
        // SAFETY: this command uses no buffer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
    }
}
