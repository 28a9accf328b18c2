//! Where a launched node listens, and where others find it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use shardwell_server::{Config, Role};

use crate::error::{LaunchError, cannot};

/// How others reach this machine.
#[derive(Clone, Debug, Default)]
pub enum Reach {
    #[default]
    Automatic,
    Interface(String),
    /// An address to give to others. Behind NAT, it is not one of this machine's.
    Advertised(String),
}

/// The address to listen on, and the one that other machines are told.
#[derive(Clone, Copy)]
pub(crate) struct BindAddress {
    pub(crate) listen: IpAddr,
    pub(crate) advertised: IpAddr,
}

impl BindAddress {
    pub(crate) const LOOPBACK: Self = Self::at(IpAddr::V4(Ipv4Addr::LOCALHOST));

    pub(crate) const fn at(ip: IpAddr) -> Self {
        Self { listen: ip, advertised: ip }
    }

    /// Listens on every interface, and advertises this address.
    pub(crate) fn behind(advertised: IpAddr) -> Self {
        let listen = match advertised {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self { listen, advertised }
    }

    pub(crate) fn config(self, role: Role, port: u16, token: Option<&str>) -> Config {
        Config {
            listen: SocketAddr::new(self.listen, port).to_string(),
            advertise: Some(self.advertised.to_string()),
            token: token.map(String::from),
            ..Config::local(role, "")
        }
    }
}

impl Reach {
    /// `None` if the user left the choice to Shardwell.
    pub(crate) fn bind_address(&self) -> Result<Option<BindAddress>, LaunchError> {
        match self {
            Self::Automatic => Ok(None),
            Self::Advertised(host) => resolve(host).map(|ip| Some(BindAddress::behind(ip))),
            Self::Interface(name) => {
                let all = interfaces()?;
                let ip = all.iter().find(|it| it.name == *name).map(|it| it.ip());
                let mut names: Vec<_> = all.into_iter().map(|it| it.name).collect();
                names.sort();
                names.dedup();
                let why = format!("no interface {name:?} has an address; these do: {names:?}");
                ip.map(|ip| Some(BindAddress::at(ip))).ok_or(LaunchError::Invalid(why))
            }
        }
    }
}

pub(crate) fn resolve(host: &str) -> Result<IpAddr, LaunchError> {
    let found = (host.trim_matches(['[', ']']), 0).to_socket_addrs().into_iter().flatten();
    let ip = found.map(|it| it.ip()).filter(|ip| !ip.is_unspecified()).min_by_key(IpAddr::is_ipv6);
    ip.ok_or_else(|| LaunchError::Invalid(format!("the host {host:?} has no address")))
}

/// The interfaces that are not link-local, with IPv4 first.
fn interfaces() -> Result<Vec<if_addrs::Interface>, LaunchError> {
    let mut all = if_addrs::get_if_addrs().map_err(cannot("list the network interfaces"))?;
    all.retain(|it| !it.is_link_local());
    all.sort_by_key(|it| it.ip().is_ipv6());
    Ok(all)
}

/// The addresses of one family at which other machines might reach this one.
pub(crate) fn outward() -> Result<Vec<IpAddr>, LaunchError> {
    let all = interfaces()?.into_iter().filter(|it| !it.is_loopback());
    let mut ips: Vec<_> = all.map(|it| it.ip()).collect();
    let ipv6 = ips.first().is_some_and(IpAddr::is_ipv6);
    ips.retain(|ip| ip.is_ipv6() == ipv6);
    Ok(ips)
}

/// This machine's name, as the launcher knows it.
pub(crate) fn host_name() -> String {
    let own = || rustix::system::uname().nodename().to_string_lossy().into();
    std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| own())
}

/// The same for two processes only if they share a loopback interface. Host names do not tell.
pub(crate) fn loopback_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{}{}", boot.unwrap_or_else(|_| host_name()).trim(), network.display())
}

/// A port that nothing listens on now.
pub(crate) fn free_port() -> Result<u16, LaunchError> {
    let free = std::net::TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    Ok(free.map_err(cannot("find a free port"))?.port())
}
