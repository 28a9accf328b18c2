//! Settles the protocol version, and has each side prove the token without sending it.
//!
//! The dialler sends `Hello` and gets `Challenge`, then sends `Proof` and gets `Welcome`. A proof
//! is an HMAC-SHA-256 of the prover's role and both nonces, so none can be replayed or reflected.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::messages::refusal::Reason;
use crate::messages::reply::Answer;
use crate::messages::request::Call;
use crate::messages::{Challenge, Hello, Proof, Refusal, Welcome};
use crate::random::random_bytes;

const PROTOCOL: u32 = 1;
const NONCE_BYTES: usize = 16;

/// What both proofs are made from.
struct Transcript<'a> {
    token: Option<&'a str>,
    dialler_nonce: Vec<u8>,
    listener_nonce: Vec<u8>,
}

impl Transcript<'_> {
    fn mac(&self, role: &str) -> Hmac<Sha256> {
        let key = self.token.unwrap_or_default().as_bytes();
        let mut mac = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        for field in [role.as_bytes(), &self.dialler_nonce, &self.listener_nonce] {
            Mac::update(&mut mac, &(field.len() as u64).to_le_bytes());
            Mac::update(&mut mac, field);
        }
        mac
    }

    fn prove(&self, role: &str) -> Vec<u8> {
        self.mac(role).finalize().into_bytes().to_vec()
    }

    /// Compares in constant time.
    fn verify(&self, role: &str, proof: &[u8]) -> Result<(), Refusal> {
        self.mac(role).verify_slice(proof).map_err(|_| unauthorized("the token is wrong"))
    }
}

/// For a token that was sent as it is. It compares in constant time, and hides the length too.
pub fn is_token(given: &str, token: &str) -> bool {
    let of =
        |token| Transcript { token: Some(token), dialler_nonce: vec![], listener_nonce: vec![] };
    of(token).verify("page", &of(given).prove("page")).is_ok()
}

fn unauthorized(message: &str) -> Refusal {
    Refusal::new(Reason::Unauthorized, message)
}

fn unexpected(answer: Answer) -> Refusal {
    match answer {
        Answer::Refusal(refusal) => refusal,
        _ => Refusal::invalid("the handshake was answered out of turn"),
    }
}

/// The side that connects.
pub struct Dialler<'a>(Transcript<'a>);

impl<'a> Dialler<'a> {
    /// Starts a handshake, and gives the first call to send.
    pub fn start(token: Option<&'a str>) -> (Self, Call) {
        let nonce = random_bytes::<NONCE_BYTES>().to_vec();
        let transcript = Transcript { token, dialler_nonce: nonce.clone(), listener_nonce: vec![] };
        let hello = Hello { oldest_protocol: PROTOCOL, newest_protocol: PROTOCOL, nonce };
        (Self(transcript), Call::Hello(hello))
    }

    /// Takes the first answer, and gives the second call to send.
    pub fn handle_challenge(&mut self, answer: Answer) -> Result<Call, Refusal> {
        let Answer::Challenge(challenge) = answer else { return Err(unexpected(answer)) };
        match (challenge.has_token, self.0.token) {
            (true, None) => Err(unauthorized("a token is needed; set SHARDWELL_TOKEN")),
            // Going on would let any process pose as the cluster.
            (false, Some(_)) => Err(unauthorized("a token was given, but this server has none")),
            _ => {
                self.0.listener_nonce = challenge.nonce;
                Ok(Call::Proof(Proof { mac: self.0.prove("dialler") }))
            }
        }
    }

    /// Takes the second answer, and gives the id of the node that was reached.
    pub fn handle_welcome(self, answer: Answer) -> Result<u64, Refusal> {
        let Answer::Welcome(welcome) = answer else { return Err(unexpected(answer)) };
        self.0.verify("listener", &welcome.mac)?;
        Ok(welcome.node_id)
    }
}

/// The side that accepts.
pub struct Listener<'a>(Transcript<'a>);

impl<'a> Listener<'a> {
    /// Takes the first call, and gives its answer.
    pub fn handle_hello(token: Option<&'a str>, call: Call) -> Result<(Self, Answer), Refusal> {
        let Call::Hello(hello) = call else {
            return Err(unauthorized("a connection must begin with a handshake"));
        };
        let (oldest, newest) = (hello.oldest_protocol, hello.newest_protocol);
        if !(oldest..=newest).contains(&PROTOCOL) {
            return Err(Refusal::invalid(format!(
                "the server speaks protocol {PROTOCOL} and the client {oldest} to {newest}; \
                 install the same version of Shardwell on both"
            )));
        }
        let nonce = random_bytes::<NONCE_BYTES>().to_vec();
        let challenge =
            Challenge { protocol: PROTOCOL, nonce: nonce.clone(), has_token: token.is_some() };
        let transcript = Transcript { token, dialler_nonce: hello.nonce, listener_nonce: nonce };
        Ok((Self(transcript), Answer::Challenge(challenge)))
    }

    /// Takes the second call, and gives its answer.
    pub fn handle_proof(self, call: Call, node_id: u64) -> Result<Answer, Refusal> {
        let Call::Proof(proof) = call else {
            return Err(unauthorized("the token was not proven"));
        };
        self.0.verify("dialler", &proof.mac)?;
        Ok(Answer::Welcome(Welcome { mac: self.0.prove("listener"), node_id }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shake(ours: Option<&str>, theirs: Option<&str>) -> Result<u64, Refusal> {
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
            assert_eq!(shake(ours, theirs).unwrap_err().reason(), Reason::Unauthorized);
        }
    }

    #[test]
    fn a_proof_serves_once_and_in_one_direction() {
        let (mut dialler, hello) = Dialler::start(Some("a"));
        let (_, challenge) = Listener::handle_hello(Some("a"), hello.clone()).unwrap();
        let Call::Proof(proof) = dialler.handle_challenge(challenge).unwrap() else { panic!() };
        let (second, _) = Listener::handle_hello(Some("a"), hello).unwrap();
        assert!(second.handle_proof(Call::Proof(proof.clone()), 1).is_err());
        let reflected = Answer::Welcome(Welcome { mac: proof.mac, node_id: 1 });
        assert!(dialler.handle_welcome(reflected).is_err());
    }

    #[test]
    fn another_protocol_is_named() {
        let hello = Hello { oldest_protocol: 7, newest_protocol: 8, nonce: vec![] };
        let refusal = Listener::handle_hello(None, Call::Hello(hello)).err().unwrap();
        assert!(refusal.message.contains("7 to 8"));
    }
}
