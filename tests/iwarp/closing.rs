//! Completed sends are delivered after a close, or the connection ends with an error that reports
//! the loss.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;

use enara_base::sys::set_option;
use enara_rdma::{Config, Endpoint, Failure, Qp, RemoteRegion, Request};

use crate::ends::{CLIENT, Ends, MS, SERVER, connected, options};
use crate::pattern;

const LEN: usize = 64 << 10;

fn empty_write() -> Request {
    Request::write((), RemoteRegion::new(0, 0, 0))
}

/// Sends until the sockets are full, and returns how many sends completed.
fn fill(ends: &mut Ends, near: Qp) -> u64 {
    let mut sent = 0;
    loop {
        ends.send(CLIENT, near, &pattern(LEN, sent));
        if !ends.run(100 * MS, |ends| !ends.events[CLIENT].is_empty()) {
            return sent;
        }
        ends.done(CLIENT);
        sent += 1;
    }
}

fn take_client(ends: &mut Ends) -> Endpoint {
    std::mem::replace(&mut ends.endpoints[CLIENT], Endpoint::open("tcp", Config::new()).unwrap())
}

#[test]
fn dropping_an_endpoint_delivers_what_completed_to_a_peer_that_keeps_writing() {
    let (mut ends, near, far) = connected();
    let sent = fill(&mut ends, near);
    let client = take_client(&mut ends);
    let dropping = thread::spawn(move || drop(client));
    ends.run(100 * MS, |_| dropping.is_finished());
    for seed in 0..sent {
        ends.post(SERVER, far, empty_write().unsignalled());
        ends.offer(SERVER, far, LEN);
        assert!(ends.done(SERVER) == pattern(LEN, seed), "{seed} of {sent}");
    }
    dropping.join().unwrap();
}

#[test]
fn messages_outlast_their_sender_and_every_timeout() {
    let (mut ends, hasty) = (Ends::new(), options().peer_timeout(500 * MS));
    let (near, far) = ends.connect(&hasty, &hasty);
    for seed in 0..10 {
        ends.send(CLIENT, near, &pattern(100, seed));
        ends.done(CLIENT);
    }
    drop(take_client(&mut ends));
    assert!(!ends.run(1500 * MS, |ends| !ends.events[SERVER].is_empty()));
    for seed in 0..10 {
        ends.offer(SERVER, far, 100);
        assert_eq!(ends.done(SERVER), pattern(100, seed));
    }
    assert_eq!(ends.closed(SERVER), Some(Failure::Disconnected));
}

#[test]
fn a_closed_connection_waits_past_its_timeout_for_a_peer_that_is_alive() {
    let (mut ends, timeout) = (Ends::new(), 1000 * MS);
    let (near, far) = ends.connect(&options().peer_timeout(timeout), &options());
    let sent = fill(&mut ends, near);
    ends.endpoints[CLIENT].close(near);
    assert!(!ends.run(2 * timeout, |ends| !ends.events[SERVER].is_empty()));
    for seed in 0..sent {
        ends.offer(SERVER, far, LEN);
        assert!(ends.done(SERVER) == pattern(LEN, seed), "{seed} of {sent}");
    }
}

#[test]
fn such_a_connection_gives_way_to_a_new_one() {
    let (mut ends, timeout) =
        (Ends::with([Config::new().max_queue_pairs(1), Config::new()]), 1000 * MS);
    let (near, _) = ends.connect(&options().peer_timeout(timeout), &options());
    fill(&mut ends, near);
    ends.endpoints[CLIENT].close(near);
    assert!(ends.endpoints[CLIENT].connect(ends.address, &options(), b"").is_err());
    ends.run(timeout * 3 / 2, |_| false);
    ends.endpoints[CLIENT].connect(ends.address, &options(), b"").unwrap();
}

#[test]
fn a_sender_that_gives_up_on_a_hung_peer_does_not_pass_for_one_that_finished() {
    let mut ends = Ends::new();
    let (near, far) = ends.connect(&options().peer_timeout(1000 * MS), &options());
    let sent = fill(&mut ends, near);
    drop(take_client(&mut ends));
    ends.post(SERVER, far, empty_write().unsignalled());
    ends.endpoints[SERVER].flush().unwrap();
    (0..sent.min(128)).for_each(|_| ends.offer(SERVER, far, LEN));
    let (outcomes, reason) = ends.until_closed(SERVER);
    assert!(outcomes.contains(&Err(Failure::Flushed)));
    assert_eq!(reason, Some(Failure::Reset));
}

#[test]
fn a_request_to_a_peer_that_left_is_flushed_and_its_messages_still_wait() {
    let (mut ends, near, far) = connected();
    ends.send(CLIENT, near, b"last");
    ends.done(CLIENT);
    drop(take_client(&mut ends));
    for _ in 0..2 {
        ends.post(SERVER, far, Request::read((), RemoteRegion::new(0, 0, 0)));
        assert_eq!(ends.completion(SERVER).outcome(), Err(Failure::Flushed));
    }
    ends.offer(SERVER, far, 4);
    assert_eq!(ends.done(SERVER), b"last");
    assert_eq!(ends.closed(SERVER), Some(Failure::Disconnected));
}

#[test]
fn a_sender_hears_that_its_message_was_discarded() {
    let (mut ends, near, far) = connected();
    ends.send(CLIENT, near, b"unwanted");
    ends.done(CLIENT);
    ends.until(|ends| ends.endpoints[SERVER].stats().receive_waits == 1);
    ends.endpoints[SERVER].close(far);
    assert_eq!(ends.closed(CLIENT), Some(Failure::ReceiverNotReady));
}

#[test]
fn an_idle_connection_ends_when_the_peers_host_falls_silent() {
    let mut ends = Ends::new();
    ends.connect(&options(), &options().peer_timeout(1000 * MS));
    ends.hung = Some(CLIENT);
    ends.endpoints[CLIENT].as_mut().sockets(|socket| {
        // The socket now drops all that arrives, since no packet has so high a TTL.
        set_option(socket, libc::IPPROTO_IP, libc::IP_MINTTL, &255).unwrap();
    });
    assert_eq!(ends.closed(SERVER), Some(Failure::TimedOut));
}

#[test]
fn an_exit_that_drops_nothing_delivers_what_completed() {
    const SERVER_ADDRESS: &str = "ENARA_TEST_SERVER";
    if let Ok(address) = std::env::var(SERVER_ADDRESS) {
        let mut ends = Ends::new();
        let near =
            ends.endpoints[CLIENT].connect(address.parse().unwrap(), &options(), b"").unwrap();
        ends.event(CLIENT);
        eprintln!("{}", fill(&mut ends, near));
        std::process::exit(0);
    }
    let mut ends = Ends::new();
    let address = ends.endpoints[SERVER].listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut client = Command::new(std::env::current_exe().unwrap());
    client
        .args(["an_exit_that_drops_nothing", "--nocapture"])
        .env(SERVER_ADDRESS, address.to_string());
    let mut client = client.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let incoming = ends.incoming();
    let far = ends.endpoints[SERVER].accept(incoming, &options(), b"").unwrap();
    let report = BufReader::new(client.stderr.take().unwrap());
    let reporting = thread::spawn(|| report.lines().next().unwrap().unwrap().parse().unwrap());
    ends.event(SERVER);
    ends.until(|_| reporting.is_finished());
    let sent: u64 = reporting.join().unwrap();
    ends.run(100 * MS, |_| false);
    for seed in 0..sent {
        ends.post(SERVER, far, empty_write().unsignalled());
        ends.offer(SERVER, far, LEN);
        assert!(ends.done(SERVER) == pattern(LEN, seed), "{seed} of {sent}");
    }
    ends.endpoints[SERVER].close(far);
    assert!(sent > 0 && client.wait().unwrap().success());
}
