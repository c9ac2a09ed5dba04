//! `enara tcp`, on pairs of models and on loopback sockets. The lab joins the two kinds.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::{Running, enara, json, new_address};

const ECHO_HELLO: &[u8] = b"enaratcp\x01\x01";
const WELCOME: &[u8] = b"enaratcp\n";

fn start(arguments: &str) -> Running {
    Running::start(&mut enara(&format!("tcp {arguments} --json")))
}

fn run(arguments: &str) -> Value {
    start(arguments).report(0)
}

fn serve(options: &str) -> (Running, Ipv4Addr) {
    let address = new_address();
    let mut server = start(&format!("serve --kernel --listen {address} --duration 3m {options}"));
    server.wait_for("listening");
    (server, address)
}

fn connect(to: Ipv4Addr, first: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect((to, 7472)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream.write_all(first).unwrap();
    stream
}

/// A server for one client, which reads the hello, says `answer`, and leaves the rest to `then`.
fn mock(answer: &'static [u8], then: fn(&mut TcpStream) -> io::Result<()>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept()?;
        stream.read_exact(&mut [0; ECHO_HELLO.len()])?;
        stream.write_all(answer)?;
        then(&mut stream)?;
        io::copy(&mut stream, &mut io::sink())
    });
    address
}

#[track_caller]
fn assert_fails(arguments: &str, status: i32, text: &str) {
    let report = start(arguments).report(status);
    assert!(report["error"].as_str().unwrap().contains(text), "{report}");
}

#[test]
fn with_no_flags_both_end_by_themselves_and_say_that_it_was_a_model() {
    for (command, text) in [("bw", "messages of 65536 bytes"), ("lat", "full round trips")] {
        let output = enara(&format!("tcp {command}")).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        assert!(printed.contains(text) && printed.contains("not a card"), "{printed}");
    }
}

#[test]
fn every_byte_is_counted_between_two_models() {
    for (flags, size) in [
        ("bw", 5001),
        ("bw --verify --window 4KiB", 5001),
        ("bw --verify --to 2001:db8::2 --mtu 9001", 20_001),
        ("lat --verify", 1),
        ("lat --verify --window 4KiB --min-rto 5ms", 30_001),
    ] {
        let report = run(&format!("{flags} --size {size} --count 20"));
        let keys = ["carrier", "completed", "bytes", "verified"];
        let expected = json!(["model", 20, 20 * size, flags.contains("verify")]);
        assert_eq!(json!(keys.map(|key| &report[key])), expected, "{flags}");
        assert_eq!(report["connection"]["bytes_acked"], 20 * size + ECHO_HELLO.len(), "{flags}");
        assert_eq!(report["p50_ns"].as_u64() > Some(0), flags.contains("lat"), "{report}");
    }
}

#[test]
fn a_reset_and_an_allowance_cost_no_byte() {
    let report = run("bw -d model:nitro-v5,fault=bad-rx-id@300ms --verify --window 64KiB");
    assert!(report["verified"] == true && report["resets"] == 1, "{report}");
    let report = run("bw -d model,pps=500 --verify -n 4");
    assert!(report["verified"] == true && report["completed"] == 4, "{report}");
    assert!(report["connection"]["retrans"].as_u64() > Some(0), "{report}");
}

#[test]
fn a_server_takes_several_clients_at_once_and_stops_at_a_signal() {
    let (server, to) = serve("");
    let start = |run| start(&format!("{run} --kernel --to {to} --size 30k -n 300"));
    for client in ["bw", "bw --verify", "lat", "lat --verify"].map(start) {
        let report = client.report(0);
        let said = json!([report["completed"], report["carrier"], report["connection"]]);
        assert_eq!(said, json!([300, "kernel", null]));
    }
    let report = server.stop(Signal::TERM, 0);
    assert!(report["clients"] == 4 && report["interrupted"] == true, "{report}");
}

#[test]
fn clients_that_are_silent_or_never_read_hold_up_neither_another_nor_the_end() {
    let (server, to) = serve("--timeout 1h");
    let mut deaf = connect(to, ECHO_HELLO);
    deaf.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    assert!((0..1000).any(|_| deaf.write_all(&vec![0; 1 << 20]).is_err()));
    let mut silent: Vec<_> = (0..300).map(|_| connect(to, b"enara")).collect();
    assert_eq!(run(&format!("lat --kernel --to {to} -n 50 --verify"))["completed"], 50);
    assert_eq!(silent[0].read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(server.stop(Signal::INT, 0)["clients"], 2);
}

#[test]
fn a_server_keeps_its_limit_and_refuses_other_programs() {
    let (mut server, to) = serve("--max-clients 1 --timeout 1h");
    let first = connect(to, ECHO_HELLO);
    server.wait_for("connected for echoes");
    assert_fails(&format!("lat --kernel --to {to}"), 1, "--max-clients");
    assert_fails(&format!("serve --kernel --listen {to} --duration 1m"), 1, "a free port");
    let mut answer = String::new();
    connect(to, b"GET / HTTP/1.1\r\n\r\n").read_to_string(&mut answer).unwrap();
    assert!(answer.contains("is for `enara tcp bw`"), "{answer}");

    let address = first.local_addr().unwrap();
    drop(first);
    server.wait_for(&address.to_string());
    run(&format!("bw --kernel --to {to} --count 1"));
    let report = server.stop(Signal::TERM, 0);
    assert!(report["clients"] == 2 && report["refused"] == 2, "{report}");
}

#[test]
fn a_server_drops_a_client_that_stalls() {
    let (mut server, to) = serve("--timeout 1s");
    let mut stalled = connect(to, ECHO_HELLO);
    server.wait_for("it stalled");
    assert!(stalled.read_to_end(&mut Vec::new()).is_err());
}

#[test]
fn a_run_ends_at_a_signal_and_when_its_server_ends() {
    let (mut server, to) = serve("");
    for command in ["lat", "bw"] {
        let interrupted = start(&format!("{command} --kernel --to {to} --duration 3m"));
        server.wait_for("connected for");
        assert_eq!(interrupted.stop(Signal::INT, 0)["interrupted"], true);
    }
    let orphaned = start(&format!("lat --kernel --to {to} --duration 3m"));
    server.wait_for("connected for");
    server.stop(Signal::TERM, 0);
    assert!(orphaned.report(1)["error"].as_str().unwrap().contains("was reset"));

    let mut on_models = start("bw --duration 3m -v");
    on_models.wait_for("connected for");
    assert_eq!(on_models.stop(Signal::TERM, 0)["interrupted"], true);
}

#[test]
fn a_silent_server_holds_up_neither_the_duration_nor_the_timeout() {
    for (answer, text) in [(WELCOME, "confirmed nothing"), (b"", "did not answer")] {
        for limits in ["--duration 100ms --timeout 1h", "--duration 1h --timeout 1s"] {
            let to = mock(answer, |_| Ok(()));
            assert_fails(&format!("lat --kernel --to {to} {limits}"), 1, text);
        }
    }
    let limits = "--duration 1500ms --timeout 1h";
    assert_fails(&format!("bw -d model,fault=link-down@1s {limits}"), 1, "is down");
}

#[test]
fn a_wrong_answer_fails_the_run() {
    let to = mock(WELCOME, |stream| {
        let mut message = [0; 64];
        stream.read_exact(&mut message)?;
        message[9] ^= 1;
        stream.write_all(&message)
    });
    assert_fails(&format!("lat --kernel --to {to} --verify"), 1, "byte 9 is wrong");
    let to = mock(WELCOME, |stream| {
        stream.read_exact(&mut [0])?;
        stream.write_all(&u64::MAX.to_be_bytes())
    });
    assert_fails(&format!("bw --kernel --to {to} -n 1"), 1, "other data than was sent");
    let to = mock(b"HTTP/1.1 400 Bad Request\r\n", |_| Ok(()));
    assert_fails(&format!("bw --kernel --to {to}"), 1, "is not `enara tcp serve`");
}

#[test]
fn mistakes_name_their_remedy() {
    assert_fails("bw --kernel", 2, "--to");
    assert_fails("bw --kernel --to 127.0.0.1 -d model", 2, "--device");
    assert_fails("serve --kernel --window 1MiB", 2, "--window");
    assert_fails("bw --size 1GiB", 2, "64MiB");
    assert_fails("lat --window 1", 2, "4KiB");
    assert_fails("lat --min-rto 10us", 2, "1ms");
    assert_fails("lat --queues 2", 2, "--queues");
    assert_fails("serve --listen 192.0.2.9", 2, "--address");
    assert_fails(&format!("lat --kernel --to {}", new_address()), 1, "check that it listens");
    let report = json(&mut enara("tcp serve --duration 1ms"), 0);
    assert!(report["clients"] == 0 && report["stack"]["passive_opens"] == 0, "{report}");
}
