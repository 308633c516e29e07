//! Images and their errors, to and from the wire.

use dsec_image::{Config, ErrorKind, Image};
use dsec_proto::message::{ImageConfig, ImageInfo, ImportImage, Pair};
use dsec_proto::{Code, Fault, Result};

use dsec_sched::spec::check_defaults;

pub fn image_config(request: &ImportImage) -> Result<Config> {
    let ImportImage { env, workdir, user, .. } = request.clone();
    config_from_wire(ImageConfig { env, workdir, user, ..ImageConfig::default() })
}

pub fn config_from_wire(config: ImageConfig) -> Result<Config> {
    let ImageConfig { env, workdir, user, cmd, entrypoint, shell, exposed_ports, labels } = config;
    check_defaults(&env, user.as_deref(), workdir.as_deref())?;
    let env = env.iter().map(|pair| format!("{}={}", pair.name, pair.value)).collect();
    let labels = labels.into_iter().map(|pair| (pair.name, pair.value)).collect();
    Ok(Config { env, workdir, user, cmd, entrypoint, shell, exposed_ports, labels })
}

pub fn config_to_wire(config: Config) -> ImageConfig {
    let Config { env, workdir, user, cmd, entrypoint, shell, exposed_ports, labels } = config;
    let variables = env.iter().filter_map(|variable| variable.split_once('='));
    let env = variables.map(|(name, value)| Pair::new(name, value)).collect();
    let labels = labels.into_iter().map(|(name, value)| Pair { name, value }).collect();
    ImageConfig { env, workdir, user, cmd, entrypoint, shell, exposed_ports, labels }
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
    }
}

pub fn fault(error: dsec_image::Error) -> Fault {
    let code = match error.kind() {
        ErrorKind::NotFound => Code::ImageNotFound,
        ErrorKind::InvalidName => Code::InvalidArgument,
        ErrorKind::BadArchive | ErrorKind::Corrupt => Code::BadImage,
        ErrorKind::DiskFull => Code::DiskFull,
        ErrorKind::Io => Code::Unavailable,
    };
    Fault::new(code, error.to_string())
}
