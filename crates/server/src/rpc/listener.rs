//! Accepts connections, and lets in those that prove the token.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shardwell_model::limits::{HANDSHAKE_TIMEOUT, MAX_CONNECTIONS};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Request, Token};
use shardwell_wire::transport::frame::Lengths;
use shardwell_wire::transport::handshake::{Listener, needs_bound_tls};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::connection::Connection;
use super::request::Shared;
use crate::federated::Participant;
use crate::sync::Counted;
use crate::transport::framed::{Encryption, Framed};
use crate::transport::reply::{Disconnect, send};
use crate::transport::tls::Tls;

/// Stops listening when dropped, even if a forked child holds the descriptor too.
struct Listening(TcpListener);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

/// Which connections must use TLS.
pub(crate) enum Security {
    None,
    /// All, with the user's certificate.
    Certified(TlsAcceptor),
    /// Those from other machines, with a certificate that only the token vouches for.
    Bound(TlsAcceptor),
}

impl Security {
    pub(crate) fn new(tls: Option<&Tls>, encrypts: bool) -> Self {
        match tls {
            Some(tls) => Self::Certified(tls.acceptor.clone()),
            None if encrypts => Self::Bound(shardwell_tls::bound::listener().into()),
            None => Self::None,
        }
    }
}

/// Whose token a peer has proved.
enum Holder {
    /// The cluster's, or the read-only one with this id.
    Client(Option<u64>),
    Participant(Participant),
}

pub(crate) struct Acceptor {
    pub(crate) node_id: u64,
    pub(crate) token: Option<String>,
    pub(crate) tls: Security,
    pub(crate) shared: Arc<Shared>,
}

impl Acceptor {
    pub(crate) async fn run(self: Arc<Self>, listener: std::net::TcpListener) {
        let Shared { lifecycle, counters, .. } = &*self.shared;
        let listener = match TcpListener::from_std(listener) {
            Ok(listener) => Listening(listener),
            Err(error) => return lifecycle.fail(format!("cannot listen: {error}")),
        };
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let most =
            files.map_or(MAX_CONNECTIONS, |files| MAX_CONNECTIONS.min(files as usize / 4 * 3));
        for number in 1.. {
            let (socket, peer) = match listener.0.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely it is out of descriptors, until some connection closes.
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let open = counters.connections.load(Relaxed);
            // A few more are let in, to be told why they cannot stay.
            if open >= most + most / 8 || lifecycle.closing.load(Relaxed) {
                continue;
            }
            let crowded = (open >= most).then(|| {
                Error::unavailable(format!(
                    "it is at its limit of {most} connections, which follows from `ulimit -n`"
                ))
            });
            let counted = Counted::new(&counters.connections);
            let acceptor = self.clone();
            tokio::spawn(async move {
                acceptor.attend(socket, peer, number, crowded).await;
                drop(counted);
            });
        }
    }

    /// With a `refusal`, the peer is told that in answer to its hello.
    async fn attend(
        &self,
        socket: TcpStream,
        peer: SocketAddr,
        number: u64,
        refusal: Option<Error>,
    ) {
        let (mut stream, lacks_tls) = match timeout(HANDSHAKE_TIMEOUT, self.open(socket)).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(error)) => {
                if let Some(why) = shardwell_tls::explain(&error) {
                    tracing::warn!("refused {peer}: {why}");
                }
                return;
            }
            Err(_) => return,
        };
        let served = async {
            let greeted = self.shake_hands(&mut stream, lacks_tls.or(refusal));
            match timeout(HANDSHAKE_TIMEOUT, greeted).await.map_err(io::Error::from)?? {
                Holder::Participant(participant) => {
                    Box::pin(participant.serve(&mut stream, &self.shared.services.federations))
                        .await
                }
                Holder::Client(token_id) => {
                    Connection::new(&self.shared, number, token_id).serve(&mut stream).await
                }
            }
        };
        match served.await {
            Ok(()) => {}
            Err(Disconnect::Lost(error)) => tracing::debug!("lost {peer}: {error}"),
            Err(Disconnect::Refused(error)) => {
                match error.kind {
                    // Clients keep trying until their federation is open.
                    ErrorKind::Moved => tracing::debug!("refused {peer}: {error}"),
                    _ => tracing::warn!("refused {peer}: {error}"),
                }
                let _ = send(&mut stream, Answer::Refusal(error.into()), &[]).await;
            }
        }
    }

    /// Also returns an error to send, if the peer should have used TLS.
    async fn open(&self, socket: TcpStream) -> io::Result<(Framed, Option<Error>)> {
        let (Security::Certified(tls) | Security::Bound(tls)) = &self.tls else {
            return Ok((Framed::new(socket, Encryption::None).await?, None));
        };
        let mut first = [0];
        if socket.peek(&mut first).await? == 1 && first[0] == shardwell_tls::FIRST_BYTE {
            return Ok((Framed::new(socket, Encryption::Accept(tls)).await?, None));
        }
        let error = Error::new(ErrorKind::Unauthorized, "it uses TLS; set SHARDWELL_TLS_CA");
        let refusal = matches!(self.tls, Security::Certified(_)).then_some(error);
        Ok((Framed::new(socket, Encryption::None).await?, refusal))
    }

    async fn shake_hands(
        &self,
        stream: &mut Framed,
        refusal: Option<Error>,
    ) -> Result<Holder, Disconnect> {
        let hello = read_greeting(stream).await?;
        refusal.map_or(Ok(()), Err)?;
        let (mut listener, mut challenge) = Listener::handle_hello(self.token.as_deref(), hello)?;
        if let (Security::Bound(_), Answer::Challenge(challenge)) = (&self.tls, &mut challenge) {
            match stream.binding()? {
                Some(binding) => listener.bind(binding),
                None => challenge.needs_bound_tls = stream.local_port().is_none(),
            }
        }
        let lacks_tls = needs_bound_tls(&challenge);
        send(stream, challenge, &[]).await?;
        let proof = read_greeting(stream).await?;
        if lacks_tls {
            let why = "it encrypts what leaves its machine; upgrade Shardwell on this side";
            return Err(Error::new(ErrorKind::Unauthorized, why).into());
        }
        let (holder, mut welcome) = match listener.participant {
            Some(claim) => {
                let federations = &self.shared.services.federations;
                let (participant, welcome) =
                    federations.admit(listener, claim, proof, self.node_id)?;
                (Holder::Participant(participant), welcome)
            }
            None if listener.token_id != 0 => {
                let token = self.shared.services.tokens.wait_for(listener.token_id).await?;
                let welcome =
                    listener.handle_participant_proof(proof, &[token.verifier], self.node_id)?;
                (Holder::Client(Some(token.id)), welcome)
            }
            // A follower's own read-only token must not pass for one that can stop it.
            None if self.token.as_deref().and_then(Token::of).is_some() => {
                return Err(Error::new(
                    ErrorKind::Unauthorized,
                    "this follower takes only read-only tokens",
                )
                .into());
            }
            None => (Holder::Client(None), listener.handle_proof(proof, self.node_id)?),
        };
        if let (Holder::Client(_), Answer::Welcome(welcome)) = (&holder, &mut welcome) {
            welcome.local_port = stream.local_port().map_or(0, u32::from);
        }
        send(stream, welcome, &[]).await?;
        Ok(holder)
    }
}

async fn read_greeting(stream: &mut Framed) -> Result<Call, Disconnect> {
    let (request, _) = stream.read_header::<Request>(Lengths::HANDSHAKE).await?;
    Ok(request.call.ok_or_else(|| Error::invalid("the handshake is empty"))?)
}
