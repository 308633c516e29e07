//! A container's [`SystemOptions`]: what is done once as it is set up, and what each of its commands gets.

use std::cell::OnceCell;
use std::fs;
use std::os::fd::OwnedFd;

use dsec_linux::channel::Channel;
use dsec_linux::credentials::CapabilitySet;
use dsec_linux::mount::Mount;
use dsec_linux::seccomp::Policy;
use dsec_linux::{net, resource_limits};
use dsec_proto::guest::Setup;
use dsec_proto::message::{Pair, ResourceLimit, SystemOptions};
use dsec_proto::{Fault, Result};
use dsec_sandbox::{rootfs, skeleton};
use rustix::io::Errno;

use crate::mounts;
use crate::name_server::Names;
use crate::owner::with_known_ids;
use crate::user::User;

/// The agent does this itself, as no command has run yet and the image's metadata is on the node. Unless the sandbox
/// `is_new`, its files are left as they are.
pub fn set_up(
    setup: &Setup,
    is_new: bool,
    launcher: Option<Channel>,
    fuse_devices: &OnceCell<OwnedFd>,
    names: &Names,
) -> Result<()> {
    let Some(system) = &setup.system else { return Ok(()) };
    system.sysctls.iter().flatten().try_for_each(check_sysctl)?;
    for ResourceLimit { name, hard, .. } in system.ulimits.iter().flatten() {
        resource_limits::check(name, *hard).map_err(|error| Fault::invalid(format!("ulimits: {error}")))?;
    }
    if is_new && !extra_groups(setup).is_empty() {
        User::find(None)?.join(extra_groups(setup))?;
    }
    if let Some(hostname) = &system.hostname {
        rustix::system::sethostname(hostname.as_bytes()).map_err(Fault::internal)?;
    }
    if is_new {
        write_name_files(system, setup.address.as_deref())?;
    }
    if setup.names.is_some() || system.has_name_server {
        names.start(setup.names.as_deref().unwrap_or_default()).map_err(Fault::internal)?;
    }
    let receive = || {
        let sent =
            launcher.as_ref().map(Channel::receive_descriptors).transpose().map_err(Fault::internal)?;
        Ok::<_, Fault>(sent.into_iter().flatten().next())
    };
    if system.shared_mounts().next().is_some() {
        receive()?.into_iter().for_each(|devices| _ = fuse_devices.set(devices));
    }
    mounts::set_up(system.mounts.as_deref().unwrap_or_default(), |source| {
        let volume = receive()?.map(Mount::from);
        volume.ok_or_else(|| Fault::file(format_args!("the volume's {source:.512}"), &Errno::NOENT.into()))
    })
}

/// The last step of setting up.
pub fn seal(setup: &Setup) -> Result<()> {
    if setup.system.as_ref().is_some_and(|system| system.read_only) {
        Mount::at("/").and_then(|root| root.make_read_only()).map_err(Fault::internal)?;
    }
    Ok(())
}

pub fn extra_groups(setup: &Setup) -> &[String] {
    setup.system.as_ref().and_then(|system| system.extra_groups.as_deref()).unwrap_or_default()
}

/// Whether a command's process needs [`extra_groups`] or [`restrict_command`].
pub fn restricts_commands(setup: &Setup) -> bool {
    let has_any = |system: &SystemOptions| {
        system.no_new_privileges
            || system.allow_namespaces
            || system.dropped_capabilities.iter().flatten().next().is_some()
            || system.ulimits.iter().flatten().next().is_some()
    };
    setup.system.as_deref().is_some_and(has_any) || !extra_groups(setup).is_empty()
}

/// In the command's own process, before it gives up the agent's rights.
pub fn restrict_command(setup: &Setup) -> Result<()> {
    let Some(system) = &setup.system else { return Ok(()) };
    for name in system.dropped_capabilities.iter().flatten() {
        let capability =
            CapabilitySet::from_name(name).ok_or_else(|| Fault::internal("unknown capability"))?;
        rustix::thread::remove_capability_from_bounding_set(capability).map_err(Fault::internal)?;
    }
    if system.no_new_privileges {
        rustix::thread::set_no_new_privs(true).map_err(Fault::internal)?;
    }
    if system.allow_namespaces {
        Policy::without_mount_namespaces().install().map_err(Fault::internal)?;
    }
    let limit = |limit: &ResourceLimit| resource_limits::set(&limit.name, limit.soft, limit.hard);
    system.ulimits.iter().flatten().try_for_each(limit).map_err(Fault::internal)
}

/// Init has tried to set it.
fn check_sysctl(Pair { name, value }: &Pair) -> Result<()> {
    let found = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    let is_set = found.is_ok_and(|found| found.split_whitespace().eq(value.split_whitespace()));
    is_set.then_some(()).ok_or_else(|| Fault::invalid(format!("sysctls: cannot set {name} to '{value:.64}'")))
}

/// `address` is that of a service on a private network.
fn write_name_files(system: &SystemOptions, address: Option<&str>) -> Result<()> {
    if system.hostname.is_none()
        && system.extra_hosts.is_none()
        && address.is_none()
        && !system.has_name_server
    {
        return Ok(());
    }
    let hostname = system.hostname.as_deref().unwrap_or(rootfs::HOSTNAME);
    let (own, others): (Vec<_>, Vec<_>) =
        system.extra_hosts.iter().flatten().partition(|it| it.name == hostname);
    let own_address = address.or(own.first().map(|it| it.value.as_str()));
    let own_address = own_address.map_or_else(|| net::HOST_ADDRESS.to_string(), str::to_owned);
    let unused = own.iter().filter(|it| it.value != own_address);
    let extra: String = unused.chain(&others).map(|it| format!("{}\t{}\n", it.value, it.name)).collect();
    let has_own_server = address.is_some() || system.has_name_server;
    let name_server = if has_own_server { net::GROUP_NAME_SERVER } else { net::NAME_SERVER };
    let files = skeleton::name_files(hostname, own_address, name_server, &extra);
    // The top layer has them, so no image can put a link in their way.
    files
        .iter()
        .try_for_each(|(path, text)| with_known_ids(|| fs::write(path, text)))
        .map_err(Fault::internal)
}
