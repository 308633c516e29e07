//! Containers of any shard, while a call on this one needs their namespaces.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

#[derive(Debug)]
pub struct Handle {
    pub process: OwnedFd,
    pub project: String,
}

/// The holders of the volumes that creates under way are to mount, by their ids.
#[derive(Debug, Default)]
pub struct Holders(RefCell<HashMap<String, Weak<Handle>>>);

#[derive(Debug)]
pub struct Loan<'a> {
    holders: &'a Holders,
    id: String,
    handle: Rc<Handle>,
}

impl Holders {
    /// It is found until the last of its loans is dropped.
    pub fn add(&self, id: String, handle: Handle) -> Loan<'_> {
        let handle = self.find(&id).unwrap_or_else(|| handle.into());
        self.0.borrow_mut().insert(id.clone(), Rc::downgrade(&handle));
        Loan { holders: self, id, handle }
    }

    pub fn find(&self, id: &str) -> Option<Rc<Handle>> {
        self.0.borrow().get(id)?.upgrade()
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if Rc::strong_count(&self.handle) == 1 {
            self.holders.0.borrow_mut().remove(&self.id);
        }
    }
}
