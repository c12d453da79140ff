//! Sends each write with the write concern that makes it durable on this kind of server.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mongodb::bson::raw::cstr;
use mongodb::bson::{RawDocument, RawDocumentBuf, doc, rawdoc, serialize_to_raw_document_buf};
use mongodb::options::Acknowledgment;

use super::{Error, Mongo};

/// Longer than a busy server nearby takes to answer.
const FAR: Duration = Duration::from_millis(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Standalone,
    ReplicaSet,
    Sharded,
}

/// A cluster time in a reply rules out a standalone server, but its absence proves nothing.
pub fn has_cluster_time(reply: &RawDocument) -> bool {
    reply.get_timestamp("operationTime").is_ok()
}

impl Mongo {
    /// A busy server nearby is slow now and then, and a distant one always.
    pub fn is_far(&self) -> bool {
        self.quick_hellos.load(Relaxed) == 0
    }

    pub async fn topology(&self, deadline: Duration) -> Result<Topology, Error> {
        let asked = Instant::now();
        let hello = self.run(doc! {"hello": 1}, deadline).await?;
        let history = self.quick_hellos.load(Relaxed) << 1 | u8::from(asked.elapsed() <= FAR);
        self.quick_hellos.store(history, Relaxed);
        let topology = match hello.get_str("msg") {
            Ok("isdbgrid") => Topology::Sharded,
            _ if hello.contains_key("setName") => Topology::ReplicaSet,
            // A member that is not yet initiated, or was removed from its set.
            _ if hello.contains_key("isreplicaset") => Topology::ReplicaSet,
            _ => Topology::Standalone,
        };
        *self.last_topology.lock().await = Some(topology);
        Ok(topology)
    }

    /// A majority read concern that includes every write so far. A plain one can lag behind, and
    /// still show a document that someone has deleted without waiting for a majority.
    pub async fn current_majority(&self, deadline: Duration) -> Result<RawDocumentBuf, Error> {
        let reply = self.send(rawdoc! {"ping": 1}, deadline).await?;
        Ok(match reply.get_timestamp("operationTime") {
            Ok(time) => rawdoc! {"level": "majority", "afterClusterTime": time},
            Err(_) => rawdoc! {"level": "majority"},
        })
    }

    /// Runs a command with the write concern, and fails unless that was met.
    pub async fn write(
        &self,
        mut command: RawDocumentBuf,
        deadline: Duration,
    ) -> Result<RawDocumentBuf, Error> {
        let known = *self.last_topology.lock().await;
        let topology = match known {
            Some(topology) => topology,
            None => self.topology(deadline).await?,
        };
        let is_standalone = topology == Topology::Standalone;
        let mut concern = self.config.write_concern.clone();
        // From 8.0, a standalone confirms a "majority" write without waiting for its journal.
        if is_standalone && self.config.writes_to_majority() {
            concern.w = Some(Acknowledgment::Nodes(1));
        }
        command.append(
            cstr!("writeConcern"),
            serialize_to_raw_document_buf(&concern)?,
        );

        let reply = self.send(command, deadline).await?;
        if let Ok(failure) = reply.get_document("writeConcernError") {
            return Err(Error::of_write_concern(failure));
        }
        // The server may have restarted as another kind, unseen.
        let is_as_expected = !is_standalone && has_cluster_time(&reply);
        if !is_as_expected && self.topology(deadline).await? != topology {
            return Err(Error::Unconfirmed("the server's topology changed".into()));
        }
        Ok(reply)
    }
}
