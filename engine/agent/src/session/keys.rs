//! Gives a repeated `OpenSession` the session that the first one opened.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use dsec_proto::limits::MAX_KEY_BYTES;
use dsec_proto::message::Exec;
use dsec_proto::{Code, Fault, Result};
use tokio::sync::OnceCell;

/// Past this, the oldest key of a closed session is forgotten.
const MAX_KEYS: usize = 4096;

#[derive(Debug, Default)]
pub struct Keys(RefCell<VecDeque<Rc<Claim>>>);

#[derive(Debug)]
pub struct Claim {
    key: String,
    digest: u64,
    /// Of those who hold the claim, one at a time tries to fill it.
    pub number: OnceCell<u64>,
}

impl Keys {
    pub fn claim(&self, key: String, launch: &Exec, is_open: impl Fn(u64) -> bool) -> Result<Rc<Claim>> {
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            return Err(Fault::invalid(format!("a key has 1 to {MAX_KEY_BYTES} bytes, not {}", key.len())));
        }
        let (mut claims, digest) = (self.0.borrow_mut(), digest(launch));
        // A key whose session could not be opened is free again.
        claims.retain(|claim| claim.number.initialized() || Rc::strong_count(claim) > 1);
        match claims.iter().find(|claim| claim.key == key) {
            Some(claim) if claim.digest == digest => return Ok(claim.clone()),
            Some(_) => {
                let message = format!("the key '{key}' has opened a session with another env, cwd or user");
                return Err(Fault::new(Code::KeyConflict, message));
            }
            None => {}
        }
        let is_closed = |claim: &Rc<Claim>| claim.number.get().is_some_and(|number| !is_open(*number));
        if claims.len() >= MAX_KEYS
            && let Some(oldest) = claims.iter().position(is_closed)
        {
            claims.remove(oldest);
        }
        let claim = Rc::new(Claim { key, digest, number: OnceCell::new() });
        claims.push_back(claim.clone());
        Ok(claim)
    }
}

/// The order of the variables does not count.
fn digest(launch: &Exec) -> u64 {
    let env = launch.env.iter().map(|pair| hash((&pair.name, &pair.value))).fold(0, u64::wrapping_add);
    hash((env, &launch.cwd, &launch.user))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
