//! Giving memory back to the host. DAMON frees cached files that have gone cold, and the balloon reports what is free.

use std::fs;

use dsec_linux::{Context, Error, Result};

use super::boot::set;

/// Blocks of 2^2 pages. By default only whole free blocks of 2 MiB are reported, and one page in use spoils each.
const REPORTING_ORDER: &str = "2";

/// Of memory, for each processor's own list of free pages. Those are never reported. By default the list grows to an
/// eighth while a command runs, and shrinks only while the processor is busy, so an idle guest would keep all of it.
const OWN_LIST_FRACTION: &str = "1024";

const DAMON: [(&str, &str); 10] = [
    // Whenever any memory is in use. By default it waits until the guest is short, which the host need not be.
    ("wmarks_high", "1000"),
    ("wmarks_mid", "1000"),
    ("wmarks_low", "0"),
    // In microseconds. Each sample wakes a processor, which by default is 200 times a second in each idle guest.
    ("sample_interval", "500000"),
    ("aggr_interval", "2000000"),
    // A page goes when it is found unused twice in a row, in a region that has been cold for this long each time.
    ("min_age", "4000000"),
    ("max_nr_regions", "100"),
    // The quota of bytes counts free memory too. So does that of time, a twentieth of a core, but
    // a guest of a few GiB needs far less.
    ("quota_sz", "0"),
    ("quota_reset_interval_ms", "2000"),
    ("quota_ms", "100"),
];

/// DAMON frees only clean pages, and by default a page stays dirty for half a minute.
const WRITEBACK: [(&str, &str); 2] =
    [("dirty_expire_centisecs", "300"), ("dirty_writeback_centisecs", "200")];

/// It does nothing in a machine that has no balloon.
pub fn report_free_memory() -> Result<()> {
    set("/proc/sys/vm/percpu_pagelist_high_fraction", OWN_LIST_FRACTION)?;
    set("/sys/module/page_reporting/parameters/page_reporting_order", REPORTING_ORDER)
}

pub fn drop_cold_files() -> Result<()> {
    WRITEBACK.iter().try_for_each(|(name, value)| set(&format!("/proc/sys/vm/{name}"), value))?;
    // By default only the largest range is watched, and memory of more than 3 GiB is in two.
    let end = end_of_memory()?.to_string();
    let rest = [
        ("monitor_region_start", "4096"),
        ("monitor_region_end", &end),
        ("skip_anon", "Y"),
        ("enabled", "Y"),
    ];
    DAMON
        .iter()
        .chain(&rest)
        .try_for_each(|(name, value)| set(&format!("/sys/module/damon_reclaim/parameters/{name}"), value))
}

fn end_of_memory() -> Result<u64> {
    let map = fs::read_to_string("/proc/iomem").step("read /proc/iomem")?;
    let end =
        |line: &str| u64::from_str_radix(line.strip_suffix(" : System RAM")?.split_once('-')?.1, 16).ok();
    let last = map.lines().filter_map(end).max();
    last.map(|last| last + 1).ok_or_else(|| Error::new("find the guest's memory", "/proc/iomem lists none"))
}
