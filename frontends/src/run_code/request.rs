//! A request's JSON, as a function call. The node checks its language, paths and limits.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dsec_proto::limits::MAX_FNCALL_FILES;
use dsec_sdk::FnCallArgs;
use serde::Deserialize;

use crate::http::reply::Refusal;

const DEFAULT_TIMEOUT_S: f64 = 10.0;
const DEFAULT_QUEUE_TIMEOUT_S: f64 = 600.0;

/// SandboxFusion's, whose requests have no field for a GPU.
const GPU_LANGUAGES: [&str; 2] = ["cuda", "python_gpu"];

/// Null counts as absent. Unknown fields are ignored, as SandboxFusion ignores them.
#[derive(Deserialize)]
#[serde(expecting = "an object with `code` and `language`")]
struct Fields {
    code: String,
    language: String,
    stdin: Option<String>,
    compile_timeout: Option<f64>,
    run_timeout: Option<f64>,
    #[serde(rename = "memory_limit_MB")]
    memory_limit_mb: Option<i64>,
    files: Option<BTreeMap<String, Option<String>>>,
    fetch_files: Option<Vec<String>>,
}

pub struct Job {
    /// Without an image.
    pub args: FnCallArgs,
    /// Of both steps together.
    pub timeouts: Duration,
}

/// What verl's user can say only in the URL.
pub struct Query {
    pub image: Option<String>,
    pub queue_timeout: Duration,
}

impl Query {
    /// A misspelt parameter is refused, since the program would otherwise run in the wrong image.
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let (mut image, mut seconds) = (None, None);
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match (&*name, value.parse()) {
                ("image", _) if image.is_none() => image = Some(value.into_owned()),
                ("queue_timeout", Ok(value)) if seconds.is_none() => seconds = Some(value),
                _ => {
                    let rule = "the URL's query can have only ?image=NAME and queue_timeout=SECONDS";
                    return Err(Refusal::invalid(rule));
                }
            }
        }
        Ok(Self {
            image,
            queue_timeout: timeout("queue_timeout", seconds.or(Some(DEFAULT_QUEUE_TIMEOUT_S)))?,
        })
    }
}

impl Job {
    pub fn parse(body: Vec<u8>) -> Result<Self, Refusal> {
        let fields = Fields::parse(body)?;
        let compile_timeout = timeout("compile_timeout", fields.compile_timeout)?;
        let run_timeout = timeout("run_timeout", fields.run_timeout)?;
        let has_gpu = GPU_LANGUAGES.iter().any(|name| name.eq_ignore_ascii_case(fields.language.trim()));
        let mut args = FnCallArgs::new("", fields.language, fields.code)
            .gpus(has_gpu.into())
            .compile_timeout(compile_timeout)
            .run_timeout(run_timeout);
        if let Some(stdin) = fields.stdin {
            args = args.stdin(stdin);
        }
        if let Some(limit) = fields.memory_limit_mb.filter(|limit| *limit != -1) {
            args = args.memory_limit_mb(limit.try_into().map_err(|_| {
                Refusal::invalid(format!(
                    "memory_limit_MB must be a size, or -1 for the default, not {limit}"
                ))
            })?);
        }

        let (files, fetch_files) = (fields.files.unwrap_or_default(), fields.fetch_files.unwrap_or_default());
        if files.len().max(fetch_files.len()) > MAX_FNCALL_FILES {
            return Err(Refusal::invalid(format!(
                "files and fetch_files can each have {MAX_FNCALL_FILES} paths"
            )));
        }
        for (path, content) in files.into_iter().filter_map(|(path, content)| Some((path, content?))) {
            let content = decode(&path, content)?;
            args = args.file(path, content);
        }
        let args = fetch_files.into_iter().fold(args, FnCallArgs::fetch_file);
        Ok(Self { args, timeouts: compile_timeout + run_timeout })
    }
}

impl Fields {
    fn parse(body: Vec<u8>) -> Result<Self, Refusal> {
        let mut json = serde_json::Deserializer::from_slice(&body);
        let fields = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string());
        let whole = fields.and_then(|fields| json.end().map(|()| fields).map_err(|error| error.to_string()));
        whole.map_err(|error| Refusal::invalid(format!("the body is not the JSON of a request: {error}")))
    }
}

fn timeout(field: &str, seconds: Option<f64>) -> Result<Duration, Refusal> {
    dsec_proto::message::duration(field, seconds.unwrap_or(DEFAULT_TIMEOUT_S)).map_err(Refusal::invalid)
}

/// `base64` and Python's `encodebytes` break their lines.
fn decode(path: &str, text: String) -> Result<Vec<u8>, Refusal> {
    let mut text = text.into_bytes();
    text.retain(|byte| !byte.is_ascii_whitespace());
    let content = BASE64_STANDARD.decode(text);
    content.map_err(|error| Refusal::invalid(format!("the file '{path:.256}' is not base64: {error}")))
}
