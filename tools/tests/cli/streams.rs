//! `pktgen --stream` and `--streams`.

use std::collections::BTreeSet;
use std::fs::{self, File};

use etherparse::{NetHeaders, PacketHeaders, TransportHeader};
use pcap_file::pcap::PcapReader;
use serde_json::Value;

use crate::common::{enara, json};
use crate::traffic::{assert_fails, numbers, run};

/// The result, and the frames that the model's wire carried, whose checksums are checked.
fn capture(flags: &str) -> (Value, Vec<Vec<u8>>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let result = run(&format!("pktgen {flags} --capture {}", file.path().display()));
    let reader = PcapReader::new(File::open(&file).unwrap()).unwrap();
    let frames: Vec<_> = reader.into_iter().map(|it| it.unwrap().data().to_vec()).collect();
    for frame in &frames {
        let PacketHeaders { net, transport, payload, .. } =
            PacketHeaders::from_ethernet_slice(frame).unwrap();
        let Some(TransportHeader::Udp(udp)) = transport else { panic!("{frame:?}") };
        let right = match net.unwrap() {
            NetHeaders::Ipv4(ip, _) => {
                assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                udp.calc_checksum_ipv4(&ip, payload.slice())
            }
            NetHeaders::Ipv6(ip, _) => udp.calc_checksum_ipv6(&ip, payload.slice()),
            NetHeaders::Arp(_) => panic!("{frame:?}"),
        };
        assert_eq!(Ok(udp.checksum), right);
    }
    (result, frames)
}

fn with_file(contents: &[u8], status: i32) -> Value {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("s.toml"), contents).unwrap();
    json(enara("pktgen --streams s.toml").current_dir(&folder), status)
}

#[test]
fn ranges_make_every_flow_and_size_and_all_come_back() {
    let ranges =
        "to=198.51.100.254-198.51.101.0,to_port=7-8,from=10.0.0.1-10.0.0.2,from_port=99-103";
    let flags = format!(
        "--stream {ranges},size=66-75,vlan=300,priority=5,dscp=46,ttl=9,count=600 --queues 3"
    );
    let (result, frames) = capture(&flags);
    assert_eq!(numbers(&result, ["flows", "received", "duplicated", "reordered"]), [60, 600, 0, 0]);
    let flows: BTreeSet<_> = frames.iter().map(|frame| &frame[30..42]).collect();
    assert_eq!(flows.len(), 60);
    assert_eq!(flows.first().unwrap(), &[10, 0, 0, 1, 198, 51, 100, 254, 0, 99, 0, 7]);
    assert_eq!(flows.last().unwrap(), &[10, 0, 0, 2, 198, 51, 101, 0, 0, 103, 0, 8]);
    assert!(
        frames
            .iter()
            .all(|it| it[12..20] == [0x81, 0, 0xa1, 44, 8, 0, 0x45, 46 << 2] && it[26] == 9)
    );
    assert!(
        frames.iter().map(|frame| frame.len() + 4).collect::<BTreeSet<_>>().into_iter().eq(66..=75)
    );
}

#[test]
fn ipv6_and_groups_get_their_own_headers() {
    for vlan in ["", "--vlan 7 --size 1522"] {
        let (result, frames) =
            capture(&format!("--stream to=2001:db8::fe-2001:db8::101 --dscp 10 -n 8 {vlan}"));
        assert_eq!(numbers(&result, ["flows", "received"]), [4, 8]);
        let net = PacketHeaders::from_ethernet_slice(&frames[3]).unwrap().net;
        let Some(NetHeaders::Ipv6(ip, _)) = net else { panic!("{net:?}") };
        assert_eq!((ip.traffic_class, &ip.destination[14..]), (40, &[1, 1][..]));
    }
    let groups =
        "--stream to=239.129.2.3-239.129.2.4 --stream to=ff15::1:2 --stream mac=02:03:04:05:06:07";
    let (result, frames) = capture(&format!("{groups} -n 2 --receive-on model"));
    let macs = frames.iter().map(|frame| hex::encode(&frame[..6])).collect::<BTreeSet<_>>();
    assert!(macs.iter().eq(["01005e010203", "01005e010204", "020304050607", "333300010002"]));
    assert!(result["streams"][0]["received"] == 2 && result["streams"][1]["received"] == 2);
}

#[test]
fn a_probe_beside_a_load_has_its_own_counts_however_the_file_was_saved() {
    let file = "version = 1\n[[stream]]\nname = \"load\"\nsize = \"imix\"\ncount = 12_000\nflows = 16\n\n\
                [[stream]] # Slow\nname = \"probe\"\nrate = 1e3\nburst = 5\ncount = \"20\"\n";
    for text in [file.into(), format!("\u{feff}{}", file.replace('\n', "\r\n"))] {
        let result = with_file(text.as_bytes(), 0);
        let (load, probe) = (&result["streams"][0], &result["streams"][1]);
        assert_eq!(numbers(&result, ["sent", "received", "flows"]), [12_020, 12_020, 17]);
        assert_eq!(
            [load, probe].map(|it| numbers(it, ["sent", "received"])),
            [[12_000; 2], [20; 2]]
        );
        assert!(probe["name"] == "probe" && probe["latency"]["p50_ns"].is_u64(), "{probe}");
        assert!(probe["pps"].as_f64() <= Some(1_000.001), "{probe}");
    }
}

#[test]
fn a_wrong_file_is_refused_with_its_line_and_the_remedy() {
    for (rest, line, remedy) in [
        ("rat = 5", 3, "use name, to"),
        ("rate = 10kpps", 3, "in quotes"),
        ("dscp = 64", 3, "from 0 to 63"),
        ("size = 9000", 3, "raise --mtu"),
        ("size = [64, 128]", 3, "a range is"),
        ("to = \"10.0.0.9-10.0.0.1\"", 3, "lower end"),
        ("to = \"10.0.0.0-10.255.255.255\"", 1, "narrow a range"),
        ("to = \"10.0.0.1:7\"\nto_port = 8", 4, "keep one"),
        ("burst = 5", 3, "give a rate"),
        ("[[stream]]\nname = \"a\"", 4, "rename one"),
        ("[[streams]]", 3, "[[stream]]"),
        (&"[[stream]]\n".repeat(256), 258, "over 256"),
    ] {
        let result = with_file(format!("[[stream]]\nname = \"a\"\n{rest}\n").as_bytes(), 2);
        let error = result["error"].as_str().unwrap();
        assert!(
            error.starts_with(&format!("s.toml, line {line}:")) && error.contains(remedy),
            "{error}"
        );
    }
    for (file, remedy) in [
        (&b""[..], "no stream"),
        (b"version = 2\nnew = 1", "upgrade"),
        (b"\n\xe9", "line 2 is not UTF-8"),
    ] {
        assert!(with_file(file, 2)["error"].as_str().unwrap().contains(remedy));
    }
    assert_fails("pktgen --streams /dev/zero", 2, "over 1 MiB");
    assert_fails("pktgen --stream rate=1k --stream rate=2k --search", 2, "one stream");
}

#[test]
fn a_slow_stream_does_not_stretch_the_total_time() {
    let result = run("pktgen --stream rate=1k,count=50 --stream rate=0.1,count=1 --linger 60s");
    assert_eq!(result["sent"], 51);
    assert!(result["seconds"].as_f64().unwrap() < 9.0, "{result}");
}
