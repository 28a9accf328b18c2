//! Settles the protocol version, and has each side prove the token without sending it.
//!
//! The dialler sends `Hello` and gets `Challenge`, then sends `Proof` and gets `Welcome`. A proof
//! is an HMAC-SHA-256 of the prover's role and both nonces, so none can be replayed or reflected.
//! That of a participant or a read-only token is keyed by its verifier, and XORed with its key. Under
//! TLS whose certificate nobody vouches for, proofs also cover the session's channel binding.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use shardwell_model::{Error, ErrorKind, random_bytes};

use super::participant::hash;
use crate::federated::Participant;
use crate::messages::reply::Answer;
use crate::messages::request::Call;
use crate::messages::{Challenge, Hello, Proof, Token, Welcome};

const PROTOCOL: u32 = 2;
/// Protocol 2 only adds to what a client can ask, so servers can be upgraded before their clients.
const OLDEST_SERVED: u32 = 1;
const NONCE_BYTES: usize = 16;

/// What both proofs are made from.
#[derive(Default)]
struct Transcript {
    key: Vec<u8>,
    dialler_nonce: Vec<u8>,
    listener_nonce: Vec<u8>,
    binding: Option<[u8; 32]>,
}

impl Transcript {
    fn new(token: Option<&str>) -> Self {
        Self { key: token.unwrap_or_default().into(), ..Self::default() }
    }

    fn mac(&self, role: &str) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.key).expect("HMAC takes a key of any length");
        let fields = [role.as_bytes(), &self.dialler_nonce, &self.listener_nonce];
        for field in fields.into_iter().chain(self.binding.as_ref().map(|binding| &binding[..])) {
            Mac::update(&mut mac, &(field.len() as u64).to_le_bytes());
            Mac::update(&mut mac, field);
        }
        mac
    }

    fn prove(&self, role: &str) -> Vec<u8> {
        self.mac(role).finalize().into_bytes().to_vec()
    }

    /// Compares in constant time.
    fn verify(&self, role: &str, proof: &[u8]) -> Result<(), Error> {
        self.mac(role).verify_slice(proof).map_err(|_| unauthorized("the token is wrong"))
    }
}

/// For a token that was sent as it is. It compares in constant time, and hides the length too.
pub fn is_token(given: &str, token: &str) -> bool {
    Transcript::new(Some(token)).verify("page", &derive(Some(given), "page")).is_ok()
}

pub(crate) fn derive(token: Option<&str>, purpose: &str) -> Vec<u8> {
    Transcript::new(token).prove(purpose)
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

fn unauthorized(message: &str) -> Error {
    Error::new(ErrorKind::Unauthorized, message)
}

fn unexpected(answer: Answer) -> Error {
    match answer {
        Answer::Refusal(refusal) => refusal.into(),
        _ => Error::invalid("the handshake was answered out of turn"),
    }
}

/// Whether this answer to a hello says to connect again, with TLS that is bound to the token.
pub fn needs_bound_tls(answer: &Answer) -> bool {
    matches!(answer, Answer::Challenge(challenge) if challenge.needs_bound_tls)
}

/// The side that connects.
pub struct Dialler {
    transcript: Transcript,
    has_token: bool,
    participant_key: Option<Vec<u8>>,
}

impl Dialler {
    /// Starts a handshake, and gives the first call to send.
    pub fn start(token: Option<&str>) -> (Self, Call) {
        if let Some((text, Token { id, verifier, .. })) = token.zip(token.and_then(Token::of)) {
            let transcript = Transcript { key: verifier, ..Transcript::default() };
            let dialler = Self { transcript, has_token: true, participant_key: Some(hash(text)) };
            return dialler.greet(None, id);
        }
        Self {
            transcript: Transcript::new(token),
            has_token: token.is_some(),
            participant_key: None,
        }
        .greet(None, 0)
    }

    /// The same with the token of a federation's client.
    pub fn start_as_participant(token: &str) -> (Self, Call) {
        let transcript = Transcript { key: hash(hash(token)), ..Transcript::default() };
        let participant = Participant::of(token).unwrap_or_default();
        Self { transcript, has_token: true, participant_key: Some(hash(token)) }
            .greet(Some(participant), 0)
    }

    fn greet(mut self, participant: Option<Participant>, token_id: u64) -> (Self, Call) {
        let nonce = random_bytes::<NONCE_BYTES>().to_vec();
        self.transcript.dialler_nonce.clone_from(&nonce);
        (
            self,
            Call::Hello(Hello {
                oldest_protocol: PROTOCOL,
                newest_protocol: PROTOCOL,
                nonce,
                participant,
                token_id,
            }),
        )
    }

    /// Makes both proofs good only in the TLS session with this channel binding.
    pub fn bind(&mut self, binding: [u8; 32]) {
        self.transcript.binding = Some(binding);
    }

    /// Takes the first answer, and gives the second call to send.
    pub fn handle_challenge(&mut self, answer: Answer) -> Result<Call, Error> {
        let Answer::Challenge(challenge) = answer else { return Err(unexpected(answer)) };
        if challenge.protocol != PROTOCOL {
            return Err(Error::invalid(format!(
                "the server chose protocol {}, not {PROTOCOL}",
                challenge.protocol
            )));
        }
        self.transcript.listener_nonce = challenge.nonce;
        let mac = self.transcript.prove("dialler");
        match (&self.participant_key, challenge.has_token, self.has_token) {
            (Some(key), ..) => Ok(Call::Proof(Proof { mac: xor(&mac, key) })),
            (_, true, false) => Err(unauthorized("a token is needed; set SHARDWELL_TOKEN")),
            // Going on would let any process pose as the cluster.
            (_, false, true) => Err(unauthorized("a token was given, but this server has none")),
            _ => Ok(Call::Proof(Proof { mac })),
        }
    }

    /// Takes the second answer, and gives the id of the node that was reached.
    pub fn handle_welcome(self, answer: Answer) -> Result<u64, Error> {
        let Answer::Welcome(welcome) = answer else { return Err(unexpected(answer)) };
        self.transcript.verify("listener", &welcome.mac)?;
        Ok(welcome.node_id)
    }
}

/// The side that accepts.
pub struct Listener {
    transcript: Transcript,
    /// Who the dialler says that it is.
    pub participant: Option<Participant>,
    /// The read-only token that the dialler says it has, or 0.
    pub token_id: u64,
}

impl Listener {
    /// Takes the first call, and gives its answer.
    pub fn handle_hello(token: Option<&str>, call: Call) -> Result<(Self, Answer), Error> {
        let Call::Hello(hello) = call else {
            return Err(unauthorized("a connection must begin with a handshake"));
        };
        let oldest = hello.oldest_protocol;
        let newest = hello.newest_protocol;
        let protocol = newest.min(PROTOCOL);
        if protocol < oldest.max(OLDEST_SERVED) {
            return Err(Error::invalid(format!(
                "the server speaks protocol {PROTOCOL} and the client {oldest} to {newest}; \
                 install the same version of Shardwell on both"
            )));
        }
        let nonce = random_bytes::<NONCE_BYTES>().to_vec();
        let challenge = Challenge {
            protocol,
            nonce: nonce.clone(),
            has_token: token.is_some(),
            needs_bound_tls: false,
        };
        let transcript = Transcript {
            dialler_nonce: hello.nonce,
            listener_nonce: nonce,
            ..Transcript::new(token)
        };
        let listener =
            Self { transcript, participant: hello.participant, token_id: hello.token_id };
        Ok((listener, Answer::Challenge(challenge)))
    }

    /// See [`Dialler::bind`].
    pub fn bind(&mut self, binding: [u8; 32]) {
        self.transcript.binding = Some(binding);
    }

    /// Takes the second call, and gives its answer.
    pub fn handle_proof(self, call: Call, node_id: u64) -> Result<Answer, Error> {
        let Call::Proof(proof) = call else {
            return Err(unauthorized("the token was not proven"));
        };
        self.transcript.verify("dialler", &proof.mac).map(|()| self.welcome(node_id))
    }

    /// The same for a participant, or a read-only token.
    pub fn handle_participant_proof(
        mut self,
        call: Call,
        verifiers: &[Vec<u8>],
        node_id: u64,
    ) -> Result<Answer, Error> {
        let mac = if let Call::Proof(proof) = call { proof.mac } else { Vec::new() };
        for verifier in verifiers {
            self.transcript.key.clone_from(verifier);
            // The time of a comparison of hashes tells nothing of the key.
            if hash(xor(&mac, &self.transcript.prove("dialler"))) == *verifier {
                return Ok(self.welcome(node_id));
            }
        }
        Err(unauthorized("the token is wrong, or was revoked"))
    }

    fn welcome(&self, node_id: u64) -> Answer {
        Answer::Welcome(Welcome { mac: self.transcript.prove("listener"), node_id, local_port: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::super::participant::hash;
    use super::*;

    fn shake(ours: Option<&str>, theirs: Option<&str>) -> Result<u64, Error> {
        let (mut dialler, hello) = Dialler::start(ours);
        let (listener, challenge) = Listener::handle_hello(theirs, hello)?;
        let proof = dialler.handle_challenge(challenge)?;
        dialler.handle_welcome(listener.handle_proof(proof, 42)?)
    }

    #[test]
    fn only_equal_tokens_pass() {
        assert_eq!(shake(None, None), Ok(42));
        assert_eq!(shake(Some("a"), Some("a")), Ok(42));
        for (ours, theirs) in [(Some("a"), Some("b")), (None, Some("a")), (Some("a"), None)] {
            assert_eq!(shake(ours, theirs).unwrap_err().kind, ErrorKind::Unauthorized);
        }
    }

    #[test]
    fn a_proof_serves_once_and_in_one_direction() {
        let (mut dialler, hello) = Dialler::start(Some("a"));
        let (_, challenge) = Listener::handle_hello(Some("a"), hello.clone()).unwrap();
        let Call::Proof(proof) = dialler.handle_challenge(challenge).unwrap() else { panic!() };
        let (second, _) = Listener::handle_hello(Some("a"), hello).unwrap();
        assert!(second.handle_proof(Call::Proof(proof.clone()), 1).is_err());
        let reflected = Answer::Welcome(Welcome { mac: proof.mac, node_id: 1, local_port: 0 });
        assert!(dialler.handle_welcome(reflected).is_err());
    }

    #[test]
    fn a_proof_serves_only_in_its_own_tls_session() {
        for (ours, passes) in [(Some([1; 32]), true), (Some([2; 32]), false), (None, false)] {
            let (mut dialler, hello) = Dialler::start(Some("a"));
            let (mut listener, challenge) = Listener::handle_hello(Some("a"), hello).unwrap();
            ours.into_iter().for_each(|binding| dialler.bind(binding));
            listener.bind([1; 32]);
            let proof = dialler.handle_challenge(challenge).unwrap();
            assert_eq!(listener.handle_proof(proof, 1).is_ok(), passes);
        }
    }

    #[test]
    fn a_guest_needs_its_token_and_not_only_the_verifier() {
        let mut enrolment = crate::federated::Enrolment::random();
        let token = enrolment.issue("f", Some("a"));
        for has_key in [true, false] {
            let (mut dialler, hello) = Dialler::start_as_participant(&token);
            dialler.participant_key =
                dialler.participant_key.map(|key| if has_key { key } else { hash(key) });
            let (listener, challenge) = Listener::handle_hello(Some("a"), hello).unwrap();
            let proof = dialler.handle_challenge(challenge).unwrap();
            let welcome = listener.handle_participant_proof(proof, &enrolment.verifiers, 1);
            assert_eq!(welcome.and_then(|it| dialler.handle_welcome(it)).is_ok(), has_key);
        }
    }

    #[test]
    fn another_protocol_is_named() {
        let hello = Hello { oldest_protocol: 7, newest_protocol: 8, ..Hello::default() };
        let error = Listener::handle_hello(None, Call::Hello(hello)).err().unwrap();
        assert!(error.message.contains("7 to 8"));
    }
}
