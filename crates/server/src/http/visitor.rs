//! Tells whether a connection over loopback is from the user who runs this server.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

/// Looks the visitor's socket up in Linux's tables of TCP sockets. It blocks.
pub(super) fn is_owner(visitor: SocketAddr, page: SocketAddr) -> bool {
    let owner = rustix::process::geteuid().as_raw();
    let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let ends = [visitor, page].map(canonical);
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    let mut lines = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    lines.any(|line| parse_socket(&line) == Some((ends, owner)))
}

/// The near and the far end of a socket that some process holds, and its user.
fn parse_socket(line: &str) -> Option<([(IpAddr, u16); 2], u32)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, near, far, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
    // A socket that has been closed has no inode, and is listed as root's whoever had it.
    if inode == "0" {
        return None;
    }
    Some(([parse_end(near)?, parse_end(far)?], user.parse().ok()?))
}

/// An address is written as 32-bit words in the machine's byte order.
fn parse_end(text: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_a_socket_that_is_open_has_an_owner() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let page = listener.local_addr().unwrap();
        let stream = TcpStream::connect(page).unwrap();
        let (_accepted, visitor) = listener.accept().unwrap();
        assert!(is_owner(visitor, page));
        drop(stream);
        assert!(!is_owner(visitor, page));
    }

    #[test]
    fn an_ipv4_address_is_the_same_in_both_tables() {
        assert_eq!(parse_end("0100007F:1D2F"), Some(([127, 0, 0, 1].into(), 7471)));
        assert_eq!(parse_end("0000000000000000FFFF00000100007F:1D2F"), parse_end("0100007F:1D2F"));
    }
}
