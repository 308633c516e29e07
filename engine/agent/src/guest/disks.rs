//! The layers, and the overlay that writes to the disk.

use std::fs::{self, File};
use std::path::Path;

use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::{Context, Error, Result, machine};
use dsec_proto::guest::{Assemble, MAX_LAYERS};
use dsec_sandbox::ids::IDS;
use dsec_sandbox::rootfs::{self, LAYERS};

use super::privileged;

pub const DISK: &str = "disk";
pub const VOLUME: &str = "disk/sandbox";
pub const UPPER: &str = "disk/sandbox/upper";
/// The sandbox's files, with nothing mounted over them.
pub const MERGED: &str = "merged";

/// Gives a view of [`MERGED`], to be the sandbox's root.
pub fn mount(layers: &[String], disk_bytes: u64) -> Result<Mount> {
    mount_disk(disk_bytes)?;
    rootfs::mount_overlay(Path::new(""), layers, Path::new(VOLUME))?.attach(MERGED)?;
    Mount::bind(Path::new(MERGED), Attributes::empty())
}

/// Gives their names in [`LAYERS`], lowest first.
pub fn mount_layers(request: &Assemble) -> Result<Vec<String>> {
    let (path, prefix) =
        if request.layers_on_block { ("/dev/vdb", "/dev/vdb") } else { ("/dev/pmem0", "/dev/pmem0p") };
    let device = File::open(path).step(format_args!("open {path}"))?;
    let ids = File::open(IDS).step("open the id mapping")?;
    let (mut numbers, mut names) = (1..=u8::MAX, Vec::new());
    for extent in &request.layers {
        let name = extent.offset_bytes.to_string();
        if !names.contains(&name) {
            let too_many = || Error::new("mount the layers", format!("over the limit of {MAX_LAYERS}"));
            let number = numbers.next().ok_or_else(too_many)?;
            machine::add_partition(&device, number, extent.offset_bytes, extent.size_bytes)?;
            let erofs =
                Filesystem::new("erofs")?.set("source", format_args!("{prefix}{number}"))?.flag("ro")?;
            let erofs = if request.layers_on_block { erofs } else { erofs.set("dax", "always")? };
            let (layer, place) = (erofs.mount(Attributes::MOUNT_ATTR_NODEV)?, Path::new(LAYERS).join(&name));
            if !machine::is_claimed() {
                layer.map_ids(&ids)?;
            }
            fs::create_dir(&place).step("create a layer's mount point")?;
            layer.attach(place)?;
        }
        names.push(name);
    }
    Ok(names)
}

/// A quota gives the error that a container gets, and leaves the size of the disk free to be that of a template.
fn mount_disk(most_bytes: u64) -> Result<()> {
    let mut ext4 = Filesystem::new("ext4")?.set("source", "/dev/vda")?;
    // The disk is new and sparse, and does not outlive its machine.
    for flag in ["prjquota", "nobarrier", "noinit_itable", "no_prefetch_block_bitmaps"] {
        ext4 = ext4.flag(flag)?;
    }
    ext4.mount(Attributes::MOUNT_ATTR_NODEV)?.attach(DISK)?;
    let volume = fs::create_dir(VOLUME).and_then(|()| File::open(VOLUME)).step("create a writable layer")?;
    if machine::is_claimed() {
        privileged::limit_disk(&volume, most_bytes)?;
    }
    machine::limit_folder(&volume, most_bytes)?;
    rootfs::prepare_volume(Path::new(VOLUME))
}
