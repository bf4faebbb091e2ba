//! Many requests at once over the probe's one pair of streams.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keelson_core::{Code, Finding, units};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::protocol::{self, Envelope, Hello, Reply, Request};
use crate::host::{connection_lost, disk_full};
use crate::{Host, locked};

const GREETING: Duration = Duration::from_secs(30);
/// Bounds the memory that queued writes hold.
const QUEUED_FRAMES: usize = 16;

type Replies = Pin<Box<dyn AsyncRead + Send>>;
type Requests = Pin<Box<dyn AsyncWrite + Send>>;
/// Who waits for which reply. `None` once the probe has ended.
type Waiting = Mutex<Option<HashMap<u64, oneshot::Sender<(Reply, Vec<u8>)>>>>;

pub(super) struct Connection {
    name: String,
    host: Option<Host>,
    stderr: Arc<Mutex<String>>,
    frames: mpsc::Sender<Vec<u8>>,
    waiting: Arc<Waiting>,
    next_id: AtomicU64,
    shares_loopback: bool,
}

impl Connection {
    pub async fn open(
        name: &str,
        host: Option<&Host>,
        mut replies: Replies,
        requests: Requests,
        stderr: Arc<Mutex<String>>,
    ) -> Result<Self, Finding> {
        let (frames, queue) = mpsc::channel(QUEUED_FRAMES);
        tokio::spawn(send(queue, requests));
        let hello = greeting(&mut replies).await.map_err(|why| {
            Finding::error(Code::ProbeFailed, "keelson's probe container does not start")
                .host(name)
                .evidence(format!("{}\n{why}", locked(&stderr).trim()).trim())
                .remedy(
                    "The host must run privileged containers as root, and the bundle must be of this keelson \
                     version and the host's architecture.",
                )
        })?;
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        tokio::spawn(receive(replies, waiting.clone()));
        let theirs = hello.network_namespace;
        Ok(Self {
            name: name.into(),
            host: host.cloned(),
            stderr,
            frames,
            waiting,
            next_id: AtomicU64::new(1),
            shares_loopback: theirs.is_some() && theirs == protocol::network_namespace(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn shares_loopback(&self) -> bool {
        self.shares_loopback
    }

    /// `doing` completes "cannot …".
    pub async fn call<T: DeserializeOwned>(
        &self,
        doing: &str,
        request: Request,
        body: &[u8],
    ) -> Result<(T, Vec<u8>), Finding> {
        let failed = |evidence: String| {
            Finding::error(Code::HostOperationFailed, format!("cannot {doing}"))
                .host(&self.name)
                .evidence(evidence)
                .remedy(
                    "Mend that on the host, then run the command again. `dmesg` shows faults of the disk.",
                )
        };
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let frame =
            protocol::frame(&Envelope { id, content: request }, body).map_err(|e| failed(e.to_string()))?;
        let (sender, reply) = oneshot::channel();
        // If the probe has ended, the sender is dropped here, and the wait below ends at once.
        locked(&self.waiting).as_mut().map(|waiting| waiting.insert(id, sender));
        self.frames.send(frame).await.map_err(|_| self.ended(doing))?;
        match reply.await.map_err(|_| self.ended(doing))? {
            (Ok(value), body) => {
                Ok((serde_json::from_value(value).map_err(|e| failed(e.to_string()))?, body))
            }
            (Err(fault), _) if fault.disk_full => {
                Err(disk_full(doing).host(&self.name).evidence(fault.message))
            }
            (Err(fault), _) => Err(failed(fault.message)),
        }
    }

    fn ended(&self, doing: &str) -> Finding {
        let finding = if self.host.as_ref().is_some_and(Host::is_disconnected) {
            connection_lost(doing).evidence("the host closed the connection, or stopped answering keepalives")
        } else {
            Finding::error(Code::ProbeEnded, format!("cannot {doing}: keelson's probe container has ended"))
                .evidence(format!("its output closed\n{}", locked(&self.stderr)).trim())
                .remedy("See whether the host or its Docker restarted, then run the command again.")
        };
        finding.host(&self.name)
    }
}

async fn greeting(replies: &mut Replies) -> Result<Hello, String> {
    let first = timeout(GREETING, read_frame(replies)).await;
    let first = first.map_err(|_| format!("it said nothing for {}", units::duration(GREETING)))?;
    let value =
        first.map_err(|error| format!("reading its greeting: {error}"))?.0.content.map_err(|f| f.message)?;
    match serde_json::from_value::<Hello>(value) {
        Ok(hello) if hello.version == protocol::VERSION => Ok(hello),
        _ => Err("it speaks another version of the protocol".into()),
    }
}

async fn read_frame(replies: &mut Replies) -> io::Result<(Envelope<Reply>, Vec<u8>)> {
    let mut prefix = [0; 8];
    replies.read_exact(&mut prefix).await?;
    let (header, body) = protocol::lengths(prefix)?;
    let (mut header, mut body) = (vec![0; header], vec![0; body]);
    replies.read_exact(&mut header).await?;
    replies.read_exact(&mut body).await?;
    Ok((serde_json::from_slice(&header)?, body))
}

async fn receive(mut replies: Replies, waiting: Arc<Waiting>) {
    while let Ok((reply, body)) = read_frame(&mut replies).await {
        if let Some(caller) = locked(&waiting).as_mut().and_then(|waiting| waiting.remove(&reply.id)) {
            caller.send((reply.content, body)).ok();
        }
    }
    *locked(&waiting) = None;
}

/// Frames go through a task so that a caller who gives up cannot leave half of one on the wire.
async fn send(mut queue: mpsc::Receiver<Vec<u8>>, mut requests: Requests) -> io::Result<()> {
    loop {
        let frame = match timeout(protocol::HEARTBEAT, queue.recv()).await {
            Ok(Some(frame)) => frame,
            Ok(None) => return requests.shutdown().await,
            Err(_) => protocol::frame(&Envelope { id: 0, content: Request::Heartbeat }, &[])?,
        };
        requests.write_all(&frame).await?;
        requests.flush().await?;
    }
}
