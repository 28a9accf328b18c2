//! Accepts connections, and answers each one's requests in order.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::limits::{
    HANDSHAKE_TIMEOUT, LEASE_LIFETIME, MAX_CONNECTIONS, MAX_PAYLOAD_BYTES, MAX_REPLICATION_BYTES,
};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Act, RankHeartbeat, Reply, Request, Work};
use shardwell_wire::observe::traffic::Span;
use shardwell_wire::transport::frame::Lengths;
use shardwell_wire::transport::handshake::Listener;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::federations::{self, Participant};
use crate::framed::{Encryption, Framed, LinkError};
use crate::node::Node;
use crate::room::{Counted, graph_reply_bytes};
use crate::shard::reply_bytes;
use crate::{Phase, profile};

/// Why a connection ends early.
pub(crate) enum Ending {
    /// The peer is gone or silent, and cannot be told anything.
    Lost(std::io::Error),
    Refused(Error),
}

impl From<std::io::Error> for Ending {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<LinkError> for Ending {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Io(error) => Self::Lost(error),
            LinkError::Frame(error) => Self::Refused(Error::invalid(error.to_string())),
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
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let most = files.map_or(MAX_CONNECTIONS, |files| MAX_CONNECTIONS.min(files as usize / 4 * 3));
    for number in 1.. {
        match listener.0.accept().await {
            Ok((stream, peer)) => {
                let open = node.counters.connections.load(Relaxed);
                // A few more are let in, to be told why they cannot stay.
                if open < most + most / 8 && !node.closing.load(Relaxed) {
                    let visit = Visit {
                        number,
                        last_beat: None,
                        last_lease: None,
                        has_moved: false,
                        is_node: false,
                        _counted: Counted::new(&node.counters.connections),
                    };
                    tokio::spawn(visit.attend(
                        stream,
                        peer,
                        node.clone(),
                        (open >= most).then_some(most),
                    ));
                }
            }
            Err(error) => {
                // Most likely out of descriptors, which a closing connection will mend.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// What is remembered of one connection.
struct Visit {
    number: u64,
    last_beat: Option<RankHeartbeat>,
    /// Its client and its serial.
    last_lease: Option<(u64, u64)>,
    /// Once a later write of a session is applied, an earlier one's resend would be skipped.
    has_moved: bool,
    /// Such a one must not find its connection closed when it has news.
    is_node: bool,
    _counted: Counted,
}

/// Gives a error too if the peer should have used TLS.
async fn open(socket: TcpStream, node: &Node) -> std::io::Result<(Framed, Option<Error>)> {
    let mut first = [0];
    let is_tls = node.tls.is_some()
        && socket.peek(&mut first).await? == 1
        && first[0] == shardwell_tls::FIRST_BYTE;
    let encryption = node
        .tls
        .as_ref()
        .filter(|_| is_tls)
        .map_or(Encryption::None, |tls| Encryption::Accept(&tls.acceptor));
    let error = || Error::new(ErrorKind::Unauthorized, "it uses TLS; set SHARDWELL_TLS_CA");
    Ok((Framed::new(socket, encryption).await?, (node.tls.is_some() && !is_tls).then(error)))
}

impl Visit {
    /// `limit` is that on connections, if this one is beyond it.
    async fn attend(
        mut self,
        socket: TcpStream,
        peer: std::net::SocketAddr,
        node: Arc<Node>,
        limit: Option<usize>,
    ) {
        let (mut link, error) = match timeout(HANDSHAKE_TIMEOUT, open(socket, &node)).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(error)) => {
                return shardwell_tls::explain(&error)
                    .into_iter()
                    .for_each(|why| tracing::warn!("refused {peer}: {why}"));
            }
            Err(_) => return,
        };
        let crowded = |most| {
            Error::unavailable(format!(
                "it is at its limit of {most} connections, which follows from `ulimit -n`"
            ))
        };
        let ending = self.converse(&mut link, &node, error.or(limit.map(crowded))).await;
        if let (Some(beat), Ok(coordinator)) = (self.last_beat, node.coordinator()) {
            let _ = coordinator.with_jobs(&node, |jobs, now| jobs.handle_disconnect(&beat, now));
        }
        // A connection that only timed out says nothing of whether its client lives.
        let timed_out =
            matches!(&ending, Err(Ending::Lost(it)) if it.kind() == io::ErrorKind::TimedOut);
        if let (Some((client, serial)), Ok(coordinator)) = (self.last_lease, node.coordinator())
            && !timed_out
        {
            coordinator.change(|machine, now| machine.handle_lease_disconnect(client, serial, now));
        }
        match ending {
            Ok(()) => {}
            Err(Ending::Lost(error)) => tracing::debug!("lost {peer}: {error}"),
            Err(Ending::Refused(error)) => {
                match error.kind {
                    // Clients keep knocking until their federation is open.
                    ErrorKind::Moved => tracing::debug!("refused {peer}: {error}"),
                    _ => tracing::warn!("refused {peer}: {error}"),
                }
                let _ = send(&mut link, Answer::Refusal(error.into()), &[]).await;
            }
        }
    }

    async fn converse(
        &mut self,
        link: &mut Framed,
        node: &Arc<Node>,
        error: Option<Error>,
    ) -> Result<(), Ending> {
        let greeted = timeout(HANDSHAKE_TIMEOUT, shake_hands(link, node, error)).await;
        if let Some(participant) = greeted.map_err(std::io::Error::from)?? {
            return Box::pin(participant.converse(link, node)).await;
        }
        loop {
            let patience = match self.is_node {
                true => Duration::MAX,
                false if node.closing.load(Relaxed) => Duration::ZERO,
                false if self.last_lease.is_some() => LEASE_LIFETIME,
                false => node.idle_timeout,
            };
            if !timeout(patience, link.has_more()).await.unwrap_or(Ok(false))? {
                return Ok(());
            }
            self.serve(link, node).await?;
        }
    }

    async fn serve(&mut self, link: &mut Framed, node: &Arc<Node>) -> Result<(), Ending> {
        let most = Lengths { payload_bytes: MAX_REPLICATION_BYTES, ..Lengths::MOST };
        let (request, payload_bytes) = link.read_header::<Request>(most).await?;
        let call = request.call.ok_or_else(|| Error::invalid("the request is of no known kind"))?;
        if payload_bytes > MAX_PAYLOAD_BYTES && !matches!(call, Call::Replicate(_)) {
            let why = format!(
                "{payload_bytes} bytes of arrays are over the limit of {MAX_PAYLOAD_BYTES}"
            );
            return Err(Error::invalid(why).into());
        }
        match &call {
            Call::RankHeartbeat(beat) => self.last_beat = Some(*beat),
            Call::Lease(lease) => self.last_lease = Some((lease.client, lease.serial)),
            Call::Heartbeat(_) | Call::Replicate(_) => self.is_node = true,
            _ => {}
        }
        let (work, is_profiled, start) = (Work::of(&call), node.profiler.is_on(), Instant::now());
        let (_busy, mark) = (work.map(|_| Counted::new(&node.counters.in_flight)), || {
            if is_profiled { Instant::now() } else { start }
        });
        // Room for the request and its reply is taken together, so no holder waits for more.
        let bytes = payload_bytes + reply_bytes(&call)? + graph_reply_bytes(&call, payload_bytes);
        let room = node.rooms.of(&call, bytes);
        link.crowd = room.map(|room| room.crowd.clone());
        let _room = match room {
            Some(room) => Some(room.enter(bytes).await),
            None => None,
        };
        let (admitted, mut payload) =
            (mark(), Buffer::dirty(payload_bytes).map_err(crate::shard::no_buffer)?);
        link.read_exact(&mut payload).await?;

        if let Call::Act(act) = call {
            return Ok(answer_act(link, node, act, &payload).await?);
        }
        let (received, is_stop) = (mark(), matches!(call, Call::Stop(_)));
        let is_numbered = matches!(call, Call::Write(_) | Call::GraphWrite(_));
        let answer = node.answer(call, request.state_version, payload);
        let (outcome, working) = match is_numbered && self.has_moved {
            true => {
                (Err(Error::moved("an earlier write on this connection must be sent again")), None)
            }
            false if is_profiled => profile::watch(Box::pin(answer)).await,
            false => (answer.await, None),
        };
        let (answered, (answer, arrays)) =
            (mark(), outcome.unwrap_or_else(|it| (Answer::Refusal(it.into()), Buffer::default())));
        let refused = match &answer {
            Answer::Refusal(refusal) => Some(refusal.kind()),
            Answer::Written(written) if !written.refused.is_empty() => Some(ErrorKind::MemoryFull),
            _ => None,
        };
        self.has_moved |= is_numbered && refused == Some(ErrorKind::Moved);
        let sent = send(link, answer, &arrays).await;
        link.crowd = None;
        if let Some((work, ids)) = work {
            let (end, sizes) = (Instant::now(), [ids, payload_bytes as u64, arrays.len() as u64]);
            node.counters.count(work, end - start, sizes, refused);
            if is_profiled {
                let ([began, ended], bytes) =
                    (working.unwrap_or([answered; 2]), sizes[1] + sizes[2]);
                let span = Span {
                    work: work as u32,
                    connection: self.number as u32,
                    ids,
                    bytes,
                    start_nanos: 0,
                    laps: [0; 6],
                };
                node.profiler
                    .record(span, [start, admitted, received, began, ended, answered, end]);
            }
        }
        if is_stop {
            node.enter(Phase::Stopped);
        }
        Ok(sent?)
    }
}

/// What a thousand ranks fetch is sent from the one copy that there is.
async fn answer_act(
    link: &mut Framed,
    node: &Arc<Node>,
    act: Act,
    payload: &[u8],
) -> std::io::Result<()> {
    let acted = async { node.coordinator()?.act(node, act, payload).await }.await;
    link.crowd = None;
    match acted {
        Ok((verdict, value)) => {
            send(link, Answer::Verdict(verdict), value.as_deref().unwrap_or_default()).await
        }
        Err(error) => send(link, Answer::Refusal(error.into()), &[]).await,
    }
}

async fn shake_hands(
    link: &mut Framed,
    node: &Node,
    error: Option<Error>,
) -> Result<Option<Participant>, Ending> {
    let hello = greeting(link).await?;
    error.map_or(Ok(()), Err)?;
    let (listener, challenge) = Listener::handle_hello(node.token(), hello)?;
    send(link, challenge, &[]).await?;
    let proof = greeting(link).await?;
    let (participant, welcome) = match listener.participant {
        Some(claim) => {
            federations::admit(node, listener, claim, proof).map(|it| (Some(it.0), it.1))?
        }
        None => (None, listener.handle_proof(proof, node.member.node_id)?),
    };
    Ok(send(link, welcome, &[]).await.map(|()| participant)?)
}

async fn greeting(link: &mut Framed) -> Result<Call, Ending> {
    let (request, _) = link.read_header::<Request>(Lengths::HANDSHAKE).await?;
    Ok(request.call.ok_or_else(|| Error::invalid("the handshake is empty"))?)
}

pub(crate) async fn send(link: &mut Framed, answer: Answer, payload: &[u8]) -> std::io::Result<()> {
    link.write(&Reply { answer: Some(answer) }, &[payload]).await
}
