//! What a gateway counts for its metrics.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use dsec_proto::{Body, Code, Result};

type RequestAndCode = (&'static str, &'static str);

#[derive(Debug, Default)]
pub struct Counters {
    pub calls: RefCell<BTreeMap<RequestAndCode, (u64, Duration)>>,
    pub tries: RefCell<BTreeMap<&'static str, u64>>,
    pub shed_calls: Cell<u64>,
    pub shed_clients: Cell<u64>,
    pub follows_etcd: Cell<Option<bool>>,
}

impl Counters {
    pub fn note_call(&self, request: &'static str, time: Duration, outcome: &Result<Body>) {
        let code =
            outcome.as_ref().map_or_else(|fault| fault.code.variant_name().unwrap_or("Other"), |_| "OK");
        let mut calls = self.calls.borrow_mut();
        let (count, total) = calls.entry((request, code)).or_default();
        (*count, *total) = (*count + 1, *total + time);
    }

    pub fn note_try<T>(&self, outcome: &Result<T>) {
        let outcome = match outcome {
            Ok(_) => "placed",
            Err(fault) if fault.code == Code::Overloaded => "full",
            Err(_) => "failed",
        };
        *self.tries.borrow_mut().entry(outcome).or_default() += 1;
    }
}
