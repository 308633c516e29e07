//! What all shards share. It blocks. A figure that the host does not give is left out.

use std::fs;

use dsec_proto::sheet::Sheet;

use crate::config::Settings;

pub fn measure(settings: &Settings) -> Sheet {
    let mut sheet = Sheet::default();
    sheet
        .gauge("dsec_build_info", "The engine's version.")
        .add(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
    sheet.gauge("dsec_shards", "Threads that own sandboxes.").add(&[], settings.shards.into());
    disks(settings, &mut sheet);
    memory(settings, &mut sheet);
    swap(&mut sheet);
    pressure(&mut sheet);
    sheet
}

fn disks(settings: &Settings, sheet: &mut Sheet) {
    for (disk, path) in [("root", &settings.root), ("scratch", &settings.containers.scratch())] {
        let Ok(stat) = rustix::fs::statvfs(path) else { continue };
        let (labels, bytes) = ([("disk", disk)], |blocks| (blocks * stat.f_frsize) as f64);
        sheet.gauge("dsec_disk_size_bytes", "The file system's size.").add(&labels, bytes(stat.f_blocks));
        sheet.gauge("dsec_disk_available_bytes", "What is left of it.").add(&labels, bytes(stat.f_bavail));
    }
}

/// The figures that admission goes by.
fn memory(settings: &Settings, sheet: &mut Sheet) {
    let Ok(memory) = settings.containers.measure_memory() else { return };
    sheet
        .gauge("dsec_memory_size_bytes", "The host's memory, or the node's limit if that is less.")
        .add(&[], memory.total_bytes as f64);
    sheet
        .gauge("dsec_memory_available_bytes", "What is free of it, or holds only cached files.")
        .add(&[], memory.available_bytes as f64);
}

fn swap(sheet: &mut Sheet) {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    for (field, name, help) in [
        ("SwapTotal:", "dsec_swap_size_bytes", "The host's swap."),
        ("SwapFree:", "dsec_swap_available_bytes", "What is free of the host's swap."),
    ] {
        let line = text.lines().find_map(|line| line.strip_prefix(field));
        if let Some(kilobytes) = line.and_then(|line| line.split_whitespace().next()?.parse::<f64>().ok()) {
            sheet.gauge(name, help).add(&[], kilobytes * 1024.0);
        }
    }
}

fn pressure(sheet: &mut Sheet) {
    for resource in ["cpu", "io", "memory"] {
        let text = fs::read_to_string(format!("/proc/pressure/{resource}")).unwrap_or_default();
        let line = text.lines().find(|line| line.starts_with("some "));
        if let Some(micros) = line.and_then(|line| line.rsplit_once("total=")?.1.parse::<f64>().ok()) {
            sheet
                .counter("dsec_pressure_seconds_total", "Time in which some task on the host waited for it.")
                .add(&[("resource", resource)], micros / 1e6);
        }
    }
}
