//! Peers that are processes of their own, and are killed or exit.

use std::io::{ErrorKind, Read, Write};
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use enara_stream::{Listener, Stream};

use crate::net::{LONG, Net, WINDOW, eventually, new_ip, on, patient, random_bytes, read_all};

const ORDERS: &str = "ENARA_TEST_CLIENT";

/// In the test's process, this starts a client for each device and passes `server` its stream. In
/// that client, it runs `client`.
fn across_processes(client: impl Fn(Stream), server: impl Fn(Stream, Child)) {
    if let Ok(orders) = env::var(ORDERS) {
        let [device, own, to] = orders.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        let stream = Stream::connect(to, &on(device, own.parse().unwrap())).unwrap();
        return client(patient(stream));
    }
    for device in ["udp", "tcp"] {
        println!("on {device}");
        let listener = Net::loopback(device).listener();
        let child = start(&format!("{device} {} {}", new_ip(), listener.local_addr()));
        server(patient(listener.accept().unwrap()), child);
    }
}

/// Runs this test again, in a process of its own.
fn start(orders: &str) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(ORDERS, orders);
    command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn a_killed_peer_fails_a_reader_and_a_waiting_writer_after_what_had_arrived() {
    let client = |mut stream: Stream| {
        stream.write_all(b"last words").unwrap();
        thread::sleep(LONG);
    };
    across_processes(client, |mut stream, mut child| {
        stream.read_exact(&mut [0; 5]).unwrap();
        stream.write_all(&vec![0; WINDOW]).unwrap();
        let is_failure = |kind| matches!(kind, ErrorKind::ConnectionReset | ErrorKind::TimedOut);
        thread::scope(|scope| {
            let writer = scope.spawn(|| (&stream).write(b"x"));
            child.kill().and_then(|()| child.wait()).unwrap();
            let mut rest = Vec::new();
            let error = (&stream).read_to_end(&mut rest).unwrap_err();
            assert!(is_failure(error.kind()) && rest == b"words", "{error}");
            assert!(is_failure(writer.join().unwrap().unwrap_err().kind()));
        });
        assert!(is_failure(stream.shutdown().unwrap_err().kind()));
    });
}

fn gets_it_all_after_the_exit(stream: Stream, child: Child) {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(read_all(&stream) == random_bytes(WINDOW, 1));
}

#[test]
fn a_return_from_main_delivers_what_a_dropped_stream_accepted() {
    let client = |mut stream: Stream| stream.write_all(&random_bytes(WINDOW, 1)).unwrap();
    across_processes(client, gets_it_all_after_the_exit);
}

#[test]
fn an_exit_delivers_what_an_open_stream_accepted() {
    let client = |mut stream: Stream| {
        stream.write_all(&random_bytes(WINDOW, 1)).unwrap();
        process::exit(0);
    };
    across_processes(client, gets_it_all_after_the_exit);
}

#[test]
fn a_loss_that_no_call_returned_goes_to_standard_error() {
    let client = |mut stream: Stream| {
        stream.write_all(b"12345").unwrap();
        read_all(&stream);
    };
    across_processes(client, |mut stream, child| {
        stream.read_exact(&mut [0]).unwrap();
        drop(stream);
        let printed = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(printed.contains("the last 4 bytes"), "{printed}");
    });
}

/// How often each of the crate's threads has gone to sleep, or `None` for one that is running.
fn sleeps() -> Vec<Option<String>> {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    let count = |status: String| {
        let line = status.lines().find(|line| line.starts_with("voluntary_ctxt"));
        line.filter(|_| status.contains("(sleeping)")).map(str::to_owned)
    };
    statuses.filter(|status| status.starts_with("Name:\tenara-stream")).map(count).collect()
}

#[test]
fn idle_streams_sleep_and_closed_ones_leave_no_thread_or_descriptor() {
    if env::var_os(ORDERS).is_none() {
        let output = start("").wait_with_output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    for device in ["tcp", "udp"] {
        let (ip, config) = (new_ip(), |ip| on(device, ip));
        let listener = Listener::bind((ip, 0), &config(ip)).unwrap();
        let mut client = Stream::connect(listener.local_addr(), &config(ip)).unwrap();
        client.write_all(&vec![0; WINDOW]).unwrap();
        eventually(|| {
            let earlier = sleeps();
            thread::sleep(Duration::from_millis(200));
            (matches!(earlier[..], [Some(_)]) && sleeps() == earlier).then_some(())
        });
        assert_eq!(listener.accept().unwrap().read(&mut [1]).unwrap(), 1);
        drop((listener, client));
        eventually(|| (sleeps().is_empty() && descriptors() == before).then_some(()));
    }
}
