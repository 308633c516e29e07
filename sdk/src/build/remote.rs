//! The sources of `ADD` that are not in the context. The client fetches them. Everything here blocks.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};

use sha2::{Digest, Sha256};
use ureq::tls::{Certificate, TlsConfig};

use super::bundle::{Bundle, unusable};
use super::context::Context;
use super::pattern::{Ignore, literal};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_hours(1);

/// They go over the user's own.
const GIT_SETTINGS: [&str; 5] = [
    "core.autocrlf=false",
    "core.hooksPath=/dev/null",
    "core.logAllRefUpdates=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
];

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub checksum: Option<String>,
    pub keeps_git_dir: bool,
    pub unpacks: bool,
}

pub fn is_remote(source: &str) -> bool {
    source.contains("://") || source.starts_with("git@")
}

pub fn add(url: &str, options: &Options, bundle: &mut Bundle) -> io::Result<()> {
    let (address, fragment) = url.split_once('#').unwrap_or((url, ""));
    let (location, query) = address.split_once('?').unwrap_or((address, ""));
    let is_http = location.starts_with("http://") || location.starts_with("https://");
    let folder = tempfile::tempdir()?;
    let fetched = if is_http && !location.ends_with(".git") {
        download(address, options, folder.path(), bundle).map(|name| (name, "", options.unpacks))
    } else {
        Repository::new(location, query, fragment, options).and_then(|repository| {
            repository.check_out(folder.path())?;
            Ok((repository.subfolder.to_owned(), if options.keeps_git_dir { "" } else { "**/.git" }, false))
        })
    };
    // A URL may have a password before its host, and a token in its query.
    let shown = location.rsplit('@').next().unwrap_or_default();
    let (source, ignored, extracts) =
        fetched.map_err(|error| unusable(format!("cannot fetch {shown:.256}: {error}")))?;
    let context = Context { root: folder.path().into(), ignore: Ignore::parse(ignored).map_err(unusable)? };
    context.add(&literal(&source), false, extracts, bundle)
}

/// Gives the file's name in `folder`.
fn download(url: &str, options: &Options, folder: &Path, bundle: &Bundle) -> io::Result<String> {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
    let provider = dsec_proto::tls::provider();
    let tls =
        TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(roots.into()).build();
    let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(DOWNLOAD_TIMEOUT));
    let config = config.timeout_connect(Some(ANSWER_TIMEOUT)).timeout_recv_response(Some(ANSWER_TIMEOUT));
    let answer = config.build().new_agent().get(url).call().map_err(io::Error::other)?;

    let uri = url.parse::<ureq::http::Uri>().map_err(io::Error::other)?;
    let path = percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy();
    let name = Path::new(&*path).file_name().and_then(|name| name.to_str()).unwrap_or("__unnamed__");
    let modified = answer
        .headers()
        .get("last-modified")
        .and_then(|time| httpdate::parse_http_date(time.to_str().ok()?).ok());
    // The bundle refuses a file of this size.
    let mut body = answer.into_body().into_reader().take(dsec_archive::MAX_BYTES + 1);
    let (mut file, mut hasher, mut buffer) =
        (File::create(folder.join(name))?, Sha256::new(), vec![0; 1 << 16]);
    while let length @ 1.. = body.read(&mut buffer)? {
        bundle.check_wanted()?;
        hasher.update(&buffer[..length]);
        file.write_all(&buffer[..length])?;
    }
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.set_modified(modified.unwrap_or(UNIX_EPOCH))?;
    let found = format!("sha256:{}", hex::encode(hasher.finalize()));
    check(options.checksum.as_deref(), &found, |wanted| wanted == found).map(|()| name.to_owned())
}

struct Repository<'a> {
    url: &'a str,
    revision: String,
    subfolder: &'a str,
    checksum: Option<&'a str>,
}

impl<'a> Repository<'a> {
    fn new(url: &'a str, query: &'a str, fragment: &'a str, options: &'a Options) -> io::Result<Self> {
        let (revision, subfolder) = fragment.split_once(':').unwrap_or((fragment, ""));
        let mut repository =
            Self { url, revision: revision.into(), subfolder, checksum: options.checksum.as_deref() };
        for field in query.split('&').filter(|field| !field.is_empty()) {
            match field.split_once('=').unwrap_or((field, "")) {
                ("ref", name) => repository.revision = name.into(),
                ("tag", name) => repository.revision = format!("refs/tags/{name}"),
                ("branch", name) => repository.revision = format!("refs/heads/{name}"),
                ("subdir", path) => repository.subfolder = path,
                ("checksum" | "commit", id) => repository.checksum = Some(id),
                (other, _) => {
                    return Err(io::Error::other(format!("'{other:.64}' in its query is not supported")));
                }
            }
        }
        Ok(repository)
    }

    /// The same commit gives the same files, those in `.git` too, and they say nothing of the client's user.
    fn check_out(&self, folder: &Path) -> io::Result<()> {
        let mut settings = GIT_SETTINGS.map(str::to_owned).to_vec();
        let mut url = self.url.to_owned();
        if let Some((scheme @ ("http" | "https"), rest)) = self.url.split_once("://")
            && let Some((user, host)) =
                rest.split('/').next().and_then(|authority| authority.rsplit_once('@'))
        {
            settings.push(format!("url.{scheme}://{user}@{host}/.insteadOf={scheme}://{host}/"));
            url = format!("{scheme}://{}", &rest[user.len() + 1..]);
        }
        let git = |arguments: &[&str]| git(folder, &settings, arguments);
        git(&["init", "--quiet", "--template="])?;
        git(&["remote", "add", "--", "origin", &url])?;
        let revision = if self.revision.is_empty() { "HEAD" } else { &self.revision };
        // Not every server can leave out the history.
        git(&["fetch", "--quiet", "--depth=1", "--", "origin", revision])
            .or_else(|_| git(&["fetch", "--quiet", "--", "origin", revision]))?;
        git(&["checkout", "--quiet", "FETCH_HEAD"])?;
        let commit = git(&["rev-parse", "HEAD"])?;
        check(self.checksum, &commit, |wanted| commit.starts_with(wanted))?;
        git(&["submodule", "--quiet", "update", "--init", "--recursive"])?;
        // The index has the files' inodes and times.
        ["index", "FETCH_HEAD"]
            .iter()
            .try_for_each(|name| std::fs::remove_file(folder.join(".git").join(name)))?;
        git(&["read-tree", "HEAD"]).map(drop)
    }
}

fn git(folder: &Path, settings: &[String], arguments: &[&str]) -> io::Result<String> {
    // The files get the modes that they would under Docker, whatever the user's umask.
    let mut git = Command::new("sh");
    git.args(["-c", r#"umask 022; exec git "$@""#, "git"]);
    git.args(settings.iter().flat_map(|setting| ["-c", setting])).args(arguments);
    // No Dockerfile may read the client's own repositories, or run a helper there.
    git.env("GIT_ALLOW_PROTOCOL", "http:https:git:ssh").env("GIT_TERMINAL_PROMPT", "0");
    // Under a hook, these name the user's repository.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"] {
        git.env_remove(name);
    }
    let output = git.current_dir(folder).stdin(Stdio::null()).output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(io::Error::other(text(&output.stderr)))
    }
}

fn check(checksum: Option<&str>, found: &str, matches: impl Fn(&str) -> bool) -> io::Result<()> {
    match checksum.filter(|wanted| !matches(wanted)) {
        Some(wanted) => Err(io::Error::other(format!("its checksum is {found}, not {wanted:.128}"))),
        None => Ok(()),
    }
}
