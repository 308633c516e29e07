//! A function call, checked and with the node's defaults filled in.

use std::rc::Rc;

use dsec_proto::limits::{MAX_FNCALL_FILES, MAX_GPUS, within};
use dsec_proto::message::{FnCall, output_cap_bytes};
use dsec_proto::{Fault, Result};
use dsec_sched::quota::Amount;

use crate::config::fncall::{Defaults, Limits};
use crate::config::language::{Language, Languages, check_path};

#[derive(Debug)]
pub struct Plan {
    pub request: FnCall,
    pub language: Rc<Language>,
    pub limits: Limits,
    pub output_cap_bytes: usize,
}

impl Plan {
    pub fn new(mut request: FnCall, defaults: Defaults, languages: &Languages) -> Result<Self> {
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
        if within("gpus", request.gpus, 0..=MAX_GPUS)? == 0 && request.gpu_exclusive {
            return Err(Fault::invalid("gpu_exclusive needs gpus to be at least 1"));
        }
        let output_cap_bytes = output_cap_bytes(request.max_output_bytes)?;
        let language = languages.find(&request.language)?;
        language.complete(&mut request.code);
        Ok(Self { language, request, limits, output_cap_bytes })
    }

    /// What it takes of its project's quota.
    pub fn amount(&self) -> Amount {
        let Limits { compile, run, cpu_millis, .. } = self.limits;
        let compile_mb = self.language.compile.as_ref().map_or(0, |_| compile.memory_mb);
        Amount::of(cpu_millis, run.memory_mb.max(compile_mb), self.request.gpus)
    }
}
