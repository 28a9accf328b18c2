//! Passes a worker's output on, in whole lines that start with its rank.

use std::io::{self, Read, Write};

/// A longer line is passed on in pieces.
const MOST_LINE_BYTES: usize = 64 << 10;

/// Ends when the worker's side closes, or ours does. Each `write_all` is whole lines, so with a
/// locking `output` no two workers' lines mix.
pub(crate) fn relay(rank: usize, mut input: impl Read, mut output: impl Write) -> io::Result<()> {
    let prefix = format!("[{rank}] ");
    let mut chunk = [0; 16 << 10];
    let mut line = Vec::new();
    let mut lines = Vec::new();
    let mut after_return = false;
    loop {
        let count = match input.read(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            count => count?,
        };
        for &byte in &chunk[..count] {
            // A progress bar ends its lines with a carriage return, and redraws the prefix too.
            let ends = matches!(byte, b'\n' | b'\r');
            // Not between the bytes of one character, unless they are no text at all.
            let starts_character = byte & 0xc0 != 0x80 || line.len() > MOST_LINE_BYTES + 3;
            if !ends && line.len() >= MOST_LINE_BYTES && starts_character {
                lines.extend([prefix.as_bytes(), &std::mem::take(&mut line), b"\n"].concat());
            }
            line.push(byte);
            if ends {
                if line != b"\r" && !(after_return && line == b"\n") {
                    lines.extend(prefix.as_bytes());
                }
                after_return = byte == b'\r' && line != b"\r";
                lines.append(&mut line);
            }
        }
        if count == 0 && !line.is_empty() {
            lines.extend([prefix.as_bytes(), &line, b"\n"].concat());
        }
        output.write_all(&std::mem::take(&mut lines))?;
        output.flush()?;
        if count == 0 {
            return Ok(());
        }
    }
}

/// Prints where the status page is, if the server has one.
pub(crate) fn announce(server: &shardwell_server::Server) {
    if let Some(url) = server.page() {
        let _ = writeln!(io::stderr(), "shardwell: status page at {url}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relayed(input: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        relay(3, input, &mut output).unwrap();
        output
    }

    #[test]
    fn every_line_gets_one_prefix() {
        assert_eq!(relayed(b""), b"");
        assert_eq!(relayed(b"a\n\n\xff\r\nlast"), b"[3] a\n[3] \n[3] \xff\r\n[3] last\n");
        assert_eq!(relayed(b"\r1%\r2%\n"), b"\r[3] 1%\r[3] 2%\n");
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let output = String::from_utf8(relayed("€".repeat(50_000).as_bytes())).unwrap();
        assert_eq!(output.lines().count(), 3);
        assert_eq!(output.replace("[3] ", "").replace('\n', ""), "€".repeat(50_000));
    }
}
