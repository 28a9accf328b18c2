//! How addresses are written.

/// Where `shardwell serve` listens unless told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";

const MAX_HOST_BYTES: usize = 255;

/// Checks the form `HOST:PORT`, without resolving the name.
pub fn check_address(address: &str) -> Result<(), String> {
    let is_name = |host: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        (1..=MAX_HOST_BYTES).contains(&host.len()) && host.bytes().all(allowed)
    };
    let named = |(host, port): (&str, &str)| is_name(host) && port.parse::<u16>().is_ok();
    if address.parse::<std::net::SocketAddr>().is_ok() || address.split_once(':').is_some_and(named)
    {
        return Ok(());
    }
    Err(format!("an address is HOST:PORT, such as {DEFAULT_ADDRESS}, not {address:?}"))
}

/// The scheme of a URL and what follows it, or `None` for a path.
pub fn split_scheme(url: &str) -> Option<(&str, &str)> {
    url.split_once("://").filter(|(scheme, _)| !scheme.contains('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_and_a_port_pass() {
        for good in ["a:1", "127.0.0.1:0", "[::1]:80", "ps-0.svc.local:7470"] {
            assert_eq!(check_address(good), Ok(()));
        }
        for bad in ["", "a", ":1", "a:", "a:65536", "::1:80", "tcp://a:1", "a b:1", "a\n:1"] {
            assert!(check_address(bad).unwrap_err().contains("HOST:PORT"), "{bad}");
        }
    }
}
