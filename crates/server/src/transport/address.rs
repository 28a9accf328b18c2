//! Where a node listens, and where it tells others to find it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use shardwell_wire::transport::check_address;
use socket2::{Domain, Socket, Type};

use crate::config::StartError;

/// Room for every worker of a large job to connect at the same moment.
const BACKLOG: i32 = 4096;

/// Refuses an address that other machines can reach, for a node that was given no token.
pub fn check_loopback(listen: &str) -> Result<(), StartError> {
    resolve(listen, false).map(drop)
}

fn resolve(listen: &str, has_token: bool) -> Result<SocketAddr, StartError> {
    check_address(listen).map_err(StartError::Invalid)?;
    let failed = |source| StartError::Listen { address: listen.into(), source };
    // A name's IPv4 address is the one that most clients try.
    let address = listen.to_socket_addrs().map_err(failed)?.min_by_key(SocketAddr::is_ipv6);
    let address = address.ok_or_else(|| failed(io::Error::other("the name has no address")))?;
    if !has_token && !address.ip().to_canonical().is_loopback() {
        return Err(StartError::Invalid(format!(
            "refusing to listen on {listen} without a token that other machines can be given too; \
             set SHARDWELL_TOKEN, or listen on 127.0.0.1"
        )));
    }
    Ok(address)
}

/// A listener that does not block, and its address.
pub fn bind(listen: &str, has_token: bool) -> Result<(TcpListener, SocketAddr), StartError> {
    let address = resolve(listen, has_token)?;
    let open = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        listener.local_addr().map(|address| (listener, address))
    };
    open().map_err(|source| StartError::Listen { address: listen.into(), source })
}

/// The address that goes into the cluster's state.
pub(crate) fn advertised(bound: SocketAddr, wanted: Option<&str>) -> Result<String, StartError> {
    let port = bound.port();
    let address = match wanted {
        None if bound.ip().is_unspecified() => match outward_ip(bound.is_ipv6()) {
            Some(ip) => SocketAddr::new(ip, port).to_string(),
            None => of_self(bound).to_string(),
        },
        None => bound.to_string(),
        Some(host) if host.parse::<Ipv6Addr>().is_ok() => format!("[{host}]:{port}"),
        Some(address) if address.contains(':') && !address.ends_with(']') => address.into(),
        Some(host) => format!("{host}:{port}"),
    };
    check_address(&address).map_err(StartError::Invalid)?;
    Ok(address)
}

/// Where a node can reach itself.
pub fn of_self(mut bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => bound.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => bound.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    bound
}

/// The first address that other machines might reach.
fn outward_ip(ipv6: bool) -> Option<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
    let outward =
        interfaces.filter(|it| it.is_oper_up() && !it.is_loopback() && !it.is_link_local());
    outward.map(|it| it.ip()).filter(|ip| ipv6 || ip.is_ipv4()).min_by_key(IpAddr::is_ipv6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_host_gets_the_bound_port() {
        let advertise = |wanted| advertised(([127, 0, 0, 1], 5).into(), wanted).unwrap();
        assert_eq!(advertise(None), "127.0.0.1:5");
        assert_eq!(advertise(Some("node7")), "node7:5");
        assert_eq!(advertise(Some("node7:9")), "node7:9");
        assert_eq!(advertise(Some("::1")), "[::1]:5");
        assert_eq!(advertise(Some("[::1]")), "[::1]:5");
        assert_eq!(advertise(Some("[::1]:9")), "[::1]:9");
    }
}
