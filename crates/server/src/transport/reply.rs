//! What answering a request comes to, and how it is sent.

use std::io;

use prost::Message;
use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_model::limits::{MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Empty, Reply};

use super::framed::{Framed, StreamError};
use crate::memory::no_buffer;

/// A reply's header and payload, or why there is none.
pub(crate) type Outcome = Result<(Answer, Buffer<u8>), Error>;

pub(crate) const DONE: Answer = Answer::Done(Empty {});

/// A reply that carries no arrays.
pub(crate) fn bare(answer: Answer) -> Outcome {
    Ok((answer, Buffer::default()))
}

/// Copies bytes into a payload.
pub(crate) fn copy(bytes: &[u8]) -> Result<Buffer<u8>, Error> {
    if bytes.len() > MAX_PAYLOAD_BYTES {
        return Err(Error::invalid(format!("{} bytes are too many for one reply", bytes.len())));
    }
    Buffer::concat(&[bytes]).map_err(no_buffer)
}

pub(crate) async fn send(
    stream: &mut Framed,
    reply: impl Into<Reply>,
    payload: &[u8],
) -> io::Result<()> {
    let reply = reply.into();
    let bytes = reply.encoded_len();
    if bytes <= MAX_HEADER_BYTES {
        return stream.write(&reply, &[payload]).await;
    }
    // The client would take such a frame for a broken server.
    let error = Error::invalid(format!("an answer of {bytes} bytes is too large to send"));
    stream.write(&Reply::from(Answer::Refusal(error.into())), &[]).await
}

/// Why a connection ends early.
pub(crate) enum Disconnect {
    /// The peer is gone or silent, and cannot be told anything.
    Lost(std::io::Error),
    Refused(Error),
}

impl From<std::io::Error> for Disconnect {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<Error> for Disconnect {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<StreamError> for Disconnect {
    fn from(error: StreamError) -> Self {
        match error {
            StreamError::Io(error) => Self::Lost(error),
            StreamError::Frame(error) => Self::Refused(Error::invalid(error.to_string())),
        }
    }
}
