//! A function call, checked and with the node's defaults filled in.

use std::path::{Component, Path};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::MAX_FNCALL_FILES;
use dsec_proto::message::{FnCall, duration, output_cap_bytes};
use dsec_proto::{Fault, Result};

use super::config::Defaults;
use super::language::{Language, Languages};
use crate::node::Settings;
use crate::sandbox::plan::{CPU_CORES, MEMORY_MB, PIDS, cpu_millis, within};

const MAX_PATH_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Plan {
    pub request: FnCall,
    pub language: Rc<Language>,
    pub limits: Limits,
    pub output_cap_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub queue_timeout: Duration,
    pub compile: StepLimits,
    pub run: StepLimits,
    cpu_millis: u32,
    pids: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub timeout: Duration,
    memory_mb: u64,
}

impl Plan {
    pub fn new(request: FnCall, defaults: Defaults, languages: &Languages) -> Result<Self> {
        let limits = Limits::new(Defaults {
            queue_timeout: request.queue_timeout_s.unwrap_or(defaults.queue_timeout),
            compile_timeout: request.compile_timeout_s.unwrap_or(defaults.compile_timeout),
            run_timeout: request.run_timeout_s.unwrap_or(defaults.run_timeout),
            compile_memory_limit_mb: request
                .compile_memory_limit_mb
                .unwrap_or(defaults.compile_memory_limit_mb),
            memory_limit_mb: request.memory_limit_mb.unwrap_or(defaults.memory_limit_mb),
            cpu_cores_limit: request.cpu_cores_limit.unwrap_or(defaults.cpu_cores_limit),
            pids_limit: request.pids_limit.unwrap_or(defaults.pids_limit),
        })?;
        within("the number of fetch_files", request.fetch_files.len(), 0..=MAX_FNCALL_FILES)?;
        request.fetch_files.iter().try_for_each(|path| check_path("fetch_files", path).map(drop))?;
        let output_cap_bytes = output_cap_bytes(request.max_output_bytes)?;
        Ok(Self { language: languages.find(&request.language)?, request, limits, output_cap_bytes })
    }
}

impl Limits {
    pub fn new(wanted: Defaults) -> Result<Self> {
        let step = |timeout: Result<_>, name, memory_mb| {
            Ok(StepLimits {
                timeout: timeout?,
                memory_mb: within(name, memory_mb, MEMORY_MB)?.cast_unsigned(),
            })
        };
        let compile_timeout = duration("compile_timeout", wanted.compile_timeout);
        Ok(Self {
            queue_timeout: duration("queue_timeout", wanted.queue_timeout)?,
            compile: step(compile_timeout, "compile_memory_limit_mb", wanted.compile_memory_limit_mb)?,
            run: step(
                duration("the run's timeout", wanted.run_timeout),
                "memory_limit_mb",
                wanted.memory_limit_mb,
            )?,
            cpu_millis: cpu_millis(within("cpu_cores_limit", wanted.cpu_cores_limit, CPU_CORES)?),
            pids: within("pids_limit", wanted.pids_limit, PIDS)?.cast_unsigned(),
        })
    }

    pub fn cores(&self) -> u32 {
        self.cpu_millis.div_ceil(1000)
    }

    pub fn of_cgroup(&self, step: StepLimits, settings: &Settings) -> dsec_container::Limits {
        let cpu_millis = settings.cpu_quota(self.cpu_millis);
        // A call has seconds to run, by the wall clock, so sandboxes must not crowd it out.
        dsec_container::Limits {
            memory_bytes: step.memory_mb << 20,
            cpu_millis,
            pids: self.pids,
            is_best_effort: false,
        }
    }
}

/// Gives a path inside the work folder in its shortest form.
pub fn check_path(what: &str, path: &str) -> Result<String> {
    let refuse = |why| Fault::invalid(format!("{what}: '{}' {why}", format!("{path:.256}").escape_debug()));
    if path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(refuse(format!("holds a NUL byte, or is over {MAX_PATH_BYTES} bytes")));
    }
    let mut names = Vec::new();
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) => names.push(name.to_string_lossy()),
            Component::CurDir => {}
            Component::ParentDir if names.pop().is_some() => {}
            _ => return Err(refuse("leaves the work folder; give a path relative to it".into())),
        }
    }
    if names.is_empty() || path.ends_with('/') {
        return Err(refuse("is not the name of a file".into()));
    }
    Ok(names.join("/"))
}
