//! Groups, broadcasts and fragments, through a Linux bridge that snoops and queries.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Command;
use std::time::{Duration, Instant};

use enara::net::Host;
use enara::{Batch, Config, Port, Queue};

use crate::rig::{TIMEOUT, address, address_peer, data, host, ip, until};

const DEVICES: [&str; 3] = ["xdp:ours", "xdp:ours,udp=9000", "model,tap=wire"];
const GROUPS: [&str; 2] = ["239.1.1.1:9000", "[ff15::7]:9000"];
/// The bridge forgets a member that has not answered for this long.
const MEMBERSHIP: Duration = Duration::from_secs(2);

/// A host on a bridge's port `wire`, which gets only the groups that were reported on it.
struct Member {
    port: Port,
    queue: Queue,
    host: Host,
    received: Vec<(SocketAddr, Vec<u8>)>,
}

impl Member {
    fn new(device: &str, bridge_options: &str) -> Self {
        if device.starts_with("xdp") {
            ip("link add ours type veth peer name wire\nlink set ours addrgenmode none up");
        } else {
            ip("tuntap add wire mode tap");
        }
        // Times are in hundredths of a second.
        ip(&format!(
            "link add switch type bridge mcast_snooping 1 mcast_query_use_ifaddr 1 {bridge_options} \
                mcast_query_interval 100 mcast_startup_query_interval 20 \
                mcast_query_response_interval 30 mcast_last_member_interval 20 \
                mcast_membership_interval {}
             link set wire addrgenmode none master switch up
             link set wire type bridge_slave mcast_flood off mcast_router 0
             link set switch addrgenmode none
             address add fe80::2/64 dev switch nodad",
            MEMBERSHIP.as_millis() / 10
        ));
        address_peer("switch");
        ip("route add default dev switch");
        let port = Port::open(device, Config::new()).unwrap();
        ip("link set switch type bridge mcast_querier 1");
        Self { queue: port.take_queue(0).unwrap(), host: host(&port), port, received: Vec::new() }
    }

    fn poll(&mut self) {
        let deliver = |it: enara::net::Datagram<'_>| {
            self.received.push((it.destination(), it.payload().to_vec()));
        };
        self.host.recv(&mut self.queue, &mut Batch::new(), deliver).unwrap();
    }

    fn poll_for(&mut self, time: Duration) {
        let start = Instant::now();
        until(|| {
            self.poll();
            (start.elapsed() > time).then_some(())
        });
    }

    /// Polls until the bridge lists `count` of [`GROUPS`].
    fn await_listed(&mut self, count: usize) {
        let deadline = Instant::now() + TIMEOUT;
        while listed() != count {
            assert!(Instant::now() < deadline, "the bridge never listed {count} groups");
            self.poll_for(Duration::from_millis(50));
        }
    }

    /// Has the kernel send a datagram, and checks that it is the next to be delivered.
    fn expect(&mut self, to: &str, len: usize) {
        let (to, payload) = (address(to), data(len, len));
        sender(to.ip()).send_to(&payload, to).unwrap();
        let received = until(|| {
            self.poll();
            self.received.pop()
        });
        assert!(received == (to, payload) && self.received.is_empty(), "{len} bytes to {to}");
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.port.close().unwrap();
        ip("link delete switch\nlink delete wire");
    }
}

fn sender(to: IpAddr) -> UdpSocket {
    let socket =
        UdpSocket::bind(if to.is_ipv4() { "192.0.2.2:0" } else { "[2001:db8::2]:0" }).unwrap();
    socket.set_broadcast(true).unwrap();
    socket
}

fn listed() -> usize {
    let output = Command::new("bridge").args(["mdb", "show"]).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let is_listed =
        |group: &&&str| table.contains(&format!("port wire grp {} ", address(group).ip()));
    GROUPS.iter().filter(is_listed).count()
}

pub fn a_snooping_bridge_learns_keeps_and_forgets_our_groups() {
    let versions =
        ["mcast_igmp_version 3 mcast_mld_version 2", "mcast_igmp_version 2 mcast_mld_version 1"];
    for (device, version) in
        DEVICES.into_iter().flat_map(|it| versions.map(|version| (it, version)))
    {
        let mut member = Member::new(device, version);
        let groups = GROUPS.map(|it| address(it).ip());
        groups.iter().for_each(|&group| member.host.join(&mut member.queue, group).unwrap());
        member.await_listed(2);
        // By now only our answers to queries can have kept them there.
        member.poll_for(MEMBERSHIP + Duration::from_secs(1));
        member.await_listed(2);
        GROUPS.iter().for_each(|group| member.expect(group, 100));

        let accepted = || {
            let filter = ip("maddress show");
            ["01:00:5e:01:01:01", "33:33:00:00:00:07"].map(|mac| filter.contains(mac))
        };
        assert_eq!(accepted(), [device.starts_with("xdp"); 2]);
        // From here on the bridge would not forget us by itself.
        ip("link set switch type bridge mcast_membership_interval 26000");
        member.poll_for(MEMBERSHIP);
        groups.iter().for_each(|&group| member.host.leave(&mut member.queue, group).unwrap());
        member.await_listed(0);
        assert_eq!(accepted(), [false; 2]);
    }
}

pub fn the_kernels_fragments_and_broadcasts_are_delivered() {
    for device in DEVICES {
        let mut member = Member::new(device, "");
        for group in GROUPS {
            member.host.join(&mut member.queue, address(group).ip()).unwrap();
        }
        member.await_listed(2);
        // The bridge forwards by its table only once its queries have had time to be answered.
        member.poll_for(MEMBERSHIP);
        let others =
            ["192.0.2.1:9000", "[2001:db8::1]:9000", "192.0.2.255:9000", "255.255.255.255:9000"];
        for to in GROUPS.into_iter().chain(others) {
            [1, 1473, 9000, 65_507].into_iter().for_each(|len| member.expect(to, len));
        }
        if !member.port.takes(enara::Protocol::Udp, 9001) {
            for to in ["192.0.2.1:9001", "192.0.2.255:9001"].map(address) {
                sender(to.ip()).send_to(&[0; 3000], to).unwrap();
            }
            member.expect(others[0], 3001);
        }
        let is_loss = |name: &str| name.starts_with("rx_udp") || name.starts_with("rx_frag");
        let stats = member.port.stats().total;
        assert!(stats.iter().all(|(name, count)| count == 0 || !is_loss(name)), "{stats:?}");
    }
}

pub fn the_kernel_receives_our_multicasts_and_broadcasts() {
    let mut member = Member::new(DEVICES[0], "");
    let socket = UdpSocket::bind("[::]:9000").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.join_multicast_v4(&Ipv4Addr::new(239, 1, 1, 1), &Ipv4Addr::new(192, 0, 2, 2)).unwrap();
    let switch = ip("-oneline link show switch").split(':').next().unwrap().parse().unwrap();
    socket.join_multicast_v6(&"ff15::7".parse().unwrap(), switch).unwrap();
    member.poll_for(MEMBERSHIP);
    for to in GROUPS.into_iter().chain(["192.0.2.255:9000", "255.255.255.255:9000"]) {
        let template = member.host.multicast_template(7, address(to), 1).unwrap();
        let (mut batch, mut payload) = (Batch::new(), [0; 100]);
        member.queue.alloc_batch(&mut batch, 1);
        template.write(&mut batch[0], to.len()).unwrap().copy_from_slice(to.as_bytes());
        assert_eq!(member.queue.send(&mut batch).unwrap().count(), 1);
        let len = socket.recv(&mut payload).unwrap();
        assert_eq!(&payload[..len], to.as_bytes());
    }
}
