//! Reasons not to take an interface from the kernel.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use super::Host;
use super::machine::names_in;
use super::net::{Network, Settings};

const SSH_PORT: u16 = 22;
const SSH_SERVERS: [&str; 3] = ["sshd", "sshd-session", "dropbear"];
const ESTABLISHED: &str = "01";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Hazard {
    #[error("{0} carries the preferred default route")]
    DefaultRoute(String),
    #[error("{0} carries an SSH connection with {1}")]
    Ssh(String, SocketAddr),
    #[error("{0} carries {1}, which unbind would not restore")]
    Stacked(String, String),
    #[error(
        "the interface is in another network namespace, where it cannot be checked or recorded"
    )]
    Hidden,
}

struct Connection {
    local: SocketAddr,
    peer: SocketAddr,
    inode: u64,
}

impl Host {
    pub(super) fn hazards(&self, interface: &Settings, network: &dyn Network) -> Vec<Hazard> {
        let name = || interface.name.clone();
        let links = names_in(&self.path("sys/class/net").join(name()));
        let uppers = links.iter().filter_map(|link| link.strip_prefix("upper_"));

        (interface.has_preferred_default().then(|| Hazard::DefaultRoute(name())).into_iter())
            .chain(self.ssh_hazard(interface, network, |_| true))
            .chain(uppers.map(|upper| Hazard::Stacked(name(), upper.into())))
            .collect()
    }

    /// An SSH connection that `interface` carries, on a local port that would be `taken`.
    pub(super) fn ssh_hazard(
        &self,
        interface: &Settings,
        network: &dyn Network,
        taken: impl Fn(u16) -> bool,
    ) -> Option<Hazard> {
        let carried = |it: &Connection| {
            interface.has_address(it.local.ip())
                || network.way_out(it.local.ip(), it.peer.ip()) == Some(interface.index)
        };
        let ssh =
            self.ssh_connections().into_iter().find(|it| taken(it.local.port()) && carried(it));
        ssh.map(|connection| Hazard::Ssh(interface.name.clone(), connection.peer))
    }

    /// Live connections on SSH's port, or held by an SSH server on any port.
    fn ssh_connections(&self) -> Vec<Connection> {
        let held = self.sockets_of_ssh_servers();
        let tables = ["proc/net/tcp", "proc/net/tcp6"].map(|table| self.read(table));
        (tables.iter().flatten().flat_map(|table| table.lines()).filter_map(established))
            .filter(|it| {
                [it.local.port(), it.peer.port()].contains(&SSH_PORT) || held.contains(&it.inode)
            })
            .collect()
    }

    fn sockets_of_ssh_servers(&self) -> HashSet<u64> {
        let is_server = |pid: &String| {
            self.read(format!("proc/{pid}/comm")).is_some_and(|it| SSH_SERVERS.contains(&&*it))
        };
        (names_in(&self.path("proc")).into_iter().filter(is_server))
            .flat_map(|pid| fs::read_dir(self.path(format!("proc/{pid}/fd"))).into_iter().flatten())
            .filter_map(|descriptor| {
                let target = fs::read_link(descriptor.ok()?.path()).ok()?;
                target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
            })
            .collect()
    }
}

fn established(line: &str) -> Option<Connection> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, peer, ESTABLISHED, _, _, _, _, _, inode, ..] => Some(Connection {
            local: endpoint(local)?,
            peer: endpoint(peer)?,
            inode: inode.parse().ok()?,
        }),
        _ => None,
    }
}

/// The kernel prints an address as 32-bit words in the CPU's byte order.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let bytes: Vec<u8> = (hex::decode(words).ok()?.as_chunks().0.iter())
        .flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes())
        .collect();
    let address = (<[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(address.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::made_up::{MadeUp, settings};

    /// 192.0.2.1 is the made-up interface's; 198.51.100.1 is another's.
    const OURS: &str = "010200C0";
    const OTHER: &str = "016433C6";

    fn hazards(machine: &MadeUp, local: &str, peer: &str, state: &str) -> Vec<Hazard> {
        let table = if local.len() > 13 { "proc/net/tcp6" } else { "proc/net/tcp" };
        let line = format!("0: {local} {peer} {state} 0:0 00:0 0 0 0 4711 1");
        machine.put(table, &format!("sl local_address rem_address st\n{line}"));
        machine.hazards(&settings(), machine)
    }

    fn ssh(peer: &str) -> [Hazard; 1] {
        [Hazard::Ssh("eth1".into(), peer.parse().unwrap())]
    }

    #[test]
    fn only_a_live_ssh_connection_of_this_interface_is_a_hazard() {
        let (machine, peer) = (MadeUp::new(), "097100CB:C350");
        assert_eq!(
            hazards(&machine, &format!("{OURS}:0016"), peer, "01"),
            ssh("203.0.113.9:50000")
        );
        assert_eq!(hazards(&machine, &format!("{OURS}:0016"), peer, "06"), []);
        assert_eq!(hazards(&machine, &format!("{OURS}:0050"), peer, "01"), []);
        assert_eq!(hazards(&machine, &format!("{OTHER}:0016"), peer, "01"), []);
    }

    #[test]
    fn a_connection_whose_replies_leave_here_counts() {
        let found = hazards(&MadeUp::new(), &format!("{OTHER}:0016"), "090200C0:C350", "01");
        assert_eq!(found, ssh("192.0.2.9:50000"));
    }

    #[test]
    fn a_dual_stack_server_on_another_port_counts() {
        let machine = MadeUp::new();
        machine.put("proc/812/comm", "sshd-session");
        machine.link("proc/812/fd/4", "socket:[4711]");
        let mapped = "0000000000000000FFFF0000";
        let (local, peer) = (format!("{mapped}{OURS}:08AE"), format!("{mapped}097100CB:C350"));
        assert_eq!(hazards(&machine, &local, &peer, "01"), ssh("203.0.113.9:50000"));
    }

    #[test]
    fn a_bond_or_vlan_on_top_is_a_hazard() {
        let machine = MadeUp::new();
        machine.link("sys/class/net/eth1/upper_bond0", "../bond0");
        let stacked = Hazard::Stacked("eth1".into(), "bond0".into());
        assert_eq!(machine.hazards(&settings(), &machine), [stacked]);
    }
}
