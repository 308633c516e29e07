//! Making files as a user that the sandbox knows.
//!
//! The agent's own ids have no number in the sandbox. A file of theirs could not be given to a user, and
//! a file system that was mounted inside would refuse to make one.

/// Not root, since the capabilities over files come and go with that id.
const STAND_IN: u32 = 65_533;

thread_local! {
    static ARE_KNOWN: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs `make`, whose new files can then be given to any user.
pub fn with_known_ids<T>(make: impl FnOnce() -> T) -> T {
    if dsec_linux::machine::is_claimed() || ARE_KNOWN.replace(true) {
        return make();
    }
    // SAFETY: both calls take a number, and change only whose files the thread makes.
    unsafe { (libc::setfsgid(STAND_IN), libc::setfsuid(STAND_IN)) };
    let made = make();
    reset_ids();
    ARE_KNOWN.set(false);
    made
}

/// There is no number to go back by. These calls change no other id, and reset that for files to the effective one.
pub fn reset_ids() {
    // SAFETY: both calls take only numbers.
    unsafe { (libc::setreuid(u32::MAX, u32::MAX), libc::setregid(u32::MAX, u32::MAX)) };
}
