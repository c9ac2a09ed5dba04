//! `pktgen`, `echo` and `latency` on the model, and on the loopback interface.

use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::thread;

use base64::prelude::*;
use etherparse::{SlicedPacket, TransportSlice};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use pcap_file::pcap::PcapReader;
use rustix::process::Signal;
use serde_json::Value;

use crate::common::{Running, enara, json};

pub fn run(arguments: &str) -> Value {
    json(&mut enara(arguments), 0)
}

#[track_caller]
pub fn numbers<const N: usize>(object: &Value, keys: [&str; N]) -> [u64; N] {
    keys.map(|key| object[key].as_u64().unwrap_or_else(|| panic!("no {key} in {object}")))
}

#[track_caller]
pub fn assert_fails(arguments: &str, status: i32, remedy: &str) -> Value {
    let object = json(&mut enara(arguments), status);
    assert!(object["error"].as_str().unwrap().contains(remedy), "{object}");
    object
}

/// A peer on the loopback interface that is given each datagram with its number, and returns
/// those to send back.
pub fn peer(mut answer: impl FnMut(usize, Vec<u8>) -> Vec<Vec<u8>> + Send + 'static) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        for number in 0.. {
            let (len, from) = socket.recv_from(&mut buffer).unwrap();
            for reply in answer(number, buffer[..len].to_vec()) {
                socket.send_to(&reply, from).unwrap();
            }
        }
    });
    address
}

#[test]
fn with_no_flags_pktgen_ends_by_itself_and_says_that_it_was_a_model() {
    let output = enara("pktgen").output().unwrap();
    let [summary, progress] =
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && progress.contains("pps"), "{progress}");
    assert!(summary.contains("software model") && summary.contains("0 (0.000%)"), "{summary}");
}

#[test]
fn every_profile_sends_the_count_and_gets_it_back() {
    for profile in ["no-llq", "nitro-v3", "nitro-v4", "nitro-v5", "nitro-v6"] {
        let result = run(&format!("pktgen -d model:{profile} --count 70,001 --size imix"));
        assert_eq!(
            numbers(&result, ["sent", "received", "resets", "version"]),
            [70_001, 70_001, 0, 1]
        );
        assert_eq!(result["device"], format!("model:{profile}"));
        assert_eq!(result["llq"], if profile == "no-llq" { "off" } else { "model" });
    }
}

#[test]
fn port_flags_take_effect() {
    let result = run(
        "pktgen -n 999 --size 9019 --mtu 9001 --rx-ring 256 --tx-ring 256 --lpc-size 0 --tx-mode llq128 \
         --fencing per-entry --to 2001:db8:1::7",
    );
    let (port, llq) = (&result["negotiated"], &result["negotiated"]["llq"]);
    assert_eq!(numbers(port, ["mtu", "rx_ring", "tx_ring", "lpc_buffers"]), [9001, 256, 256, 0]);
    assert!(llq["entry_size"] == 128 && llq["fencing"] == "per-entry", "{llq}");
    assert_eq!(result["received"], 999);
}

#[test]
fn a_model_says_when_it_answers_for_a_real_peer() {
    for (to, warns) in [("198.51.100.7", true), ("192.0.2.2", false)] {
        let log = enara(&format!("pktgen -n 1 --to {to}")).output().unwrap().stderr;
        assert_eq!(String::from_utf8(log).unwrap().contains("give --device"), warns);
    }
}

#[test]
fn the_kernel_baseline_does_not_speak_of_the_model() {
    let to = peer(|_, datagram| vec![datagram]);
    let output = enara(&format!("latency --kernel --to {to} -n 1 --linger 60s")).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_search_that_the_sender_cannot_keep_up_with_says_so() {
    let search = "pktgen --search --rate 9e8 --duration 100ms --linger 60s";
    assert_eq!(run(search)["limited_by"], "sender");
    let summary = String::from_utf8(enara(search).output().unwrap().stdout).unwrap();
    assert!(summary.contains("not found: the sender was the limit"), "{summary}");
}

#[test]
fn a_search_sends_learning_frames_and_does_not_count_them() {
    let result = run("pktgen --search --rate 100 --duration 100ms --linger 60s");
    let [sent, on_queue] = [&result, &result["queues"][0]].map(|it| numbers(it, ["sent"])[0]);
    // One more is ARP.
    assert!(sent <= 10 && on_queue > sent + 1, "{result}");
}

#[test]
fn flows_spread_over_queues_and_stay_in_order() {
    let result = run("pktgen -n 10007 --queues 4 --flows 250");
    assert_eq!(numbers(&result, ["received", "duplicated", "reordered"]), [10_007, 0, 0]);
    for queue in result["queues"].as_array().unwrap() {
        assert!(
            numbers(queue, ["sent", "received"]).iter().all(|&count| count > 1_000),
            "{result}"
        );
    }
    assert_eq!(run("pktgen -n 100 --queues 4 --flows 1")["received"], 100);
    assert_eq!(run("pktgen -n 130k --flows 64512")["received"], 130_000);
}

#[test]
fn a_capture_holds_the_frames_sent_and_nothing_else() {
    let file = tempfile::NamedTempFile::new().unwrap();
    run(&format!(
        "pktgen -n 120 --size imix --flows 5 --to 192.0.2.9:7 --capture {}",
        file.path().display()
    ));
    let frames: Vec<_> = PcapReader::new(file).unwrap().into_iter().map(Result::unwrap).collect();
    let of_size = |size| frames.iter().filter(|frame| frame.data().len() + 4 == size).count();
    assert_eq!([frames.len(), of_size(64), of_size(594), of_size(1518)], [120, 70, 40, 10]);
    for (number, frame) in (0..).zip(&frames) {
        let transport = SlicedPacket::from_ethernet(frame.data()).unwrap().transport;
        let Some(TransportSlice::Udp(udp)) = transport else { panic!("{frame:?}") };
        assert_eq!((udp.source_port(), udp.destination_port()), (49152 + number % 5, 7));
        assert!(udp.payload()[16..].iter().all(|&byte| byte == 0));
    }
    assert_fails("pktgen -n 1000 --capture /dev/full", 1, "No space left");
}

#[test]
fn a_rate_is_never_exceeded_and_bits_count_whole_frames() {
    for rate in ["2kpps", "2Mbps"] {
        let result = run(&format!("pktgen -n 500 --size 125 --rate {rate}"));
        let [pps, bps] = ["pps", "bps"].map(|key| result[key].as_f64().unwrap());
        assert!(pps <= 2_000.001 && (bps / pps - 1_000.0).abs() < 0.001, "{result}");
    }
}

#[test]
fn losses_to_an_allowance_are_told_apart() {
    let result = run("pktgen -d model,pps=1k -n 20000");
    let [lost, dropped, received] = numbers(&result, ["lost", "dropped_by_allowance", "received"]);
    assert!(lost > 0 && lost == dropped && lost + received == 20_000, "{result}");
}

#[test]
fn the_search_stays_within_an_allowance() {
    let result = run("pktgen -d model,pps=8000 --search --rate 16k --duration 300ms --linger 50ms");
    // Each frame counts going and coming, and the model allows a burst of 10 ms.
    assert!(result["no_drop_pps"].as_f64().unwrap() <= 4_000.0 * 1.04, "{result}");
    assert!(result["lost"] == 0 && result["trials"][0]["lost"] != 0, "{result}");
}

#[test]
fn every_fault_is_survived_and_counted() {
    // The watchdog takes some seconds to miss keep-alives and completions.
    let faults = [
        ("keep-alive-loss", "--duration 12s --rate 100"),
        ("reset-request", "-n 20000 --rate 10k"),
        ("bad-rx-id", "-n 20000 --rate 10k"),
        ("bad-tx-id", "-n 20000 --rate 10k"),
        ("lost-tx-completions", "-n 20000 --rate 10k"),
    ];
    thread::scope(|scope| {
        for (fault, load) in faults {
            scope.spawn(move || {
                let result = run(&format!("pktgen -d model,fault={fault}@100ms {load}"));
                let [resets, sent, received] = numbers(&result, ["resets", "sent", "received"]);
                assert!(resets == 1 && received > sent * 9 / 10, "{fault}: {result}");
                assert!(sent == 20_000 || fault == "keep-alive-loss", "{fault}: {result}");
            });
        }
    });
}

#[test]
fn mistakes_are_refused_with_the_remedy() {
    assert_fails("pktgen -d 0000:ff:1f.7", 2, "--to");
    assert_fails("latency -d 0000:ff:1f.7", 2, "--to");
    assert_fails("pktgen --size 63", 2, "--size 64");
    assert_fails("pktgen --size 64 --to 2001:db8::2", 2, "--size 82");
    assert_fails("pktgen --size 1519", 2, "--mtu");
    assert_fails("pktgen --rate 50%", 2, "no link speed");
    assert_fails("pktgen --to 192.0.2.1", 2, "another host");
    assert_fails("pktgen --address 192.0.2.1", 2, "prefix length");
    assert_fails("pktgen --cores 0,1 --queues 1", 2, "--queues");
    assert_fails("echo --cores 1023", 1, "core 1023");
    assert_fails("latency --plot /no/such/folder/plot.svg", 2, "folder that exists");
    assert_fails("pktgen -d model,fault=link-down --timeout 100ms", 1, "did not answer");
}

#[test]
fn a_signal_ends_a_run_with_its_summary() {
    for (arguments, ready) in [("pktgen --duration 1h --rate 1k", "sent"), ("echo", "listening")] {
        let result = Running::until(enara(arguments).arg("--json"), ready).stop(Signal::INT, 0);
        assert_eq!(result["interrupted"], true);
        assert_eq!(result["sent"], result["received"]);
    }
}

#[test]
fn latency_gives_percentiles_a_plot_and_a_log() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = enara("latency --duration 100ms --plot plot.svg --hdr-log run.hlog");
    let result = json(command.current_dir(&folder), 0);
    assert_eq!(numbers(&result, ["samples", "lost"]), [1_000, 0]);
    assert_eq!(result["size"], 64.0);
    let times = numbers(&result, ["min_ns", "p50_ns", "p99_ns", "p999_ns", "p9999_ns", "max_ns"]);
    assert!(times[0] > 0 && times.is_sorted(), "{result}");

    let plot = fs::read_to_string(folder.path().join("plot.svg")).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("software model") && plot.contains("99%"));
    let log = fs::read(folder.path().join("run.hlog")).unwrap();
    let Some(Ok(LogEntry::Interval(interval))) = IntervalLogIterator::new(&log).last() else {
        panic!()
    };
    let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
    let logged: Histogram<u64> = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
    assert_eq!((logged.len(), logged.max()), (1_000, times[5]));
}

#[test]
fn pktgen_logs_each_second_of_each_stream_and_keeps_names_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let streams = "--stream name=<b>&,rate=100,count=220 --stream name=b,rate=100,count=10";
    let mut command = enara(&format!("pktgen {streams} --queues 2 --plot p.svg --hdr-log h"));
    json(command.current_dir(&folder), 0);
    let plot = fs::read_to_string(folder.path().join("p.svg")).unwrap();
    assert!(plot.contains("&lt;b&gt;&amp;") && !plot.contains("<b>"));

    let (log, mut counts, mut starts) =
        (fs::read(folder.path().join("h")).unwrap(), [0; 2], vec![]);
    for entry in IntervalLogIterator::new(&log) {
        let LogEntry::Interval(interval) = entry.unwrap() else { continue };
        let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
        let times: Histogram<u64> = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
        counts[usize::from(interval.tag().unwrap().as_str() == "b")] += times.len();
        starts.push(interval.start_timestamp().as_secs());
    }
    assert_eq!(counts, [220, 10]);
    assert!(starts.is_sorted() && starts[0] == 0 && starts.last() >= Some(&2), "{starts:?}");
}

#[test]
fn a_stall_counts_against_every_probe_that_it_held_up() {
    // The ring fills, and sending stops for the 5 s that the watchdog takes to notice.
    let result = run("latency -d model,fault=lost-tx-completions -n 2000 --rate 10k");
    assert!(result["resets"] == 1 && result["p50_ns"].as_u64() > Some(1_000_000_000), "{result}");
}

#[test]
fn the_kernel_baseline_tells_lost_duplicated_and_reordered_apart() {
    let mut held = Vec::new();
    let to = peer(move |number, datagram| match number {
        3..=5 => vec![],
        10 | 11 => vec![datagram.clone(), datagram],
        20 => {
            held = datagram;
            vec![b"not a probe at all".to_vec()]
        }
        25 => vec![datagram, held.clone()],
        _ => vec![datagram],
    });
    let result = run(&format!("latency --kernel --to {to} -n 50 --rate 1k --linger 3s"));
    assert_eq!(numbers(&result, ["samples", "lost", "duplicated", "reordered"]), [47, 3, 2, 1]);
    assert_eq!(result["carrier"], "kernel");
}

#[test]
fn a_dead_peer_ends_the_run() {
    let to = peer(|number, datagram| if number < 5 { vec![datagram] } else { vec![] });
    let result = assert_fails(
        &format!("latency --kernel --to {to} --duration 1h --rate 100 --timeout 2s"),
        1,
        "silent",
    );
    assert_eq!(result["samples"], 5);
    let to = peer(|_, _| vec![]);
    assert_fails(&format!("latency --kernel --to {to} -n 5"), 1, "sent nothing back");
}
