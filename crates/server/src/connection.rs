//! Accepts connections, and answers each one's requests in order.

use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use shardwell_memory::Buffer;
use shardwell_wire::frame::Lengths;
use shardwell_wire::handshake::Listener;
use shardwell_wire::limits::{HANDSHAKE_TIMEOUT, MAX_FEED_BYTES, MAX_PAYLOAD_BYTES};
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Beat, Refusal, Reply, Request};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};

use crate::Phase;
use crate::framed::{Framed, LinkError};
use crate::node::Node;
use crate::shard::reply_bytes;

/// Why a connection ends early.
enum Ending {
    /// The peer is gone or silent, and cannot be told anything.
    Lost(std::io::Error),
    Refused(Refusal),
}

impl From<std::io::Error> for Ending {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<LinkError> for Ending {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Io(error) => Self::Lost(error),
            LinkError::Frame(error) => Self::Refused(Refusal::invalid(error.to_string())),
        }
    }
}

/// Stops listening when dropped, even if a forked child holds the descriptor too.
struct Listening(TcpListener);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

pub(crate) async fn accept(listener: std::net::TcpListener, node: Arc<Node>) {
    let listener = match TcpListener::from_std(listener) {
        Ok(listener) => Listening(listener),
        Err(error) => return node.enter(Phase::Failed(format!("cannot listen: {error}"))),
    };
    loop {
        match listener.0.accept().await {
            Ok((stream, peer)) => drop(tokio::spawn(attend(stream, peer, node.clone()))),
            Err(error) => {
                // Most likely out of descriptors, which a closing connection will mend.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn attend(stream: TcpStream, peer: std::net::SocketAddr, node: Arc<Node>) {
    let Ok(mut link) = Framed::new(stream) else { return };
    let mut last_beat = None;
    let ending = converse(&mut link, &node, &mut last_beat).await;
    if let (Some(beat), Ok(coordinator)) = (last_beat, node.coordinator()) {
        let _ = coordinator.with_jobs(&node, |jobs, now| jobs.handle_disconnect(&beat, now));
    }
    match ending {
        Ok(()) => {}
        Err(Ending::Lost(error)) => tracing::debug!("lost {peer}: {error}"),
        Err(Ending::Refused(refusal)) => {
            tracing::warn!("refused {peer}: {refusal}");
            let _ = send(&mut link, Answer::Refusal(refusal), &[]).await;
        }
    }
}

async fn converse(
    link: &mut Framed,
    node: &Arc<Node>,
    last_beat: &mut Option<Beat>,
) -> Result<(), Ending> {
    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, shake_hands(link, node));
    handshake.await.map_err(std::io::Error::from)??;
    let mut has_moved = false;
    while link.has_more().await? {
        let most = Lengths { payload_bytes: MAX_FEED_BYTES, ..Lengths::MOST };
        let (request, payload_bytes) = link.read_header::<Request>(most).await?;
        let call =
            request.call.ok_or_else(|| Refusal::invalid("the request is of no known kind"))?;
        // Room for the request and its reply is taken together, so no holder waits for more.
        // Calls without arrays, heartbeats among them, do not queue for it.
        let bytes = payload_bytes + reply_bytes(&call)?;
        let is_feed = matches!(call, Call::Feed(_));
        if payload_bytes > MAX_PAYLOAD_BYTES && !is_feed {
            let why = format!(
                "{payload_bytes} bytes of arrays are over the limit of {MAX_PAYLOAD_BYTES}"
            );
            return Err(Refusal::invalid(why).into());
        }
        // Nor do relays and feeds, or two servers could each wait for room that the other holds.
        let _room =
            if bytes > 0 && !is_feed && !matches!(&call, Call::GraphRead(read) if read.relay) {
                Some(node.reserve(bytes).await)
            } else {
                None
            };
        if let Call::Beat(beat) = call {
            *last_beat = Some(beat);
        }
        let mut payload = Buffer::dirty(payload_bytes).map_err(crate::shard::no_buffer)?;
        link.read_exact(&mut payload).await?;

        let stopping = matches!(call, Call::Stop(_));
        let is_numbered = matches!(call, Call::Write(_) | Call::GraphWrite(_));
        // Once a later write of a session is applied, an earlier one's resend would be skipped.
        let outcome = match is_numbered && has_moved {
            true => Err(Refusal::moved("an earlier write on this connection must be sent again")),
            false => node.answer(call, request.state_version, payload).await,
        };
        has_moved |= is_numbered && outcome.as_ref().is_err_and(|it| it.reason() == Reason::Moved);
        let sent = match outcome {
            Ok((answer, payload)) => send(link, answer, &payload).await,
            Err(refusal) => send(link, Answer::Refusal(refusal), &[]).await,
        };
        if stopping {
            node.enter(Phase::Stopped);
        }
        sent?;
    }
    Ok(())
}

async fn shake_hands(link: &mut Framed, node: &Node) -> Result<(), Ending> {
    let (listener, challenge) = Listener::handle_hello(node.token(), greeting(link).await?)?;
    send(link, challenge, &[]).await?;
    let welcome = listener.handle_proof(greeting(link).await?, node.member.node_id)?;
    Ok(send(link, welcome, &[]).await?)
}

async fn greeting(link: &mut Framed) -> Result<Call, Ending> {
    let (request, _) = link.read_header::<Request>(Lengths::HANDSHAKE).await?;
    Ok(request.call.ok_or_else(|| Refusal::invalid("the handshake is empty"))?)
}

async fn send(link: &mut Framed, answer: Answer, payload: &[u8]) -> std::io::Result<()> {
    link.write(&Reply { answer: Some(answer) }, &[payload]).await
}
