//! A stand-in for a server that speaks MongoDB's protocol but has no updates with a pipeline.

use mongodb::bson::{RawDocument, rawdoc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::servers::direct_url;
use super::{Scene, shared_ports};

const OP_MSG: u32 = 2013;
/// A message's header, its flags, and the kind of its first section.
const BEFORE_THE_COMMAND: usize = 16 + 4 + 1;

impl Scene {
    /// Leads the binary to the shared MongoDB through a proxy that refuses those updates.
    pub async fn mongo_without_pipelines(&mut self) -> AbortOnDropHandle<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        self.set(
            "mongo.url",
            &direct_url(listener.local_addr().unwrap().port()),
        );
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                connections.spawn(relay(listener.accept().await.unwrap().0));
            }
        }))
    }
}

fn has_pipeline(message: &[u8]) -> Option<bool> {
    let command = RawDocument::from_bytes(message.get(BEFORE_THE_COMMAND..)?).ok()?;
    let first = command.get_array("updates").ok()?.get_document(0).ok()?;
    Some(first.get_array("u").is_ok())
}

async fn relay(client: TcpStream) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", shared_ports()[1])).await?;
    let ((mut requests, to_client), (mut replies, mut to_server)) =
        (client.into_split(), server.into_split());
    let to_client = tokio::sync::Mutex::new(to_client);
    let pass_replies = async {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = replies.read(&mut buffer).await? {
            to_client.lock().await.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    let pass_requests = async {
        loop {
            let length = requests.read_u32_le().await?;
            let mut message = length.to_le_bytes().to_vec();
            message.resize(length as usize, 0);
            requests.read_exact(&mut message[4..]).await?;
            if has_pipeline(&message) != Some(true) {
                to_server.write_all(&message).await?;
                continue;
            }
            let error = rawdoc! {"ok": 0, "code": 14, "errmsg": "Wrong type for parameter u"};
            let length = ((BEFORE_THE_COMMAND + error.as_bytes().len()) as u32).to_le_bytes();
            let header = [
                &length,
                &[0; 4],
                &message[4..8],
                &OP_MSG.to_le_bytes(),
                &[0; 5],
            ];
            let reply = [&header.concat(), error.as_bytes()].concat();
            to_client.lock().await.write_all(&reply).await?;
        }
    };
    tokio::select! { ended = pass_replies => ended, ended = pass_requests => ended }
}
