//! `enara rdma`, on pairs of models and on loopback sockets.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use enara_rdma::{Address, Config, Domain, Endpoint, Event, QpOptions, Rights};
use rustix::process::Signal;
use serde_json::json;

use crate::common::{Running, enara, json, new_address};

const OPS: [&str; 5] = ["send", "write", "read", "fetch-add", "cmp-swap"];

fn start(arguments: &str) -> Running {
    let device = if arguments.contains("-d ") { "" } else { "-d udp" };
    Running::start(&mut enara(&format!("rdma {arguments} {device} --json")))
}

fn serve(options: &str) -> (Running, Ipv4Addr) {
    let address = new_address();
    let mut server = start(&format!("serve --listen {address} --duration 3m {options}"));
    server.wait_for("listening");
    (server, address)
}

#[track_caller]
fn assert_fails(arguments: &str, status: i32, text: &str) {
    let report = json(&mut enara(&format!("rdma {arguments}")), status);
    assert!(report["error"].as_str().unwrap().contains(text), "{report}");
}

fn decode(file: &Path) -> Command {
    let mut command = enara("rdma decode");
    command.arg(file);
    command
}

fn captures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../rdma/proto/tests/captures")
}

#[test]
fn with_no_flags_both_end_by_themselves_and_say_that_it_was_a_model() {
    for (command, text) in [("bw", "writes of 65536 bytes"), ("lat", "full round trips")] {
        let output = enara(&format!("rdma {command}")).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        assert!(printed.contains(text) && printed.contains("not a card"), "{printed}");
    }
}

#[test]
fn settings_in_a_device_string_count_as_their_flags() {
    let device = "model:nitro-v5,address=198.51.100.1/24,mtu=9001";
    let report = json(&mut enara(&format!("rdma bw -d {device} --to 198.51.100.2 -n 3")), 0);
    assert!(report["completed"] == 3 && report["negotiated"]["mtu"] == 9001, "{report}");
    assert_fails("bw -d model,mtu=many", 2, "mtu=9001");
}

#[test]
fn every_operation_is_verified_between_two_models() {
    for op in OPS {
        let arguments = format!("rdma bw --op {op} --size 5001 --count 150 --verify --standard");
        let report = json(&mut enara(&arguments), 0);
        let size = if op.contains('-') { 8 } else { 5001 };
        let keys = ["transport", "fallback", "carrier", "completed", "bytes", "verified"];
        let expected = json!(["roce", null, "model", 150, 150 * size, true]);
        assert_eq!(json!(keys.map(|key| &report[key])), expected, "{op}");

        let report = json(&mut enara(&format!("rdma lat --op {op} --size 0 -n 20 --verify")), 0);
        assert!(report["p50_ns"].as_u64() > Some(0) && report["completed"] == 20, "{report}");
    }
}

#[test]
fn a_reset_costs_no_operation() {
    let device = "model:nitro-v5,fault=bad-rx-id@300ms";
    let arguments = format!("rdma bw -d {device} --to 2001:db8::2 --size 4k --verify");
    let report = json(&mut enara(&arguments), 0);
    assert!(report["verified"] == true && report["resets"] == 1, "{report}");
}

#[test]
fn a_server_takes_several_clients_at_once_and_stops_at_a_signal() {
    let (server, to) = serve("--path-mtu 512");
    let start = |op| start(&format!("bw --to {to} --op {op} --size 3k -n 300 --verify"));
    for client in OPS.map(start) {
        assert_eq!(client.report(0)["completed"], 300);
    }
    server.signal(Signal::TERM);
    assert_eq!(server.report(0)["clients"], 5);
}

#[test]
fn every_operation_is_verified_on_tcp_at_a_server_that_takes_both() {
    let (_server, to) = serve("--policy prefer-rdma");
    for (device, transport) in [("tcp", "tcp"), ("udp", "roce")] {
        for op in OPS {
            for run in ["bw --verify", "bw", "lat"] {
                let arguments = format!("rdma {run} -d {device} --to {to} --op {op} -n 20");
                let report = json(&mut enara(&arguments), 0);
                let said = json!([report["transport"], report["fallback"], report["completed"]]);
                assert_eq!(said, json!([transport, null, 20]), "{arguments}");
            }
        }
    }
}

#[test]
fn auto_falls_back_and_says_why_unless_rdma_is_required() {
    let (_server, to) = serve("-d tcp");
    for (device, reason) in [("verbs:none", "verbs"), ("udp", "4791")] {
        let mut command = enara(&format!("rdma lat -d auto --to {to} -n 5"));
        let report = json(command.env("ENARA_DEVICE", device), 0);
        assert_eq!(json!([report["transport"], report["carrier"]]), json!(["tcp", "kernel"]));
        assert!(report["fallback"].as_str().unwrap().contains(reason), "{report}");

        let mut command =
            enara(&format!("rdma lat -d auto --to {to} --policy require-rdma --timeout 100ms"));
        let report = json(command.env("ENARA_DEVICE", device), 1);
        assert!(report["error"].as_str().unwrap().contains(reason), "{report}");
    }
}

#[test]
fn the_devices_include_what_every_machine_has() {
    let report = json(&mut enara("rdma devices"), 0);
    let devices = report["devices"].as_array().unwrap();
    for (name, datagram) in [("udp", "native"), ("tcp", "absent")] {
        let device = devices.iter().find(|device| device["name"] == name).unwrap();
        let said =
            json!([device["state"], device["max_queue_pairs"], device["capabilities"]["datagram"]]);
        assert_eq!(said, json!(["active", 16_384, datagram]));
    }
}

#[test]
fn a_server_keeps_its_limits_and_forgets_a_client_that_was_killed() {
    let (mut server, to) = serve("--max-clients 1 --max-client-memory 1MiB --timeout 3s");
    assert_fails(&format!("bw -d udp --to {to} --size 2MiB"), 1, "--max-client-memory");
    assert_fails(&format!("bw -d udp --to {to}:1"), 1, "nothing listens");
    assert_fails(&format!("serve -d udp --listen {to} --duration 1m"), 1, "choose another port");
    let first = start(&format!("lat --to {to} --duration 3m"));
    server.wait_for("connected for sends");
    assert_fails(&format!("lat -d udp --to {to}"), 1, "--max-clients");
    drop(first);
    // One that was killed is disconnected as one that ends is.
    server.wait_for(" left");
    json(&mut enara(&format!("rdma lat -d udp --to {to} --count 1")), 0);
}

#[test]
fn a_run_ends_at_a_signal_and_when_its_server_dies() {
    let (mut server, to) = serve("");
    let interrupted = start(&format!("lat --to {to} --duration 3m"));
    server.wait_for("connected for");
    interrupted.signal(Signal::INT);
    assert_eq!(interrupted.report(0)["interrupted"], true);

    let orphaned = start(&format!("lat --to {to} --duration 3m --timeout 3s"));
    server.wait_for("connected for");
    drop(server);
    assert!(orphaned.report(1)["error"].as_str().unwrap().contains("disconnected"));
}

/// The connection has no keep-alives, so only a word from the killed process's host can end it.
#[test]
fn an_idle_peer_hears_at_once_of_a_killed_process_that_shared_an_address() {
    let (to, shared) = (new_address(), new_address());
    let open = |ip| Endpoint::open("udp", Config::new().address(Address::new(ip, 8).unwrap()));
    let (mut server, _survivor) = (open(to).unwrap(), open(shared).unwrap());
    let memory = server.alloc(64).unwrap();
    let region = server.register(Domain::default(), memory, Rights::all()).unwrap();
    server.listen((to, 7471).into()).unwrap();
    let mut client =
        Some(start(&format!("lat --to {to} --address {shared}/8 --op read --duration 3m")));
    let reason = loop {
        match server.wait(Duration::from_millis(20)).unwrap() {
            Some(Event::Incoming(incoming)) => {
                let options = QpOptions::new().keep_alive(false);
                server.accept(incoming, &options, &region.remote().to_bytes()).unwrap();
            }
            Some(Event::Closed { reason, .. }) => break reason,
            _ if server.stats().rx_packets > 10 && client.take().is_some() => {
                match server.wait(Duration::from_secs(60)).unwrap() {
                    Some(Event::Closed { reason, .. }) => break reason,
                    other => panic!("{other:?}"),
                }
            }
            _ => {}
        }
    };
    assert_eq!((reason, client.is_none()), (Some(enara_rdma::Failure::Disconnected), true));
}

/// The server's memory is all ones, and not what a run expects.
#[test]
fn verify_catches_wrong_data_and_a_wrong_atomic() {
    let to = new_address();
    let config = Config::new().address(Address::new(to, 8).unwrap());
    let mut server = Endpoint::open("udp", config).unwrap();
    let memory = server.alloc_from(&[0xff; 64]).unwrap();
    let region = server.register(Domain::default(), memory, Rights::all()).unwrap();
    server.listen((to, 7471).into()).unwrap();
    let clients = thread::spawn(move || {
        let run = format!("lat -d udp --to {to} --verify");
        assert_fails(&format!("{run} --op read"), 1, "byte 0 is wrong");
        assert_fails(&format!("{run} --op cmp-swap"), 1, "it found 18446744073709551615, not 0");
    });
    while !clients.is_finished() {
        if let Some(Event::Incoming(incoming)) = server.wait(Duration::from_millis(20)).unwrap() {
            server.accept(incoming, &QpOptions::new(), &region.remote().to_bytes()).unwrap();
        }
    }
    clients.join().unwrap();
}

#[test]
fn mistakes_name_their_remedy() {
    for device in ["udp", "tcp", "verbs:mlx5_0", "auto"] {
        assert_fails(&format!("bw -d {device}"), 2, "--to");
    }
    assert_fails("serve -d tcp --policy require-rdma", 2, "allow TCP");
    assert_fails("bw -d tcp --to 127.0.0.1 --capture /dev/null", 1, "tcpdump");
    assert_fails("bw --size 3GiB", 2, "2GiB");
    assert_fails("bw --path-mtu 1000", 2, "choose 256");
    assert_fails("lat --path-mtu 4096", 2, "raise that to 4192");
    assert_fails("bw --capture -", 2, "name a file");
    assert_fails("decode /dev/null", 1, "empty");
    assert_fails("decode -", 1, "empty");
}

#[test]
fn a_capture_of_our_own_decodes_and_a_changed_byte_shows() {
    let (file, mut count) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for (flag, dialect) in [("", "EXT"), ("--standard", "RC")] {
        let arguments = format!("rdma bw --size 3000 --count 1 {flag} --capture");
        assert_eq!(json(enara(&arguments).arg(file.path()), 0)["extended"], flag.is_empty());
        let report = json(&mut decode(file.path()), 0);
        let frames = report["frames"].as_array().unwrap();
        for name in ["WRITE_FIRST", "WRITE_MIDDLE", "WRITE_LAST", "ACK"] {
            let name = format!("{dialect}_{name}");
            assert!(frames.iter().any(|frame| frame["name"] == *name), "{report}");
        }
        assert_eq!(frames[0]["detail"], "CM REQ");
        count = frames.len();
    }

    let mut bytes = fs::read(file.path()).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file.path(), &bytes).unwrap();
    let spoilt = json(&mut decode(file.path()), 1);
    assert!(spoilt["bad_icrc"] == 1 && spoilt["frames"][count - 1]["icrc_ok"] == false);

    fs::write(file.path(), &bytes[..bytes.len() - 9]).unwrap();
    let cut = json(&mut decode(file.path()), 1);
    assert_eq!(cut["frames"].as_array().unwrap().len(), count - 1);
    assert!(cut["error"].as_str().unwrap().contains("cut off"));
}

#[test]
fn linuxs_captures_decode() {
    let report = json(&mut decode(&captures().join("rc_all_ops_imm.pcap")), 0);
    let frames = report["frames"].as_array().unwrap();
    assert!(frames.len() == 38 && frames.iter().all(|frame| frame["icrc_ok"] == true));
    assert!(frames[0]["opcode"] == 6 && frames[0]["psn"] == 0x100, "{report}");

    let iwarp = json(&mut decode(&captures().join("iwarp_rping.pcap")), 0);
    assert!(iwarp["frames"] == json!([]) && iwarp["skipped"] == 26, "{iwarp}");
}
