//! The page's own files.

use hyper::body::Bytes;
use hyper::header::{CACHE_CONTROL, ETAG, HeaderValue, IF_NONE_MATCH};
use hyper::{Method, Request, StatusCode};

use super::error::{Error, Result};
use crate::http::reply::{self, Reply};

const MISSING: &str = "This dsec was built without its web page, since npm was missing or could not fetch the page's \
libraries.

Install Node.js 18 or later with npm, as by `sudo apt install nodejs npm`. Then build dsec again, with `make build` or
`cargo install --locked --path cli`, and restart it. All else works without the page.
";

#[derive(Debug)]
pub struct Page(Vec<File>);

#[derive(Debug)]
struct File {
    name: &'static str,
    bytes: &'static [u8],
    tag: String,
}

impl Page {
    pub fn new(files: &[(&'static str, &'static [u8])]) -> Self {
        let tag = |bytes| format!("\"{:.32}\"", blake3::hash(bytes).to_hex().as_str());
        Self(files.iter().map(|&(name, bytes)| File { name, bytes, tag: tag(bytes) }).collect())
    }

    /// Any other path is one of the page's views.
    pub(super) fn answer<B>(&self, request: &Request<B>) -> Result<Reply> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return Err(Error::new(StatusCode::METHOD_NOT_ALLOWED, "the page takes only GET and HEAD"));
        }
        let find = |name| self.0.iter().find(|file| file.name == name);
        let named = request.uri().path().strip_prefix("/ui/").and_then(find);
        let Some(File { name, bytes, tag }) = named.or_else(|| find("index.html")) else {
            let text = Bytes::from_static(MISSING.as_bytes());
            return Ok(reply::of_type("text/plain; charset=utf-8", StatusCode::NOT_IMPLEMENTED, text));
        };
        let content_type = match name.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let mut reply = if request.headers().get(IF_NONE_MATCH).is_some_and(|known| known == tag) {
            reply::of_type(content_type, StatusCode::NOT_MODIFIED, Bytes::new())
        } else {
            reply::of_type(content_type, StatusCode::OK, Bytes::from_static(bytes))
        };
        let headers = reply.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        headers.extend(HeaderValue::from_str(tag).ok().map(|tag| (ETAG, tag)));
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn a_build_without_the_page_says_how_to_get_it() {
        let reply = Page::new(&[]).answer(&Request::get("/ui").body(()).unwrap()).unwrap();
        assert_eq!(reply.status(), StatusCode::NOT_IMPLEMENTED);
        let text = reply.into_body().collect().await.unwrap().to_bytes();
        assert!(str::from_utf8(&text).unwrap().contains("apt install nodejs npm"));
    }
}
