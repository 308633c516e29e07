//! What microVMs and full VMs share.

mod changes;
mod connection;
mod folder;
mod limits;
mod pause;
mod resources;
mod sample;

pub use self::changes::with_stream;
pub use self::connection::Guest;
pub use self::folder::{entries, folder, remove_folder, sweep};
pub use self::limits::{BYTES_PER_DESCRIPTION_BYTE, host_limits, runs_guests, vcpus};
pub use self::resources::{Life, Placement, RUNNING, Resources};
pub use self::sample::sample;
