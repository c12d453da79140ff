//! A TCP proxy that stands for the network between the worker and a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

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

pub struct Proxy {
    pub port: u16,
    state: watch::Sender<State>,
    accepted: Arc<AtomicUsize>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = watch::Sender::new(State::Open);
        let states = state.clone();
        let accepted = Arc::new(AtomicUsize::new(0));
        let count = accepted.clone();
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                count.fetch_add(1, Ordering::Relaxed);
                connections.spawn(relay(client, server_port, states.clone()));
            }
        });
        Self {
            port,
            state,
            accepted,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// How many have been opened so far.
    pub fn connections(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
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
}

async fn relay(mut client: TcpStream, server_port: u16, state: watch::Sender<State>) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", server_port)).await else {
        return;
    };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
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
            }
            let _ = to_server.write_all(&buffer[..count]).await;
        }
    };
    let mut faults = state.subscribe();
    let silent = tokio::select! {
        biased;
        fault = faults.wait_for(|state| matches!(state, State::Cut | State::Silent)) => {
            fault.is_ok_and(|state| *state == State::Silent)
        }
        () = requests => false,
        _ = tokio::io::copy(&mut from_server, &mut to_client) => false,
    };
    if silent {
        std::future::pending::<()>().await;
    }
}
