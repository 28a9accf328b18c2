//! One byte gives the size of the pieces in which the rest comes from a Redis client.
#![no_main]

use shardwell_wire::messages::Token;
use shardwell_wire::serving::resp::{MAX_ARGUMENT_BYTES, Parser, Replies, parse_key};

/// The commands, and the error that ended the stream.
fn read(stream: &[u8], piece: usize) -> (Vec<Vec<&[u8]>>, Option<String>) {
    let mut parser = Parser::default();
    let mut commands = Vec::new();
    let mut start = 0;
    for end in (piece..stream.len()).step_by(piece).chain([stream.len()]) {
        loop {
            match parser.parse(&stream[start..end]) {
                Ok(Some(size)) => {
                    assert!((1..=end - start).contains(&size));
                    commands.push(parser.arguments(&stream[start..start + size]));
                    start += size;
                }
                Ok(None) => break,
                Err(why) => return (commands, Some(why)),
            }
        }
    }
    (commands, None)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&piece, stream)) = input.split_first() else { return };
    let whole = read(stream, stream.len().max(1));
    assert_eq!(read(stream, usize::from(piece) + 1), whole);
    for argument in whole.0.concat() {
        assert!(argument.len() <= MAX_ARGUMENT_BYTES);
        let text = String::from_utf8_lossy(argument);
        assert!(Token::of(&text).is_none_or(|token| token.id != 0));
        if let Ok((table, id)) = parse_key(argument) {
            assert_eq!(parse_key(format!("{table}:{id}").as_bytes()), Ok((table, id)));
        }
        // What a client sent must not end an error's line, and so forge another reply.
        let mut replies = Replies::default();
        replies.push_error("ERR", &text);
        assert_eq!(replies.bytes.iter().filter(|byte| b"\r\n".contains(byte)).count(), 2);
    }
});
