//! Images and their errors, to and from the wire.

use dsec_image::{Config, ErrorKind, Image};
use dsec_proto::message::{HealthCheck, ImageConfig, ImageInfo, ImportImage, Pair};
use dsec_proto::{Code, Fault, Result};

use dsec_sched::spec::check_defaults;

pub fn image_config(request: &ImportImage) -> Result<Config> {
    let ImportImage { env, workdir, user, .. } = request.clone();
    config_from_wire(ImageConfig { env, workdir, user, ..ImageConfig::default() })
}

pub fn config_from_wire(config: ImageConfig) -> Result<Config> {
    check_defaults(&config.env, config.user.as_deref(), config.workdir.as_deref())?;
    let health_check = config.health_check.map(|check| {
        let HealthCheck { test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries } =
            *check;
        dsec_image::HealthCheck { test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries }
    });
    Ok(Config {
        env: config.env.iter().map(|pair| format!("{}={}", pair.name, pair.value)).collect(),
        workdir: config.workdir,
        user: config.user,
        cmd: config.cmd,
        entrypoint: config.entrypoint,
        shell: config.shell,
        exposed_ports: config.exposed_ports,
        labels: config.labels.into_iter().map(|pair| (pair.name, pair.value)).collect(),
        volumes: config.volumes.unwrap_or_default(),
        stop_signal: config.stop_signal,
        health_check,
        on_build: config.on_build.unwrap_or_default(),
    })
}

pub fn config_to_wire(config: Config) -> ImageConfig {
    let variables = config.env.iter().filter_map(|variable| variable.split_once('='));
    let health_check = config.health_check.map(|check| {
        let dsec_image::HealthCheck {
            test,
            interval_ns,
            timeout_ns,
            start_period_ns,
            start_interval_ns,
            retries,
        } = check;
        HealthCheck { test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries }.into()
    });
    ImageConfig {
        env: variables.map(|(name, value)| Pair::new(name, value)).collect(),
        workdir: config.workdir,
        user: config.user,
        cmd: config.cmd,
        entrypoint: config.entrypoint,
        shell: config.shell,
        exposed_ports: config.exposed_ports,
        labels: config.labels.into_iter().map(|(name, value)| Pair { name, value }).collect(),
        volumes: Some(config.volumes).filter(|volumes| !volumes.is_empty()),
        stop_signal: config.stop_signal,
        health_check,
        on_build: Some(config.on_build).filter(|triggers| !triggers.is_empty()),
    }
}

pub fn describe_image(image: &Image) -> ImageInfo {
    ImageInfo {
        name: image.name.clone(),
        layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
        size_bytes: image.layers.iter().map(|layer| layer.size_bytes).sum(),
        stored_bytes: image.layers.iter().map(|layer| layer.stored_bytes).sum(),
        created_unix_s: image.created_unix_s,
        disk_bytes: image.disk_bytes(),
        config: Some(Box::new(config_to_wire(image.config.clone()))),
        ..ImageInfo::default()
    }
}

pub fn fault(error: dsec_image::Error) -> Fault {
    let code = match error.kind() {
        ErrorKind::NotFound => Code::ImageNotFound,
        ErrorKind::InvalidName => Code::InvalidArgument,
        ErrorKind::Forbidden => Code::Forbidden,
        ErrorKind::BadArchive | ErrorKind::Corrupt => Code::BadImage,
        ErrorKind::DiskFull => Code::DiskFull,
        ErrorKind::Io => Code::Unavailable,
    };
    Fault::new(code, error.to_string())
}
