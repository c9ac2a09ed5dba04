//! `enara stats` and `enara capture`, watching the other commands.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use pcap_file::pcapng::{Block, PcapNgReader};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use tempfile::TempDir;

use crate::common::{Running, json};

pub const PKTGEN: &str = "pktgen --rate 1kpps --duration 300s";

/// A folder for sockets that no other test sees.
pub struct Machine(pub TempDir);

impl Machine {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
        Self(folder)
    }

    pub fn enara(&self, arguments: &str) -> Command {
        let mut command = crate::common::enara(arguments);
        command.env("ENARA_MONITOR_DIR", self.0.path()).current_dir(&self.0);
        command
    }

    pub fn text(&self, arguments: &str) -> String {
        let output = self.enara(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn error(&self, arguments: &str, status: i32) -> String {
        json(&mut self.enara(arguments), status)["error"].as_str().unwrap().into()
    }

    pub fn start(&self, arguments: &str, word: &str) -> Running {
        Running::until(&mut self.enara(arguments), word)
    }
}

#[test]
fn losses_are_explained_by_cause_in_every_format() {
    let machine = Machine::new();
    let pktgen = machine.start(&format!("{PKTGEN} -d model,pps=500 --queues 2"), "sending");
    let (pid, deadline) = (pktgen.child.id(), Instant::now() + Duration::from_secs(120));
    let port = loop {
        let port = json(&mut machine.enara("stats"), 0)["ports"][0].take();
        if port["counters"]["pps_allowance_exceeded"].as_u64() > Some(0) {
            break port;
        }
        assert!(Instant::now() < deadline, "{port}");
        thread::sleep(Duration::from_millis(50));
    };
    assert_eq!((&port["pid"], &port["carrier"]), (&pid.into(), &"model".into()));
    let losses = port["losses"].as_array().unwrap();
    let loss = losses.iter().find(|it| it["cause"] == "allowance").unwrap();
    assert_eq!(loss["count"], port["counters"]["pps_allowance_exceeded"]);

    let tables = machine.text(&format!("stats {pid} --count 2 --interval 50ms"));
    assert_eq!(tables.matches("over the packet rate").count(), 2, "{tables}");
    assert!(tables.lines().any(|it| it.starts_with("all") && it.contains("pps")), "{tables}");

    let metrics = machine.text("stats --prometheus");
    let labels = format!("pid=\"{pid}\",program=\"enara\",port=\"0\",device=\"model:nitro-v4\"");
    for start in [
        format!("enara_queue_tx_cnt_total{{{labels},queue=\"1\"}} "),
        format!("enara_losses_total{{{labels},cause=\"allowance\""),
        "# TYPE enara_device_conntrack_allowance_available gauge".into(),
    ] {
        assert!(metrics.lines().any(|line| line.starts_with(&start)), "{start} in {metrics}");
    }
}

#[test]
fn metrics_are_served_on_the_loopback_past_a_silent_client() {
    let machine = Machine::new();
    let _pktgen = machine.start(PKTGEN, "sending");
    let mut server = Running::start(&mut machine.enara("stats --listen 0"));
    let ready = server.wait_for("listening on http://127.0.0.1:");
    let address = ready.split('/').nth(2).unwrap();
    let get = |path| {
        let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    };
    let _silent = TcpStream::connect(address).unwrap();
    let response = get("/metrics");
    assert!(response.contains("enara_link_up{") && response.ends_with("# EOF\n"), "{response}");
    assert!(get("/other").starts_with("HTTP/1.0 404"));
}

#[test]
fn the_metrics_server_refuses_what_is_too_much_and_goes_on() {
    let machine = Machine::new();
    let _pktgen = machine.start(PKTGEN, "sending");
    let mut server = Running::start(&mut machine.enara("stats --listen 0 --json"));
    let ready = server.wait_for("listening on http://127.0.0.1:");
    let limit = Rlimit { current: Some(300), maximum: Some(300) };
    prlimit(Some(Pid::from_child(&server.child)), Resource::Nofile, limit).unwrap();
    let connect = || TcpStream::connect(ready.split('/').nth(2).unwrap()).unwrap();
    let ask = |request: &str| {
        let (mut stream, mut response) = (connect(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    };
    for (request, status) in [
        ("GET /metrics HTTP/1.1\r\nContent-Length: 99999999999999\r\n\r\n", "413"),
        ("GET /metrics HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", "413"),
        ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
        ("\x16\x03\x01", "400"),
        (&format!("GET /{}", "a".repeat(100_000)), "431"),
        (&format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101)), "431"),
    ] {
        assert!(ask(request).starts_with(&format!("HTTP/1.1 {status}")), "{status}");
    }
    let mut flood = connect();
    assert!((0..200).any(|_| flood.write_all(&vec![b'a'; 1 << 20]).is_err()));

    let _idle: Vec<_> = (0..400).map(|_| connect()).collect();
    assert!(ask("GET /metrics HTTP/1.1\r\n\r\n").contains("enara_link_up{"));
    assert!(ask("HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("close\r\n\r\n"));
    assert_eq!(server.stop(Signal::TERM, 0)["requests"], 9);
}

#[test]
fn a_capture_goes_to_a_file_or_a_pipe_and_can_be_repeated() {
    let machine = Machine::new();
    let _pktgen = machine.start(PKTGEN, "sending");
    let report = json(&mut machine.enara("capture --count 10 --snap-len 20 -w ten.pcapng"), 0);
    assert_eq!((&report["frames"], &report["missed"]), (&10.into(), &0.into()));
    let to_pipe = machine.enara("capture --count 10 --snap-len 20").output().unwrap().stdout;
    for bytes in [fs::read(machine.0.path().join("ten.pcapng")).unwrap(), to_pipe] {
        let (mut reader, mut lengths) = (PcapNgReader::new(&bytes[..]).unwrap(), Vec::new());
        while let Some(block) = reader.next_block() {
            if let Block::EnhancedPacket(packet) = block.unwrap().0 {
                lengths.push(packet.data.len());
            }
        }
        assert_eq!(lengths, [20; 10]);
    }
    assert!(json(&mut machine.enara("capture --duration 50ms -w timed"), 0)["missed"].is_u64());
    assert!(machine.error("capture -w /dev/full", 1).contains("cannot write"));
}

#[test]
fn a_capture_ends_when_either_end_goes_away() {
    let machine = Machine::new();
    let pktgen = machine.start(PKTGEN, "sending");
    let mut unread = machine.start("capture", "capturing");
    assert!(machine.error("capture -w second", 1).contains("already"));
    assert!(!machine.0.path().join("second").exists());
    drop(unread.child.stdout.take());
    assert!(unread.child.wait().unwrap().success());

    let other = machine.start(PKTGEN, "sending");
    let mut orphan = machine.start(&format!("capture {} -w file", other.child.id()), "capturing");
    assert!(machine.error("capture -w x", 2).contains(&pktgen.child.id().to_string()));
    drop(other);
    assert!(orphan.child.wait().unwrap().success());
    assert_eq!(json(&mut machine.enara("stats"), 0)["ports"].as_array().unwrap().len(), 1);
}

#[test]
fn what_cannot_be_watched_is_explained() {
    let machine = Machine::new();
    let hidden = machine.start(&format!("{PKTGEN} --no-monitor"), "sending");
    assert!(machine.text("stats").starts_with("None of"));
    assert!(machine.error(&format!("stats {}", hidden.child.id()), 1).contains("Monitor::start"));
    assert!(machine.error("stats 99999999", 1).contains("no process"));
    assert!(machine.error("capture", 2).contains("--output"));
}

#[test]
fn tcp_and_its_connections_are_shown_in_every_format() {
    let machine = Machine::new();
    let _client = machine.start("tcp lat --duration 300s -v", "connected for");
    let deadline = Instant::now() + Duration::from_secs(120);
    let tcp = loop {
        let tcp = json(&mut machine.enara("stats"), 0)["ports"][0]["tcp"].take();
        if tcp["connections"][0]["counters"]["bytes_received"].as_u64() > Some(64) {
            break tcp;
        }
        assert!(Instant::now() < deadline, "{tcp}");
    };
    assert!(tcp["counters"]["active_opens"] == 1 && tcp["counters"]["connections"] == 1, "{tcp}");
    assert_eq!(tcp["connections"][0]["peer"], "192.0.2.2:7472");

    let tables = machine.text("stats --count 2 --interval 50ms");
    assert_eq!(tables.matches("TCP: active_opens 1,").count(), 2, "{tables}");
    let row = tables.lines().rfind(|it| it.contains("192.0.2.2:7472")).unwrap();
    assert!(row.contains("ESTABLISHED") && row.contains("bps"), "{tables}");

    let metrics = machine.text("stats --prometheus");
    assert!(metrics.contains("# TYPE enara_tcp_connections gauge"), "{metrics}");
    let opens = metrics.lines().find(|it| it.starts_with("enara_tcp_active_opens_total{"));
    assert!(opens.is_some_and(|it| it.ends_with("} 1")), "{metrics}");
}
