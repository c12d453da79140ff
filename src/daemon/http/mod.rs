//! The HTTP server of a replica. It keeps clients from using up the process's open files.

mod locks;
mod probes;
mod request;
mod settings;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::locks::routes as locks;
pub use self::probes::routes as probes;
pub use self::settings::{HttpConfig, HttpSettings};

/// A connection is closed if it sends no complete request head within this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new connection is safe from eviction, so that it can send its request.
const GRACE: Duration = Duration::from_millis(20);
const MAX_CONNECTIONS: usize = 1024;
/// File descriptors kept for RabbitMQ, MongoDB and all else that the process opens.
const RESERVED_FILES: u64 = 32;
const MAX_HEAD_BYTES: usize = 32 << 10;

/// The connection limit: well under the limit on open files, and with the usual 1,024 files still
/// enough for every lock waiter.
fn max_connections() -> usize {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 0));
    let spare = usize::try_from(limit.saturating_sub(RESERVED_FILES) / 5 * 3);
    spare.unwrap_or(usize::MAX).clamp(4, MAX_CONNECTIONS)
}

struct Client {
    task: JoinHandle<()>,
    accepted: Instant,
    /// Its reference count is 2 (here and in the task) when idle, and 3 during a request.
    requests: Arc<()>,
}

/// Serves `routes` until the process ends. At the connection limit, a new client evicts the oldest
/// idle one, or else the oldest of all. So a probe always connects, and lock waiters are evicted
/// last.
pub async fn serve(listener: TcpListener, routes: Router) -> anyhow::Result<()> {
    let (mut clients, limit) = (VecDeque::<Client>::new(), max_connections());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The client disconnected, or the process is out of file descriptors.
            sleep(GRACE).await;
            continue;
        };
        clients.retain(|client| !client.task.is_finished());
        if clients.len() >= limit {
            let oldest_idle = |clients: &VecDeque<Client>| {
                let is_idle = |client: &Client| Arc::strong_count(&client.requests) < 3;
                clients.iter().position(is_idle).unwrap_or(0)
            };
            sleep_until(clients[oldest_idle(&clients)].accepted + GRACE).await;
            if let Some(client) = clients.remove(oldest_idle(&clients)) {
                client.task.abort();
                let _ = client.task.await;
            }
        }
        let requests = Arc::new(());
        clients.push_back(Client {
            task: tokio::spawn(answer(stream, routes.clone(), requests.clone())),
            accepted: Instant::now(),
            requests,
        });
    }
}

async fn answer(stream: TcpStream, routes: Router, requests: Arc<()>) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |request| {
        let (response, under_way) = (routes.call(request), requests.clone());
        async move {
            let _under_way = under_way;
            response.await
        }
    });
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
