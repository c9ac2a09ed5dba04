//! Linux's TCP as the peer, on paths that misbehave. Each end dials, over IPv4 and IPv6.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use enara::tcp::{Config, State, Stream, StreamStats};
use etherparse::PacketBuilder;

use crate::rig::{data, ip};
use crate::wire::{
    Faults, LINUX, US, Wire, at, linux_abort, linux_accept, linux_dial, linux_listen, sysctl,
};

const PORT: u16 = 7;
const LEN: usize = 300_000;
/// Who dials, and whether over IPv6.
const WAYS: [(usize, bool); 4] = [(US, false), (US, true), (LINUX, false), (LINUX, true)];

/// `port` is the one that Linux dials from, or 0 for any.
fn connect(wire: &mut Wire, (client, ipv6): (usize, bool), port: u16) -> (Stream, TcpStream) {
    let (mut ours, theirs);
    if client == US {
        let listener = linux_listen(at(LINUX, ipv6, PORT));
        ours = wire.stack.start_connect(at(LINUX, ipv6, PORT)).unwrap();
        theirs = wire.until(|| linux_accept(&listener));
    } else {
        let mut listener = wire.stack.listen(PORT, 4).unwrap();
        theirs = linux_dial(at(LINUX, ipv6, port), at(US, ipv6, PORT));
        ours = wire.until(|| listener.accept(Duration::ZERO).unwrap());
    }
    ours.set_timeout(Duration::ZERO);
    (ours, theirs)
}

/// Writes what fits of `unsent`, and reads what has come. Returns whether the stream has ended.
fn work(stream: &mut (impl Read + Write), unsent: &mut &[u8], received: &mut Vec<u8>) -> bool {
    let would_block = |error: std::io::Error| assert_eq!(error.kind(), ErrorKind::WouldBlock);
    if !unsent.is_empty() {
        *unsent = &unsent[stream.write(unsent).map_err(would_block).unwrap_or(0)..];
    }
    stream.read_to_end(received).map_err(would_block).is_ok()
}

/// Sends `len` bytes each way at once, and checks every one.
fn exchange(wire: &mut Wire, (ours, theirs): &mut (Stream, TcpStream), len: usize) {
    let sent = [data(1, len), data(2, len)];
    let (mut unsent, mut received) = (sent.each_ref().map(Vec::as_slice), [vec![], vec![]]);
    wire.until(|| {
        assert!(!work(ours, &mut unsent[US], &mut received[LINUX]));
        assert!(!work(theirs, &mut unsent[LINUX], &mut received[US]));
        received.iter().all(|it| it.len() >= len).then_some(())
    });
    assert!(received == sent);
}

/// Ends both directions, that of `first` first, which leaves it in TIME-WAIT.
fn close(wire: &mut Wire, (mut ours, mut theirs): (Stream, TcpStream), first: usize) {
    let mut surplus = Vec::new();
    for end in [first, 1 - first] {
        if end == US {
            ours.shutdown().unwrap();
            wire.until(|| work(&mut theirs, &mut &[][..], &mut surplus).then_some(()));
        } else {
            theirs.shutdown(Shutdown::Write).unwrap();
            wire.until(|| work(&mut ours, &mut &[][..], &mut surplus).then_some(()));
        }
    }
    wire.until(|| matches!(ours.state(), State::Closed | State::TimeWait).then_some(()));
    wire.settle();
    assert_eq!(surplus, b"");
}

/// A whole connection in each way, with `check` on our counters and the wire's before it closes.
fn each_way(wire: &mut Wire, check: impl Fn(&Wire, StreamStats)) {
    for way in WAYS {
        // Or Linux would remember the path's MTU.
        ip("-4 route flush cache\n-6 route flush cache");
        wire.tallies = Default::default();
        let mut streams = connect(wire, way, 0);
        exchange(wire, &mut streams, LEN);
        println!("{way:?}: {:?} {:?}", wire.tallies, streams.0.stats());
        check(wire, streams.0.stats());
        close(wire, streams, way.0);
    }
}

fn faulty(faults: Faults) -> Wire {
    let mut wire = Wire::new(Config::new().ecn(faults.marking > 0.0));
    wire.faults = faults;
    wire
}

/// One of Linux's counters under `TcpExt`.
fn linux_count(name: &str) -> u64 {
    let table = std::fs::read_to_string("/proc/net/netstat").unwrap();
    let mut rows = table.lines().map(str::split_whitespace);
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    columns.find(|&(title, _)| title == name).unwrap().1.parse().unwrap()
}

pub fn loss() {
    each_way(&mut faulty(Faults { loss: 0.05, ..Faults::default() }), |wire, stats| {
        assert!(wire.tallies.iter().all(|it| it.lost > 0));
        assert!(stats.retrans > 0 && stats.rcv_ooopack > 0);
    });
    assert!(linux_count("TCPSackRecovery") > 0, "Linux understands our SACK blocks");
}

pub fn loss_with_no_options() {
    let mut wire = faulty(Faults { loss: 0.05, ..Faults::default() });
    ["tcp_sack", "tcp_timestamps", "tcp_window_scaling"].into_iter().for_each(|it| sysctl(it, 0));
    each_way(&mut wire, |_, stats| assert!(stats.retrans > 0 && stats.rcv_ooopack > 0));
    assert!(linux_count("TCPRenoRecovery") > 0, "Linux understands our duplicates");
}

pub fn reordering_and_duplication() {
    let faults = Faults { reordering: 0.1, duplication: 0.1, ..Faults::default() };
    each_way(&mut faulty(faults), |wire, stats| {
        assert!(wire.tallies.iter().all(|it| it.reordered > 0 && it.duplicated > 0));
        assert!(stats.rcv_ooopack > 0);
    });
    assert!(linux_count("TCPDSACKRecv") > 0, "Linux understands our D-SACK blocks");
}

fn small_hop(faults: Faults) {
    let mut wire = faulty(Faults { mtu: Some(1300), ..faults });
    if !faults.reports_mtu {
        // Linux looks for a black hole only if told to, and then after `tcp_retries1` timeouts.
        sysctl("tcp_mtu_probing", 1);
        sysctl("tcp_retries1", 0);
    }
    each_way(&mut wire, |wire, stats| {
        assert!(wire.tallies.iter().all(|it| it.too_big > 0));
        assert!(stats.mss <= 1300 - 52);
        if faults.loss == 0.0 {
            assert!(stats.mss >= 1280 - 72);
            assert!(!faults.reports_mtu || [1300 - 52, 1300 - 72].contains(&stats.mss));
        }
    });
}

pub fn a_small_hop_that_reports() {
    small_hop(Faults { reports_mtu: true, ..Faults::default() });
}

pub fn a_black_hole() {
    small_hop(Faults::default());
}

pub fn every_fault_at_once() {
    sysctl("tcp_ecn", 1);
    let [loss, reordering, duplication, marking] = [0.02; 4];
    small_hop(Faults { loss, reordering, duplication, marking, mtu: None, reports_mtu: true });
}

pub fn ecn() {
    sysctl("tcp_ecn", 1);
    each_way(&mut faulty(Faults { marking: 0.1, ..Faults::default() }), |wire, _| {
        assert!(wire.tallies.iter().all(|it| it.echoes > 0 && it.reductions > 0));
    });
}

pub fn syn_cookies() {
    let mut wire = Wire::new(Config::new());
    sysctl("tcp_syncookies", 2);
    let mut listener = wire.stack.listen(PORT, 4).unwrap();
    // Handshakes that never end, from an address that nobody has.
    for port in 1..=128 {
        let (ethernet, mut syn) = (PacketBuilder::ethernet2([2; 6], [2, 0, 0, 0, 0, 1]), vec![]);
        let tcp = ethernet.ipv4([192, 0, 2, 77], [192, 0, 2, 1], 64).tcp(port, PORT, 0, 1000);
        tcp.syn().write(&mut syn, &[]).unwrap();
        wire.deliver(US, &syn);
        wire.turn();
    }
    for (count, ipv6) in [(1, false), (2, true)] {
        let theirs = linux_dial(at(LINUX, ipv6, 0), at(US, ipv6, PORT));
        let mut ours = wire.until(|| listener.accept(Duration::ZERO).unwrap());
        ours.set_timeout(Duration::ZERO);
        assert!(wire.stack.stats().syn_cookies_sent >= count);
        for mut streams in [(ours, theirs), connect(&mut wire, (US, ipv6), 0)] {
            // With loss, so that the options that a cookie carries are needed.
            wire.faults.loss = 0.03;
            exchange(&mut wire, &mut streams, LEN);
            wire.faults.loss = 0.0;
            close(&mut wire, streams, US);
        }
        assert_eq!(linux_count("SyncookiesRecv"), count);
    }
    assert_eq!(linux_count("TCPRenoRecovery"), 0);
    assert!(linux_count("TCPSackRecovery") > 0);
}

pub fn a_client_dials_again_from_the_same_port() {
    let mut wire = Wire::new(Config::new().source_ports(5000..=5000));
    for way @ (client, _) in WAYS {
        let server = 1 - client;
        // Linux does not dial from a port that it has in TIME-WAIT for a second, so it never is first.
        for first in [server, US, server] {
            wire.tallies = Default::default();
            let mut streams = connect(&mut wire, way, 5000);
            exchange(&mut wire, &mut streams, 10_000);
            close(&mut wire, streams, first);
            assert!(wire.tallies[client].syns <= 2, "{way:?}: {:?}", wire.tallies);
        }

        // The client crashes, so the server still has the connection.
        let (mut ours, mut theirs) = connect(&mut wire, way, 5000);
        wire.settle();
        wire.faults.loss = 1.0;
        let mut stale: Box<dyn Read> = if client == US {
            ours.abort();
            Box::new(theirs)
        } else {
            linux_abort(theirs);
            Box::new(ours)
        };
        wire.settle();
        (wire.faults.loss, wire.tallies) = (0.0, Default::default());
        (ours, theirs) = connect(&mut wire, way, 5000);
        assert_eq!(wire.tallies[client].syns, 2, "one SYN ends the old connection");
        assert_eq!(stale.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        let mut streams = (ours, theirs);
        exchange(&mut wire, &mut streams, 10_000);
        close(&mut wire, streams, server);
    }
}

/// Linux would reset at once, and lose what it had yet to send.
pub fn a_stream_dropped_with_data_unread_delivers_before_it_resets() {
    let mut wire = Wire::new(Config::new());
    for way in WAYS {
        let ((mut ours, mut theirs), sent) = (connect(&mut wire, way, 0), data(1, LEN));
        theirs.write_all(b"unread").unwrap();
        wire.settle();
        ours.write_all(&sent).unwrap();
        drop(ours);
        let mut received = Vec::new();
        let end = wire.until(|| {
            let kind = theirs.read_to_end(&mut received).unwrap_err().kind();
            (kind != ErrorKind::WouldBlock).then_some(kind)
        });
        assert!(end == ErrorKind::ConnectionReset && received == sent);
    }
}
