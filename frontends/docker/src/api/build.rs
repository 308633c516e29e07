//! `docker build`, by the protocol of Docker's first builder, and `docker commit`.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path};
use std::rc::Rc;

use dsec_proto::message::{ImageInfo, PackDiff, Pair};
use dsec_sdk::wire::{PRIVATE_LABEL, TemporaryName, open_tar};
use dsec_sdk::{BuildArgs, BuildEvent};
use hyper::StatusCode;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_blocking, spawn_local};

use super::check_platform;
use crate::daemon::Daemon;
use crate::daemon::images::Image;
use crate::daemon::record::short;
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request, Sink};
use crate::spec::config::{Config, OWN_LABELS};
use crate::spec::{Fields, host, reference};

/// Those that are read, and then those that change nothing in the image.
const HONOURED: &str =
    "t dockerfile q nocache pull buildargs labels target platform networkmode extrahosts version";
const IDLE: &str = "rm forcerm cachefrom session buildid isolation";
/// A `RUN` has the node's default limits.
const LIMITS: &str =
    "memory memswap cpushares cpusetcpus cpusetmems cpuperiod cpuquota shmsize cgroupparent ulimits";

/// What `docker commit --change` takes.
const CHANGES: &str = "CMD ENTRYPOINT ENV EXPOSE HEALTHCHECK LABEL ONBUILD STOPSIGNAL USER VOLUME WORKDIR";

/// The lines that may wait for a slow client. Output beyond that is left out, and the build goes on.
const MAX_WAITING_LINES: usize = 4096;
const LEFT_OUT: &str = "\ndsec: some output is left out, since it was not read in time\n";

pub async fn build(daemon: &Rc<Daemon>, mut request: Request) -> Result<Reply> {
    let warnings = check_parameters(&request)?;
    let spool = request.spool().await?;
    let context = spawn_blocking(move || unpack(spool.path())).await.map_err(Failure::internal)?;
    let context =
        context.map_err(|error| Failure::invalid(format!("cannot read the build's context: {error}")))?;
    let (args, labels) =
        (args_for(&request, context.path())?, request.json_parameter::<BTreeMap<String, String>>("labels")?);
    let (daemon, is_quiet) = (daemon.clone(), request.flag("q"));
    let tags: Vec<_> = request.all("t").into_iter().map(str::to_owned).collect();
    Ok(http::stream("application/json", |sink| async move {
        let say = async |text: String| {
            if is_quiet { Ok(()) } else { sink.send_json(&json!({ "stream": text })).await }
        };
        for warning in warnings {
            say(warning).await?;
        }
        let built = match run(&daemon, args, context, Some(&sink).filter(|_| !is_quiet)).await? {
            Ok(built) => built,
            Err(line) => return sink.send_json(&line).await,
        };
        let config =
            Config { labels: labels.clone(), ..Config::default() }.over(Image::new(built.clone()).config());
        let config =
            Config { on_build: built.config.as_ref().and_then(|config| config.on_build.clone()), ..config }
                .for_image();
        let image = match daemon
            .images
            .publish(&built, Some(config), &tags.iter().map(String::as_str).collect::<Vec<_>>())
            .await
        {
            Ok(image) => image,
            Err(failure) => return sink.send_json(&error_line(&failure.message, None)).await,
        };
        sink.send_json(&if is_quiet {
            json!({ "stream": format!("{}\n", image.id) })
        } else {
            json!({ "aux": { "ID": image.id } })
        })
        .await?;
        say(format!("Successfully built {}\n", short(&image.id))).await?;
        for tag in &tags {
            say(format!("Successfully tagged {}\n", reference::shown(tag))).await?;
        }
        Ok(())
    }))
}

pub async fn commit(daemon: &Daemon, mut request: Request) -> Result<Reply> {
    let (container, mut fields) =
        (daemon.container(request.required("container")?)?, Fields::new("", request.json().await?));
    container.after_head_start().await;
    let (config, parent) = {
        let record = container.record();
        let mut config = Config::read(&mut fields)?.over(record.config.clone());
        config.labels.insert(PRIVATE_LABEL.into(), "true".into());
        (config.for_image(), record.image_id.clone())
    };
    fields.finish()?;
    let mut temporary = TemporaryName::new(&daemon.client);
    let pack = PackDiff {
        sandbox: container.sandbox.id().into(),
        name: temporary.to_string(),
        config: Some(config.into()),
        ..PackDiff::default()
    };
    let packed = container.with_files(async { Ok(daemon.client.ask(pack).await?) }).await?;
    let facts = [
        ("parent", Some(parent.as_str())),
        ("author", request.text("author")),
        ("comment", request.text("comment")),
    ];
    let image = publish_changed(daemon, &packed, &request, &facts).await?;
    temporary.remove().await?;
    daemon.tell(&container, "commit", &[]);
    Ok(http::json(StatusCode::CREATED, &json!({ "Id": image.id })))
}

/// Gives `source` the request's `changes`, and its `repo` and `tag`.
pub async fn publish_changed(
    daemon: &Daemon,
    source: &ImageInfo,
    request: &Request,
    facts: &[(&str, Option<&str>)],
) -> Result<Image> {
    let changes: Vec<_> = request
        .all("changes")
        .into_iter()
        .flat_map(str::lines)
        .filter(|line| !line.trim().is_empty())
        .collect();
    let is_change =
        |line: &&str| line.split_whitespace().next().is_some_and(|word| has(CHANGES, &word.to_uppercase()));
    if let Some(line) = changes.iter().find(|line| !is_change(line)) {
        return Err(Failure::invalid(format!("{line:.64} is not a valid change command")));
    }
    let mut image = source.clone();
    if !changes.is_empty() {
        let empty = tempfile::tempdir()?;
        let args = BuildArgs::named_by_content(empty.path()).dockerfile_text(&format!(
            "FROM {}\n{}",
            source.name,
            changes.join("\n")
        ));
        image = daemon.client.build(args, &mut |_| (), std::future::pending()).await?;
    }
    let mut config = image.config.as_deref().cloned().unwrap_or_default();
    config.labels.extend(
        facts.iter().filter_map(|(name, value)| Some(Pair::new(format!("{OWN_LABELS}{name}"), (*value)?))),
    );
    let tag = request.text("repo").map(|repository| reference::join(repository, request.text("tag")));
    daemon.images.publish(&image, Some(config), tag.as_deref().as_slice()).await
}

pub fn error_line(message: &str, code: Option<i32>) -> Value {
    json!({ "error": message, "errorDetail": { "code": code.unwrap_or(1), "message": message } })
}

/// Gives the image, or the line that says why there is none. If this is dropped, the build clears up by itself.
async fn run(
    daemon: &Daemon,
    args: BuildArgs,
    context: TempDir,
    sink: Option<&Sink>,
) -> Result<std::result::Result<ImageInfo, Value>> {
    let ((lines, mut waiting), (_wanted, cancelled)) =
        (mpsc::channel::<Vec<u8>>(MAX_WAITING_LINES), oneshot::channel::<()>());
    let client = daemon.client.clone();
    let build = spawn_local(async move {
        let (_context, mut count, mut step) = (context, 0, String::new());
        let mut is_dropping = false;
        let mut observe = |event: BuildEvent| {
            let line = match event {
                BuildEvent::Step { text, .. } => {
                    (count, step) = (count + 1, text.into());
                    format!("Step {count} : {text}\n").into()
                }
                BuildEvent::Output(bytes) => bytes.to_vec(),
                _ => b" ---> Using cache\n".into(),
            };
            // The last place is for the notice.
            let was_dropping = std::mem::replace(&mut is_dropping, lines.capacity() <= 1);
            if !(was_dropping && is_dropping) {
                let _ = lines.try_send(if is_dropping { LEFT_OUT.into() } else { line });
            }
        };
        let built = client.build(args, &mut observe, async { _ = cancelled.await }).await;
        built.map_err(|error| {
            match (error.build_failure().and_then(|failure| failure.exit_code), step.split_once(' ')) {
                (Some(code), Some((_, script))) => {
                    let shell = if script.starts_with('[') { "" } else { "/bin/sh -c " };
                    Ok(error_line(
                        &format!("The command '{shell}{script}' returned a non-zero code: {code}"),
                        Some(code),
                    ))
                }
                _ if error.blame() == dsec_sdk::Blame::Platform => Err(Failure::from(error)),
                _ => Ok(error_line(&error.to_string(), None)),
            }
        })
    });
    let mut bytes = Vec::new();
    while let Some(more) = waiting.recv().await {
        bytes.extend(more);
        // A piece may end inside a character.
        let open = bytes.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        let text = String::from_utf8_lossy(bytes.drain(..bytes.len() - open).as_slice()).into_owned();
        if let Some(sink) = sink {
            sink.send_json(&json!({ "stream": text })).await?;
        }
    }
    match build.await.map_err(Failure::internal)? {
        Ok(image) => Ok(Ok(image)),
        // A harness scores a build that fails, so one that the platform has failed breaks the reply off.
        Err(outcome) => outcome.map(Err),
    }
}

fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|own| own == word)
}

/// Gives a warning for each limit that is not in force.
fn check_parameters(request: &Request) -> Result<Vec<String>> {
    check_platform(request)?;
    if request.text("version") == Some("2") {
        return Err(Failure::refused(
            "BuildKit's protocol",
            "set DOCKER_BUILDKIT=0; a Dockerfile still has BuildKit's meaning",
        ));
    }
    let is_set = |value: &str| !["0", "false", "False", "null", "[]", "{}"].contains(&value);
    let others = request
        .parameters()
        .filter(|(name, value)| is_set(value) && !has(HONOURED, name) && !has(IDLE, name));
    let warn = |(name, _): (&str, &str)| match has(LIMITS, name) {
        true => Ok(format!("[Warning] {name} is not in force: each step has the node's default limits\n")),
        false => Err(Failure::refused(format_args!("the build's {name:.64}"), "it is not supported")),
    };
    others.map(warn).collect()
}

fn args_for(request: &Request, context: &Path) -> Result<BuildArgs> {
    let mut args =
        BuildArgs::named_by_content(context).no_cache(request.flag("nocache")).pull(request.flag("pull"));
    if let Some(path) = request.text("dockerfile").map(Path::new) {
        if path.components().any(|part| !matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(Failure::invalid("the Dockerfile must be within the build context"));
        }
        args = args.dockerfile(context.join(path));
    }
    args = match request.text("networkmode") {
        None | Some("default" | "bridge") => args.network_rule("*", true),
        Some("none") => args,
        Some(other) => {
            return Err(Failure::refused(
                format_args!("the build's networkmode={other:.64}"),
                "it is default or none",
            ));
        }
    };
    for line in request.all("extrahosts") {
        let Pair { name, value } = host::extra_host(line)?;
        args = args.extra_host(name, value);
    }
    let given = request.json_parameter::<BTreeMap<String, Option<String>>>("buildargs")?;
    let args = given
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .fold(args, |args, (name, value)| args.build_arg(name, value));
    Ok(request.text("target").into_iter().fold(args, BuildArgs::target))
}

/// `tar` writes nothing outside the folder.
fn unpack(spool: &Path) -> io::Result<TempDir> {
    let (tar, folder) =
        (open_tar(spool)?.ok_or_else(|| io::Error::other("it is no tar"))?, tempfile::tempdir()?);
    let mut archive = tar::Archive::new(io::Read::take(tar, dsec_archive::MAX_BYTES));
    archive.set_preserve_permissions(true);
    archive.unpack(folder.path()).map(|()| folder)
}
