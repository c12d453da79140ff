//! A TCP proxy that stands for the network between the worker and a server.

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Cut,
    Silent,
}

pub struct Proxy {
    pub port: u16,
    state: watch::Sender<State>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = watch::Sender::new(State::Open);
        let states = state.clone();
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                connections.spawn(relay(client, server_port, states.subscribe()));
            }
        });
        Self {
            port,
            state,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// Closes every connection, and new ones at once.
    pub fn cut(&self) {
        self.state.send_replace(State::Cut);
    }

    /// Connections stay open and carry nothing, for good: `heal` helps only new ones.
    pub fn silence(&self) {
        self.state.send_replace(State::Silent);
    }

    pub fn heal(&self) {
        self.state.send_replace(State::Open);
    }
}

async fn relay(mut client: TcpStream, server_port: u16, mut state: watch::Receiver<State>) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", server_port)).await else {
        return;
    };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let silent = tokio::select! {
        biased;
        fault = state.wait_for(|state| *state != State::Open) => fault.is_ok_and(|s| *s == State::Silent),
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => false,
    };
    if silent {
        std::future::pending::<()>().await;
    }
}
