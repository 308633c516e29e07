//! What a shard has of the real host, for its backends and its function calls.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dsec_container::Containers;
use dsec_image::Image;
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::Semaphore;

use crate::borrowed::Holders;
use crate::config::Settings;
use crate::disk::Disk;
use crate::gpus::Gpus;
use crate::images::{Images, Parts, Recent, Requester};
use crate::launcher::Launcher;
use crate::layers::{Held, Layers};
use crate::runtime::on_own_thread;
use crate::timer::Timer;

#[derive(Debug)]
pub struct Host {
    pub settings: Arc<Settings>,
    pub timer: Timer,
    pub disk: Rc<Disk>,
    pub images: Images,
    pub recent_images: Recent,
    pub layers: Layers,
    pub launcher: Rc<Launcher>,
    pub holders: Holders,
    pub gpus: Arc<Gpus>,
    pub threads: ThreadLimits,
}

/// Each kind of blocking work has a limit of its own, so that a long queue for one holds up no other.
#[derive(Debug)]
pub struct ThreadLimits {
    cgroups: Semaphore,
    pub prefetches: Semaphore,
    pub monitors: Semaphore,
    pub checkpoints: Semaphore,
    pub prunes: Semaphore,
    pub listings: Arc<Semaphore>,
}

impl Default for ThreadLimits {
    fn default() -> Self {
        let limit = Semaphore::new;
        Self {
            cgroups: limit(8),
            prefetches: limit(4),
            monitors: limit(16),
            checkpoints: limit(8),
            prunes: limit(2),
            listings: limit(4).into(),
        }
    }
}

impl Host {
    /// The image that `parts` make, with its layers mounted.
    pub async fn hold_image(&self, requester: Requester<'_>, parts: Parts<'_>) -> Result<(Image, Held)> {
        let image = self.images.compose(requester, parts).await?;
        parts.names().for_each(|name| self.recent_images.note(name));
        self.layers.hold(&image.layers).await.map(|layers| (image, layers))
    }

    /// For work on the cgroups of the sandbox `name` that takes a fraction of a second at most.
    pub async fn briefly<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Containers, &str) -> dsec_linux::Result<T> + Send + 'static,
    ) -> Result<T> {
        let _thread = self.threads.cgroups.acquire().await.map_err(Fault::internal)?;
        self.until(name, future::pending(), |containers, name, _| work(containers, name)).await
    }

    /// For longer work, which can ask whether it is still wanted. It is not after `unwanted`.
    pub async fn until<T: Send + 'static>(
        &self,
        name: &str,
        unwanted: impl Future<Output = ()>,
        work: impl FnOnce(&Containers, &str, &dyn Fn() -> bool) -> dsec_linux::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (settings, name) = (self.settings.clone(), name.to_owned());
        let is_wanted = Arc::new(AtomicBool::new(true));
        let heard = is_wanted.clone();
        let watch = async {
            unwanted.await;
            is_wanted.store(false, Ordering::Relaxed);
            future::pending().await
        };
        let work =
            move || work(&settings.containers, &name, &|| heard.load(Ordering::Relaxed)).map_err(unavailable);
        future::or(watch, on_own_thread(work)).await
    }

    /// The fault for something that the host could not do. A full disk is the likeliest cause.
    pub fn failure(&self, error: impl std::fmt::Display) -> Fault {
        self.disk.check_now().err().unwrap_or_else(|| unavailable(error))
    }
}

pub fn unavailable(error: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, error.to_string())
}
