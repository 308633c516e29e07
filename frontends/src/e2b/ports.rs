//! An HTTP proxy to the ports of sandboxes, with upgrades such as WebSocket's.

use std::error::Error as _;
use std::io;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST, HeaderValue, UPGRADE};
use hyper::{HeaderMap, Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;

use super::context::Context;
use super::error::{Error, Result};
use super::grant::Purpose;
use super::input::{Input, header};
use super::instance::Instance;
use crate::http::body::Body;
use crate::http::limits::MAX_HEAD_BYTES;
use crate::http::reply::Reply;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const ACCESS_TOKEN: &str = "x-access-token";

/// These are about one connection, and so not passed on.
const HOP_HEADERS: [&str; 7] =
    ["connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"];

pub async fn answer(
    context: Context<'_>,
    sandbox: &str,
    port: &str,
    mut request: Request<Incoming>,
) -> Result<Reply> {
    let instance = admit(context, sandbox, request.headers_mut()).await?;
    let port: u16 = port.parse().map_err(|_| Error::invalid(format!("'{port:.64}' is not a port")))?;
    if request.method() == Method::CONNECT {
        return Err(Error::no_route(request.method(), "to a sandbox"));
    }
    let wants_upgrade = request.headers().contains_key(UPGRADE);
    let request = onward(request, &instance, port)?;
    let service = TokioIo::new(instance.awake().await?.sandbox().connect(port).await?);

    let broken = |error| blame(port, &error);
    let handshake = http1::Builder::new().max_buf_size(2 * MAX_HEAD_BYTES).handshake(service);
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    // It ends once nobody waits for the response or for its body.
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(broken)?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(back(response));
    }
    if !wants_upgrade {
        return Err(Error::new(StatusCode::BAD_GATEWAY, "the service switched protocols unasked"));
    }
    let peer = hyper::upgrade::on(&mut response).await.map_err(broken)?;
    Ok(response.map(|_| Body::tunnel(peer)))
}

/// Takes our own headers out of the request.
async fn admit(context: Context<'_>, sandbox: &str, headers: &mut HeaderMap) -> Result<Instance> {
    let offers = [(TRAFFIC_TOKEN, Purpose::Traffic { sandbox }), (ACCESS_TOKEN, Purpose::Envd { sandbox })];
    // The service may have its own use for the second of these.
    let granted = offers.into_iter().find_map(|(name, purpose)| {
        let grant = header(headers, name)?.to_owned();
        context.grants.open(purpose, &grant).map(|_| (name, purpose, grant))
    });
    let caller = match &granted {
        Some((_, purpose, grant)) => context.admit_grant(headers, *purpose, grant).await?,
        None => context.admit_local(headers).await?,
    };
    let instance = Instance::find(&caller.client, sandbox).await?;
    if granted.is_none() && instance.record.has_private_ports {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "the header E2b-Traffic-Access-Token is missing or wrong",
        ));
    }
    for name in
        ["e2b-sandbox-id", "e2b-sandbox-port", TRAFFIC_TOKEN].into_iter().chain(granted.map(|it| it.0))
    {
        headers.remove(name);
    }
    Ok(instance)
}

fn onward(request: Request<Incoming>, instance: &Instance, port: u16) -> Result<Request<Body>> {
    let (mut head, body) = request.into_parts();
    let upgrade = head.headers.get(UPGRADE).cloned();
    remove_hop_headers(&mut head.headers);
    if let Some(protocol) = upgrade {
        head.headers.extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, protocol)]);
    }
    if let Some(mask) = &instance.record.mask_request_host {
        let host = mask.replace("${PORT}", &port.to_string()).try_into();
        head.headers.insert(HOST, host.map_err(|_| Error::invalid("maskRequestHost is not a host"))?);
    }
    if body.is_end_stream() {
        return Ok(Request::from_parts(head, Body::default()));
    }
    let mut input = Input::new(body);
    let body = Body::stream(|sink| async move {
        while let Some(piece) = input.next().await? {
            sink.send(piece).await;
        }
        Ok(())
    });
    Ok(Request::from_parts(head, body))
}

fn back(response: Response<Incoming>) -> Reply {
    let (mut head, mut body) = response.into_parts();
    remove_hop_headers(&mut head.headers);
    head.version = Version::HTTP_11;
    if body.is_end_stream() {
        return Response::from_parts(head, Body::default());
    }
    let body = Body::stream(|sink| async move {
        while let Some(frame) = body.frame().await {
            sink.send(frame.map_err(io::Error::other)?.into_data().unwrap_or_default()).await;
        }
        Ok(())
    });
    Response::from_parts(head, body)
}

fn remove_hop_headers(headers: &mut HeaderMap) {
    // Beside this one, a length does not count.
    if headers.contains_key("transfer-encoding") {
        headers.remove("content-length");
    }
    let named = header(headers, "connection").unwrap_or_default().to_owned();
    for name in named.split(',').map(str::trim).chain(HOP_HEADERS) {
        headers.remove(name);
    }
}

/// A node that fails must not pass for a service that does.
fn blame(port: u16, error: &hyper::Error) -> Error {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.get_ref());
    match cause.and_then(|cause| cause.downcast_ref::<dsec_sdk::Error>()) {
        Some(fault) => fault.clone().into(),
        None if error.is_user() => Error::invalid("the request's body stalled or broke off"),
        None => {
            Error::new(StatusCode::BAD_GATEWAY, format!("the service on port {port} gave no answer: {error}"))
        }
    }
}
