//! A TCP proxy that stands for the network between the worker and a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::until;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Cut,
    Silent,
    /// Until a request has these bytes.
    Watching(&'static [u8]),
    Holding,
}

const DISTANCE: Duration = Duration::from_millis(20);

/// What all connections share.
#[derive(Default)]
struct Link {
    accepted: AtomicUsize,
    /// The requests that were held and have since been answered.
    landed: AtomicUsize,
    is_distant: AtomicBool,
}

pub struct Proxy {
    pub port: u16,
    state: watch::Sender<State>,
    link: Arc<Link>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = watch::Sender::new(State::Open);
        let states = state.clone();
        let link = Arc::new(Link::default());
        let shared = link.clone();
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                shared.accepted.fetch_add(1, Ordering::Relaxed);
                connections.spawn(relay(client, server_port, states.clone(), shared.clone()));
            }
        });
        Self {
            port,
            state,
            link,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// How many have been opened so far.
    pub fn connections(&self) -> usize {
        self.link.accepted.load(Ordering::Relaxed)
    }

    /// Adds 20 ms to each round trip, however many bytes it carries.
    pub fn make_distant(&self) {
        self.link.is_distant.store(true, Ordering::Relaxed);
    }

    /// Closes every connection, and new ones at once.
    pub fn cut(&self) {
        self.state.send_replace(State::Cut);
    }

    /// Connections stay open and carry nothing, for good: `heal` helps only new ones.
    pub fn silence(&self) {
        self.state.send_replace(State::Silent);
    }

    /// Holds back the next request that has these bytes, until `heal` or the next `hold`.
    pub fn hold(&self, bytes: &'static [u8]) {
        self.state.send_replace(State::Watching(bytes));
    }

    pub fn holds_one(&self) -> bool {
        *self.state.borrow() == State::Holding
    }

    pub async fn is_holding(&self) {
        until("a request is held", async || self.holds_one()).await;
    }

    pub fn heal(&self) {
        self.state.send_replace(State::Open);
    }

    /// Lets the held request go and waits for the server's answer, even if its sender is gone.
    pub async fn land(&self) {
        let landed = || self.link.landed.load(Ordering::Relaxed);
        let before = landed();
        self.heal();
        until("the held request is answered", async || landed() > before).await;
    }
}

async fn relay(
    mut client: TcpStream,
    server_port: u16,
    state: watch::Sender<State>,
    link: Arc<Link>,
) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", server_port)).await else {
        return;
    };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let (is_mid_request, is_late) = (AtomicBool::new(false), watch::Sender::new(false));
    let requests = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from_client.read(&mut buffer).await {
            let now = *state.borrow();
            if matches!(now, State::Watching(bytes) if buffer[..count].windows(bytes.len()).any(|w| w == bytes))
            {
                state.send_replace(State::Holding);
                let _ = state
                    .subscribe()
                    .wait_for(|state| *state != State::Holding)
                    .await;
                is_late.send_replace(true);
            }
            if !is_mid_request.swap(true, Ordering::Relaxed)
                && link.is_distant.load(Ordering::Relaxed)
            {
                tokio::time::sleep(DISTANCE).await;
            }
            let _ = to_server.write_all(&buffer[..count]).await;
        }
        // A server may drop a request whose connection has closed.
        let _ = is_late.subscribe().wait_for(|is_late| !is_late).await;
    };
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from_server.read(&mut buffer).await {
            is_mid_request.store(false, Ordering::Relaxed);
            if is_late.send_replace(false) {
                link.landed.fetch_add(1, Ordering::Relaxed);
            }
            if to_client.write_all(&buffer[..count]).await.is_err() {
                break;
            }
        }
    };
    let mut faults = state.subscribe();
    let silent = tokio::select! {
        biased;
        fault = faults.wait_for(|state| matches!(state, State::Cut | State::Silent)) => {
            fault.is_ok_and(|state| *state == State::Silent)
        }
        () = requests => false,
        () = replies => false,
    };
    if silent {
        std::future::pending::<()>().await;
    }
}
