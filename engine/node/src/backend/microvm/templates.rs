//! Booted guests that have mounted nothing, so that a create restores one and need not boot.
//!
//! The files are the only record. A VM has links of its own to them, so any template can go at any time.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use dsec_linux::{Context, Error};
use dsec_proto::guest::{Body, Detach};
use dsec_proto::mux::{Event, Mux};
use dsec_proto::{Fault, Result};
use dsec_vmm::spec::Origin;
use tracing::{info, warn};

use super::design::Design;
use super::vm;
use crate::backend::vm::{self as vms, Placement, Resources, entries, remove_folder};
use crate::config::Settings;
use crate::host::unavailable;
use crate::images::flights::Flights;
use crate::runtime::offload;

/// A boot takes a fraction of a second, or some seconds under emulation.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(60);

/// How long after its last use a template is taken to be in the host's cache.
const CACHED_FOR: Duration = Duration::from_secs(2);

/// Those that are booting cycle through these numbers, which no permit has.
const FIRST_NUMBER: u32 = 60_000;
const NUMBERS: u32 = 4096;

static BOOTS: Flights<Template> = Flights::new("boots");
/// Held to add or remove a template or a blank disk.
static SHARED: Mutex<()> = Mutex::new(());

#[derive(Clone, Debug)]
pub struct Template {
    pub folder: PathBuf,
    /// Tells it from one that was made again in its place.
    inode: u64,
}

/// Boots one if there is none. Creates that want the same one wait for one boot, which outlives them.
pub async fn get(settings: &Arc<Settings>, design: &Design) -> Result<Template> {
    let name = blake3::hash(&serde_json::to_vec(design).map_err(Fault::internal)?).to_hex()[..16].to_owned();
    let (settings, design) = (settings.clone(), design.clone());
    let folder = shared(&settings, "templates").join(&name);
    let wanted = folder.clone();
    if let Ok(template) = offload(move || Template::find(&wanted)).await {
        return Ok(template);
    }
    let make =
        move || Template::find(&folder).or_else(|_| make(&settings, design, &folder)).map_err(unavailable);
    BOOTS.join(name, make).await
}

impl Template {
    /// Also notes that it was wanted, and readies it.
    fn find(folder: &Path) -> dsec_linux::Result<Self> {
        let find = || {
            let found = File::open(folder)?;
            let facts = found.metadata()?;
            if facts.modified()?.elapsed().is_ok_and(|unwanted| unwanted > CACHED_FOR) {
                // The restore finds any damage.
                let _ = dsec_vmm::snapshot::preload(folder);
            }
            found.set_modified(SystemTime::now())?;
            io::Result::Ok(Self { folder: folder.to_owned(), inode: facts.ino() })
        };
        find().step("find a template")
    }

    /// For one that was refused. The damage may be in its blank disk, so none of those is used again either.
    pub fn discard(&self, settings: &Settings) -> dsec_linux::Result<()> {
        let _shared = SHARED.lock();
        if self.folder.metadata().is_ok_and(|found| found.ino() == self.inode) {
            warn!(template = ?self.folder, "discarding a damaged template");
            remove_folder(&self.folder).and(remove_folder(&shared(settings, "disks")))?;
        }
        Ok(())
    }
}

fn make(settings: &Arc<Settings>, design: Design, folder: &Path) -> dsec_linux::Result<Template> {
    let (start, shape) = (Instant::now(), design.shape);
    let made = with_booted(settings, design, BOOT_TIMEOUT, |vm, own| {
        let draft = own.join("draft");
        vm::snapshot(vm, &draft)?;
        let _shared = SHARED.lock();
        make_room(settings)?;
        fs::create_dir_all(shared(settings, "templates"))
            .and_then(|()| fs::rename(draft, folder))
            .step("keep a template")?;
        Template::find(folder)
    });
    info!(?shape, time = ?start.elapsed(), is_made = made.is_ok(), "booted a template");
    made
}

/// Boots a guest and ends it. It blocks.
pub fn try_boot(settings: &Arc<Settings>, design: Design) -> dsec_linux::Result<()> {
    with_booted(settings, design, TRIAL_TIMEOUT, |_, _| Ok(()))
}

/// `work` also gets a folder that goes with the VM.
fn with_booted<T>(
    settings: &Arc<Settings>,
    design: Design,
    timeout: Duration,
    work: impl FnOnce(&Resources, &Path) -> dsec_linux::Result<T>,
) -> dsec_linux::Result<T> {
    const STEP: &str = "boot a guest";
    static BOOTED: AtomicU32 = AtomicU32::new(0);
    let number = BOOTED.fetch_add(1, Ordering::Relaxed);
    let (name, limits) = (format!("template-{number}"), design.host_limits(settings, None));
    let own = vms::folder(settings).join(&name);
    let placement = Placement { permit: FIRST_NUMBER + number % NUMBERS, ..Placement::default() };
    let vm = Resources::new(settings.clone(), name.clone(), placement);
    let boot = || {
        vm::create(&vm, &design, limits)?;
        let blank_disk = own.join("blank");
        link_blank_disk(settings, design.shape.disk_bytes, &blank_disk)?;
        vm::start(&vm, design.clone(), Origin::Boot { blank_disk }, Vec::new())
            .map_err(|error| Error::new(STEP, error.to_string()))?;
        if greet(settings, &name, timeout).is_err() {
            let (mut report, has_ended) = vm.exit_report()?;
            report.reason = report.reason.or((!has_ended).then(|| "its agent did not answer".into()));
            return Err(Error::new(STEP, report.to_string()));
        }
        work(&vm, &own)
    };
    let (outcome, removed) = (boot(), vm.remove());
    outcome.and_then(|outcome| removed.map(|()| outcome))
}

/// Leaves the agent waiting for its next connection, for however long.
fn greet(settings: &Settings, name: &str, timeout: Duration) -> io::Result<()> {
    let (mut socket, _) = settings.containers.connect_agent(name).map_err(io::Error::other)?;
    socket.set_nonblocking(false).and(socket.set_read_timeout(Some(timeout)))?;
    let (mut mux, mut buffer) = (Mux::<Body>::caller(None).map_err(io::Error::other)?, [0; 256]);
    mux.open(Detach {}.into()).map_err(io::Error::other)?;
    socket.write_all(&mux.take_outgoing())?;
    loop {
        match mux.next_event().map_err(io::Error::other)? {
            Some(Event::Ended { .. }) => return Ok(()),
            Some(_) => {}
            None => match socket.read(&mut buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => mux.feed(&buffer[..length]),
            },
        }
    }
}

/// Formats a disk only if there is none of that size.
fn link_blank_disk(settings: &Settings, bytes: u64, link: &Path) -> dsec_linux::Result<()> {
    let (disks, _shared) = (shared(settings, "disks"), SHARED.lock());
    let blank = disks.join(bytes.to_string());
    if blank.exists() {
        return fs::hard_link(blank, link).step("link a blank disk");
    }
    dsec_image::disk::make_blank(link, bytes).map_err(io::Error::other).step("format a blank disk")?;
    fs::create_dir_all(disks).and_then(|()| fs::hard_link(link, blank)).step("keep a blank disk")
}

/// Removes those that were wanted longest ago, until one more fits. Blank disks come in few sizes, and stay.
fn make_room(settings: &Settings) -> dsec_linux::Result<()> {
    let mut templates = entries(&shared(settings, "templates"))?;
    templates.sort_by_cached_key(|folder| folder.metadata().and_then(|found| found.modified()).ok());
    templates
        .iter()
        .rev()
        .skip(settings.microvm.max_templates - 1)
        .try_for_each(|folder| remove_folder(folder))
}

fn shared(settings: &Settings, kind: &str) -> PathBuf {
    vms::folder(settings).join("stock").join(kind)
}
