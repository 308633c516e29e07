//! Single HTTP requests, each of which blocks until a deadline at most.

use std::error::Error as _;
use std::io;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use reqwest::redirect::Policy;
use reqwest::{Method, RequestBuilder, Response, Url};
use tokio::runtime::{Builder, Runtime};

use super::Failure;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For an answer to start, and between two pieces of it.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const USER_AGENT: &str = concat!("dsec/", env!("CARGO_PKG_VERSION"));

pub struct Transport {
    /// For loopback, which must not go to the environment's proxy.
    direct: OnceLock<reqwest::Result<reqwest::Client>>,
    proxied: OnceLock<reqwest::Result<reqwest::Client>>,
    runtime: Runtime,
}

impl Transport {
    pub fn new() -> io::Result<Self> {
        crate::tls::choose_provider();
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { direct: OnceLock::new(), proxied: OnceLock::new(), runtime })
    }

    pub fn request(&self, method: Method, url: Url) -> Result<RequestBuilder, Failure> {
        let builder = || {
            let builder = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).user_agent(USER_AGENT);
            builder.redirect(Policy::none())
        };
        let client = if is_loopback(&url) {
            self.direct.get_or_init(|| builder().no_proxy().build())
        } else {
            self.proxied.get_or_init(|| builder().build())
        };
        Ok(client.as_ref().map_err(|error| Failure::Unavailable(describe(error)))?.request(method, url))
    }

    /// Reads none of the body.
    pub fn send(&self, request: RequestBuilder, deadline: Instant) -> Result<Response, Failure> {
        self.wait(async { request.send().await }, deadline)
    }

    pub fn next_piece(&self, response: &mut Response, deadline: Instant) -> Result<Option<Bytes>, Failure> {
        self.wait(response.chunk(), deadline)
    }

    /// The whole body, unless it has more than `max_bytes`.
    pub fn body(
        &self,
        mut response: Response,
        max_bytes: u64,
        deadline: Instant,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let mut body = Vec::new();
        while let Some(piece) = self.next_piece(&mut response, deadline)? {
            if (body.len() + piece.len()) as u64 > max_bytes {
                return Ok(None);
            }
            body.extend_from_slice(&piece);
        }
        Ok(Some(body))
    }

    fn wait<T>(
        &self,
        step: impl Future<Output = reqwest::Result<T>>,
        deadline: Instant,
    ) -> Result<T, Failure> {
        let too_slow = || Failure::Unavailable("it is too slow".into());
        let left = deadline.checked_duration_since(Instant::now()).ok_or_else(too_slow)?;
        match self.runtime.block_on(async { tokio::time::timeout(left.min(SILENCE_TIMEOUT), step).await }) {
            Ok(outcome) => outcome.map_err(|error| Failure::Transient(describe(&error.without_url()))),
            Err(_) if left <= SILENCE_TIMEOUT => Err(too_slow()),
            Err(_) => Err(Failure::Transient(format!("it was silent for {SILENCE_TIMEOUT:?}"))),
        }
    }
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn describe(error: &reqwest::Error) -> String {
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
    if error.is_connect() { format!("it is unreachable: {cause}") } else { cause }
}
