//! The node or gateway that requests go to. The connection to it outlasts any one engine.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::Fault;
use dsec_proto::message::{FindImage, ImageInfo, Pull};
use dsec_sdk::{BUILD_CACHE_PREFIX, Client, ErrorKind, FnCallArgs, FnCallOutput, Result, TEMPORARY_PREFIX};
use tokio::sync::{Mutex, OnceCell};

/// Tokens that have a connection. Past this, all are made anew.
const MAX_TOKENS: usize = 1024;

/// The upstream as each token sees it.
#[derive(Debug)]
pub struct Upstreams {
    own: Arc<Upstream>,
    by_token: Mutex<HashMap<String, Arc<Upstream>>>,
}

impl Upstreams {
    pub fn new(endpoint: String, configured_image: Option<String>) -> Self {
        Self { own: Upstream::new(endpoint, configured_image, OnceCell::new()), by_token: Mutex::default() }
    }

    pub async fn for_token(&self, token: Option<String>) -> Result<Arc<Upstream>> {
        let Some(token) = token else { return Ok(self.own.clone()) };
        if let Some(upstream) = self.by_token.lock().await.get(&token) {
            return Ok(upstream.clone());
        }
        let Upstream { endpoint, configured_image, .. } = &*self.own;
        let client = Client::connect(endpoint, Some(&token)).await?;
        let mut known = self.by_token.lock().await;
        if known.len() >= MAX_TOKENS {
            known.clear();
        }
        Ok(known
            .entry(token)
            .or_insert_with(|| Upstream::new(endpoint.clone(), configured_image.clone(), client.into()))
            .clone())
    }
}

#[derive(Debug)]
pub struct Upstream {
    endpoint: String,
    client: OnceCell<Client>,
    configured_image: Option<String>,
    /// Kept while it exists, so that importing another does not fail a job that is under way.
    only_image: Mutex<Option<String>>,
}

impl Upstream {
    fn new(endpoint: String, configured_image: Option<String>, client: OnceCell<Client>) -> Arc<Self> {
        Arc::new(Self { endpoint, client, configured_image, only_image: Mutex::default() })
    }

    pub async fn client(&self) -> Result<&Client> {
        self.client.get_or_try_init(|| Client::connect(&self.endpoint, None)).await
    }

    /// Makes one attempt, in `image` or else the default one.
    pub async fn run_fncall(&self, args: FnCallArgs, image: Option<&str>) -> Result<FnCallOutput> {
        // Repeats are left to the caller, which knows how much time each still has.
        let client = self.client().await?.clone().reconnect_timeout(Duration::ZERO);
        match image.or(self.configured_image.as_deref()) {
            Some(image) => client.run_fncall(args.image(image)).await,
            None => self.run_in_only_image(&client, args).await,
        }
    }

    /// The image for requests that name none.
    pub async fn default_image(&self) -> Result<ImageInfo> {
        let client = self.client().await?;
        let find = |name, pull| client.ask::<ImageInfo>(FindImage { name, pull });
        if let Some(image) = &self.configured_image {
            return find(image.clone(), Pull::IfMissing).await;
        }
        let image = self.only_image(client).await?;
        match find(image.clone(), Pull::Never).await {
            Err(error) if error.kind() == ErrorKind::ImageNotFound => {
                self.only_image.lock().await.take_if(|current| *current == image);
                find(self.only_image(client).await?, Pull::Never).await
            }
            outcome => outcome,
        }
    }

    async fn run_in_only_image(&self, client: &Client, args: FnCallArgs) -> Result<FnCallOutput> {
        let image = self.only_image(client).await?;
        match client.run_fncall(args.clone().image(&image)).await {
            Err(error) if error.kind() == ErrorKind::ImageNotFound => {
                self.only_image.lock().await.take_if(|current| *current == image);
                client.run_fncall(args.image(self.only_image(client).await?)).await
            }
            outcome => outcome,
        }
    }

    async fn only_image(&self, client: &Client) -> Result<String> {
        let mut chosen = self.only_image.lock().await;
        if let Some(image) = &*chosen {
            return Ok(image.clone());
        }
        let mut images = client.images().await?;
        images.retain(|image| {
            ![BUILD_CACHE_PREFIX, TEMPORARY_PREFIX].iter().any(|own| image.name.starts_with(own))
        });
        let problem = match &images[..] {
            [only] => return Ok(chosen.insert(only.name.clone()).clone()),
            [] => "the store has no image: add one with `dsec image import` or `dsec image pull`".to_owned(),
            several => format!(
                "the store has {} images: choose one with ?image=NAME in the URL, or with `image` under [http] \
                 in the node's configuration",
                several.len()
            ),
        };
        Err(Fault::invalid(problem).into())
    }
}
