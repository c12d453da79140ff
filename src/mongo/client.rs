//! Runs commands with a deadline, which the driver does not offer.

use std::sync::atomic::AtomicU8;
use std::time::Duration;

use mongodb::bson::raw::cstr;
use mongodb::bson::{Bson, Document, RawDocumentBuf};
use mongodb::error::ErrorKind;
use mongodb::options::ClientOptions;
use mongodb::{Client, Database};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::url::Url;
use super::{Error, MongoConfig, Topology};

pub const WRITE_DEADLINE: Duration = Duration::from_secs(30);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// How long a command on retired connections may go on once fresh ones are known to work.
const RETIRED_GRACE: Duration = Duration::from_secs(2);

/// Runs commands against one database, each with a deadline.
///
/// It connects at the first command and again after a failure. A command that fails or times out
/// may still have been applied. Only `run` and `list` send one again, once, after a refused login.
pub struct Mongo {
    pub config: MongoConfig,
    pool: Mutex<Pool>,
    /// The newest pool known to work.
    proven: watch::Sender<u64>,
    pub(super) last_topology: Mutex<Option<Topology>>,
    /// A bit for each of the last eight `hello`s, set if it was answered as quickly as from nearby.
    pub(super) quick_hellos: AtomicU8,
}

/// A pool with a silent connection in it is retired whole, for a new generation.
struct Pool {
    generation: u64,
    client: Option<Client>,
    url: Url,
    /// So that a file that stays unreadable is logged once.
    is_url_unreadable: bool,
}

impl Mongo {
    /// Connects at the first command.
    pub fn new(config: MongoConfig) -> Self {
        let pool = Pool {
            generation: 0,
            client: None,
            url: config.url.clone(),
            is_url_unreadable: false,
        };
        Self {
            config,
            pool: Mutex::new(pool),
            proven: watch::Sender::new(0),
            last_topology: Mutex::default(),
            quick_hellos: AtomicU8::default(),
        }
    }

    pub async fn database(&self) -> Result<Database, Error> {
        Ok(self.current().await?.1.database(&self.config.database))
    }

    async fn current(&self) -> Result<(u64, Client), Error> {
        let mut pool = self.pool.lock().await;
        let client = match pool.client.clone() {
            Some(client) => client,
            None => {
                self.reload_url(&mut pool);
                let client = connect(&pool.url).await?;
                pool.client.insert(client).clone()
            }
        };
        Ok((pool.generation, client))
    }

    /// The driver reconnects with what it was first given, so rotated secrets take a new client.
    /// The generation stays, because commands under way on the old one may well succeed.
    fn reload_url(&self, pool: &mut Pool) {
        let read = self.config.read_url();
        let was_unreadable = std::mem::replace(&mut pool.is_url_unreadable, read.is_err());
        match read {
            Ok(url) if url.fingerprint != pool.url.fingerprint => {
                info!("mongo.url or its certificates have changed; connecting anew");
                pool.url = url;
                pool.client = None;
            }
            Err(error) if !was_unreadable => {
                let error = format!("{error:#}");
                warn!(error, "keeping the last usable mongo.url");
            }
            _ => {}
        }
    }

    /// Says that writes work now, so commands that still hang on older connections can give up.
    pub async fn mark_healthy(&self) {
        self.proven.send_replace(self.pool.lock().await.generation);
    }

    pub async fn run(&self, command: Document, deadline: Duration) -> Result<Document, Error> {
        self.run_in(&self.config.database, command, deadline).await
    }

    async fn run_in(
        &self,
        database: &str,
        command: Document,
        deadline: Duration,
    ) -> Result<Document, Error> {
        let command = RawDocumentBuf::try_from(&command)?;
        let reply = match self.send_to(database, command.clone(), deadline).await {
            // A refusal counts only if it repeats. The second try reads the URL again, and a
            // server that is shutting down can fail a login without saying why.
            Err(Error::Credentials(_)) => self.send_to(database, command, deadline).await,
            reply => reply,
        };
        Ok(reply?.try_into()?)
    }

    /// The first batch of a command that opens a cursor.
    pub async fn list(
        &self,
        command: Document,
        deadline: Duration,
    ) -> Result<Vec<Document>, Error> {
        self.list_in(&self.config.database, command, deadline).await
    }

    pub async fn list_in(
        &self,
        database: &str,
        command: Document,
        deadline: Duration,
    ) -> Result<Vec<Document>, Error> {
        let mut reply = self.run_in(database, command, deadline).await?;
        let batch = reply
            .get_document_mut("cursor")?
            .get_array_mut("firstBatch")?;
        let documents = batch.drain(..).filter_map(|entry| match entry {
            Bson::Document(document) => Some(document),
            _ => None,
        });
        Ok(documents.collect())
    }

    /// The reply is left as bytes. That is cheaper, and the only way to read an error that quotes
    /// users' data, which may be cut inside a character or look like extended JSON.
    pub async fn send(
        &self,
        command: RawDocumentBuf,
        deadline: Duration,
    ) -> Result<RawDocumentBuf, Error> {
        self.send_to(&self.config.database, command, deadline).await
    }

    async fn send_to(
        &self,
        database: &str,
        mut command: RawDocumentBuf,
        deadline: Duration,
    ) -> Result<RawDocumentBuf, Error> {
        // The server gives up first, so that a slow write has ended before it is sent again.
        command.append(cstr!("maxTimeMS"), deadline.as_millis() as i64 * 9 / 10);
        let (generation, client) = self.current().await?;
        let database = client.database(database);
        let started = std::time::Instant::now();
        // The driver's futures must not be dropped midway, so a caller that leaves only detaches.
        let mut task =
            tokio::spawn(async move { database.run_raw_command(command).as_raw().await });
        let mut proven = self.proven.subscribe();
        let superseded = async {
            let _ = proven.wait_for(|newest| *newest > generation).await;
            sleep(RETIRED_GRACE).await;
        };
        tokio::select! {
            reply = &mut task => {
                let reply = reply.map_err(|e| Error::Other(e.to_string()))?.map_err(Error::from);
                match &reply {
                    // This client would now take the server for down until its next heartbeat.
                    Err(Error::Credentials(_)) => self.pool.lock().await.client = None,
                    Err(Error::Setup { .. } | Error::HungUp { .. } | Error::Other(_)) => {
                        self.reload_url(&mut *self.pool.lock().await);
                    }
                    _ => {}
                }
                return reply;
            }
            () = sleep(deadline) => {}
            () = superseded => {}
        }
        // Aborting is safe here: whatever it leaves half done is retired with the pool.
        let _abort = AbortOnDropHandle::new(task);
        let mut pool = self.pool.lock().await;
        if pool.generation == generation {
            pool.generation += 1;
            pool.client = None;
        }
        Err(Error::Unanswered(started.elapsed()))
    }
}

async fn connect(url: &Url) -> Result<Client, Error> {
    // A mongodb+srv URL is looked up here.
    let lookup = timeout(CONNECT_DEADLINE, ClientOptions::parse(url.parsed.clone()));
    let Ok(options) = lookup.await else {
        return Err(Error::Unanswered(CONNECT_DEADLINE));
    };
    let mut options = options.map_err(|error| match &*error.kind {
        ErrorKind::InvalidArgument { message, .. } => Error::Setup {
            cause: format!("the driver refuses mongo.url ({message})"),
            remedy: "fix that option",
        },
        _ => error.into(),
    })?;
    let name = env!("CARGO_PKG_NAME");
    options.app_name.get_or_insert(name.into());
    options.connect_timeout.get_or_insert(CONNECT_DEADLINE);
    options
        .server_selection_timeout
        .get_or_insert(CONNECT_DEADLINE);
    Ok(Client::with_options(options)?)
}
