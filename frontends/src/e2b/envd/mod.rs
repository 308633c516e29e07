//! Commands and files, as envd serves them. At E2B that runs in each sandbox. Here nothing does but dsec's own agent.

mod entry;
mod envelope;
mod files;
mod filesystem;
mod multipart;
mod output;
mod process;
mod rpc;
mod signature;
mod target;
mod watch;

use hyper::body::Incoming;
use hyper::{Method, Request};

use super::context::Context;
use super::error::{Error, Result};
use super::grant::Purpose;
use super::input::header;
use super::instance::Instance;
use super::json::{self, no_content};
use super::query::Query;
use crate::http::reply::Reply;
pub use envelope::Envelopes;
pub use multipart::{Multipart, Piece};
pub use rpc::Framing;
use rpc::{Timing, read_enveloped};
use signature::Signed;
use target::Target;

pub async fn answer(
    context: Context<'_>,
    sandbox: Option<&str>,
    request: Request<Incoming>,
) -> Result<Reply> {
    let framing = Framing::of(&request);
    let (head, body) = request.into_parts();
    let (headers, path, budgets) = (&head.headers, head.uri.path(), context.budgets);
    let grant = header(headers, "x-access-token");

    let mut query = Query::of(&head.uri);
    let (file, username) = (query.take::<String>("path")?, query.take::<String>("username")?);
    let signed = Signed::of(&mut query, &head.method, file.as_deref(), username.as_deref())?;
    query.finish()?;
    let (caller, sandbox) = match (sandbox, signed.filter(|_| path == "/files" && grant.is_none())) {
        (_, Some(signed)) => signed.admit(context, headers, sandbox).await?,
        (Some(sandbox), None) => {
            let caller =
                context.admit_grant(headers, Purpose::Envd { sandbox }, grant.unwrap_or_default()).await?;
            (caller, sandbox.to_owned())
        }
        (None, None) => return Err(Error::invalid("the header E2b-Sandbox-Id is missing")),
    };
    if (&head.method, path) == (&Method::GET, "/health") {
        return Instance::find_unless_lost(&caller.client, &sandbox)
            .await?
            .awake()
            .await
            .map(|_| no_content());
    }

    let instance = Instance::find(&caller.client, &sandbox).await?.awake().await?;
    let target =
        Target::new(instance, username.map_or_else(|| rpc::user(headers), |name| Ok(Some(name)))?).await?;
    match (&head.method, path, framing) {
        (&Method::GET, "/files", _) => files::read(&target, headers, file).await,
        (&Method::POST, "/files", _) => files::write(budgets, &target, headers, file, body).await,
        (_, _, Some(Framing::Unary)) => {
            let held = json::read_bytes(budgets, body).await?;
            unary(context, &target, path, &held.bytes).await
        }
        (_, "/process.Process/StreamInput", Some(Framing::Stream)) => {
            process::stream_input(&target, body).await
        }
        (_, "/process.Process/Start", Some(Framing::Stream)) => {
            process::start(&target, Timing::of(headers)?, read_enveloped(budgets, body).await?).await
        }
        (_, "/process.Process/Connect", Some(Framing::Stream)) => {
            process::connect(&target, Timing::of(headers)?, read_enveloped(budgets, body).await?).await
        }
        (_, "/filesystem.Filesystem/WatchDir", Some(Framing::Stream)) => {
            watch::stream(target, Timing::of(headers)?, read_enveloped(budgets, body).await?).await
        }
        _ if rpc::is_service(path) => Err(rpc::no_method(path)),
        _ => Err(Error::no_route(&head.method, path)),
    }
}

async fn unary(context: Context<'_>, target: &Target, path: &str, body: &[u8]) -> Result<Reply> {
    let budgets = context.budgets;
    let answer = match path {
        "/process.Process/List" => process::list(target, json::parse(body)?).await?,
        "/process.Process/Update" => process::update(target, json::parse(body)?).await?,
        "/process.Process/SendInput" => process::send_input(target, json::parse(body)?).await?,
        "/process.Process/SendSignal" => process::send_signal(target, json::parse(body)?).await?,
        "/process.Process/CloseStdin" => process::close_stdin(target, json::parse(body)?).await?,
        "/filesystem.Filesystem/Stat" => filesystem::stat(target, json::parse(body)?).await?,
        "/filesystem.Filesystem/MakeDir" => filesystem::make_dir(target, json::parse(body)?).await?,
        "/filesystem.Filesystem/Move" => filesystem::rename(target, json::parse(body)?).await?,
        "/filesystem.Filesystem/Remove" => filesystem::remove(target, json::parse(body)?).await?,
        "/filesystem.Filesystem/CreateWatcher" => watch::create(target, json::parse(body)?).await?,
        "/filesystem.Filesystem/RemoveWatcher" => watch::remove(target, json::parse(body)?).await?,
        // These two can be long, so they are written with no tree of values between.
        "/filesystem.Filesystem/ListDir" => {
            return rpc::reply(budgets, &filesystem::list_dir(target, json::parse(body)?).await?);
        }
        "/filesystem.Filesystem/GetWatcherEvents" => {
            return rpc::reply(budgets, &watch::poll(target, json::parse(body)?).await?);
        }
        _ => return Err(rpc::no_method(path)),
    };
    rpc::reply(budgets, &answer)
}
