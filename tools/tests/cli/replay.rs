//! `pktgen --replay`, with files put together byte by byte.

use std::fs::{self, File};
use std::io::{self, Write};

use etherparse::{IpFragOffset, Ipv4Header, PacketBuilder, icmpv6};
use flate2::Compression;
use flate2::write::GzEncoder;
use pcap_file::pcap::PcapReader;
use serde_json::Value;

use crate::common::{enara, json};

pub const ETHERNET: u32 = 1;
const WIRELESS: u32 = 105;
const COOKED: u32 = 113;
const COOKED_V2: u32 = 276;
const MICROSECONDS: u32 = 0xa1b2_c3d4;
const NANOSECONDS: u32 = 0xa1b2_3c4d;

type Order = fn(u32) -> [u8; 4];
const ORDERS: [Order; 2] = [u32::to_le_bytes, u32::to_be_bytes];

/// MACs, IPv4 addresses and the destination port.
type Ends = ([[u8; 6]; 2], [[u8; 4]; 2], u16);
const RECORDED: Ends =
    ([[2, 1, 1, 1, 1, 1], [2, 2, 2, 2, 2, 2]], [[10, 0, 0, 1], [10, 0, 0, 2]], 53);
const OURS: Ends =
    ([[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 0xfe]], [[192, 0, 2, 1], [192, 0, 2, 7]], 99);

fn udp((macs, ips, port): Ends, len: usize) -> Vec<u8> {
    let mut frame = Vec::new();
    let headers =
        PacketBuilder::ethernet2(macs[0], macs[1]).ipv4(ips[0], ips[1], 64).udp(4000, port);
    headers.write(&mut frame, &vec![len as u8; len]).unwrap();
    frame
}

pub fn samples() -> Vec<Vec<u8>> {
    [18, 1, 333, 1472].map(|len| udp(RECORDED, len)).into()
}

/// Two 16-bit fields, as the word that `order` writes them in.
fn halves(order: Order, first: u32, second: u32) -> u32 {
    if order(1)[0] == 1 { second << 16 | first } else { first << 16 | second }
}

fn pcap_as(order: Order, magic: u32, link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
    let mut file = [magic, halves(order, 2, 4), 0, 0, 65535, link].map(order).concat();
    for frame in frames {
        file.extend([7, 9, frame.len() as u32, frame.len() as u32].map(order).concat());
        file.extend(frame);
    }
    file
}

pub fn pcap(link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
    pcap_as(u32::to_le_bytes, MICROSECONDS, link, frames)
}

/// Each frame has an interface of its own, and is followed by a block of an unknown kind. Every
/// block has a comment in Latin-1.
fn pcapng(order: Order, frames: &[(u32, Vec<u8>)]) -> Vec<u8> {
    let comment = [halves(order, 1, 4), u32::from_le_bytes(*b"caf\xe9"), 0];
    let block = |kind, fields: &[u32], data: &[u8]| block(order, kind, fields, data, &comment);
    let mut file = block(0x0a0d_0d0a, &[0x1a2b_3c4d, halves(order, 1, 0), !0, !0], &[]);
    for (interface, (link, frame)) in (0..).zip(frames) {
        file.extend(block(1, &[halves(order, *link, 0), 0], &[]));
        file.extend(block(6, &[interface, 0, 0, frame.len() as u32, frame.len() as u32], frame));
        file.extend(block(0x777, &[1], &[]));
    }
    file
}

fn gzip(file: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(file).unwrap();
    encoder.finish().unwrap()
}

fn zstd(file: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(file, ruzstd::encoding::CompressionLevel::Fastest)
}

fn lz4(file: &[u8]) -> Vec<u8> {
    let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
    encoder.write_all(file).unwrap();
    encoder.finish().unwrap()
}

/// A pcapng block. `data` is padded.
fn block(order: Order, kind: u32, fields: &[u32], data: &[u8], options: &[u32]) -> Vec<u8> {
    let words = |words: &[u32]| words.iter().copied().flat_map(order).collect::<Vec<_>>();
    let mut body = [&words(fields), data].concat();
    body.resize(body.len().next_multiple_of(4), 0);
    body.extend(words(options));
    let len = order(body.len() as u32 + 12);
    [&order(kind)[..], &len, &body, &len].concat()
}

fn section(order: Order) -> Vec<u8> {
    block(order, 0x0a0d_0d0a, &[0x1a2b_3c4d, halves(order, 1, 0), !0, !0], &[], &[])
}

/// The result, and the frames that were sent.
#[track_caller]
fn replay(file: &[u8], flags: &str, status: i32) -> (Value, Vec<Vec<u8>>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), file).unwrap();
    let mut command = enara(&format!("pktgen --replay in --capture out --linger 1ms {flags}"));
    let result = json(command.current_dir(&folder), status);
    let sent = File::open(folder.path().join("out")).map(|file| PcapReader::new(file).unwrap());
    (result, sent.into_iter().flatten().map(|frame| frame.unwrap().data().to_vec()).collect())
}

#[track_caller]
fn assert_stops(file: &[u8], sent: usize, words: &[&str]) {
    let (result, frames) = replay(file, "", 1);
    assert_eq!(frames.len(), sent);
    assert!(words.iter().all(|it| result["error"].as_str().unwrap().contains(it)), "{result}");
}

#[test]
fn every_format_gives_the_same_frames_once_each() {
    let frames = samples();
    let linked: Vec<_> = frames.iter().map(|frame| (ETHERNET, frame.clone())).collect();
    let with_fcs: Vec<_> = frames.iter().map(|frame| [frame, &b"FCS!"[..]].concat()).collect();
    let mut files = vec![
        [pcapng(ORDERS[0], &linked[..1]), pcapng(ORDERS[1], &linked[1..])].concat(),
        pcap(0x2400_0000 | ETHERNET, &with_fcs),
    ];
    for order in ORDERS {
        files.extend([MICROSECONDS, NANOSECONDS].map(|it| pcap_as(order, it, ETHERNET, &frames)));
        files.push(pcapng(order, &linked));
    }
    for file in files.iter().flat_map(|file| [file.clone(), gzip(file)]) {
        let (result, sent) = replay(&file, "", 0);
        assert_eq!(sent, frames);
        assert!(result["sent"] == 4 && result["received"] == 4, "{result}");
    }
}

#[test]
fn compressed_members_and_joined_files_follow_each_other() {
    let file = pcap(ETHERNET, &samples());
    let (first, second) = file.split_at(100);
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
    for compress in [gzip, zstd, lz4] {
        let members = [compress(first), compress(&[]), compress(second), vec![0; 512]].concat();
        assert_eq!(replay(&members, "", 0).1, samples());
        let whole = compress(&file);
        assert!(replay(&whole[..whole.len() - 9], "", 1).0.to_string().contains("cut off"));
    }
    assert_eq!(replay(&[&skippable[..], &zstd(&file)].concat(), "", 0).1, samples());
    let joined = [file, pcap_as(ORDERS[1], NANOSECONDS, ETHERNET, &samples())].concat();
    assert_eq!(replay(&joined, "", 0).1, [samples(), samples()].concat());
}

#[test]
fn every_variant_of_pcap_gives_the_same_frames() {
    // The magic number, the minor version, the link type, and the further words of the file's
    // header and of each record's.
    let variants = [
        (0xa1b2_cd34, 4, ETHERNET, 0, 2),
        (0xa1b2_cd34, 4, ETHERNET, 0, 3),
        (MICROSECONDS, 4, ETHERNET, 0, 1),
        (MICROSECONDS, 4, ETHERNET, 0, 2),
        (MICROSECONDS, 2, 6, 0, 0),
        (0x1c00_01ac, 4, ETHERNET, 1, 0),
    ];
    for (order, (magic, minor, link, in_header, in_record)) in
        ORDERS.into_iter().flat_map(|order| variants.map(|variant| (order, variant)))
    {
        // No frame is as short as the snap length.
        let mut file = [magic, halves(order, 2, minor), 0, 0, 1, link].map(order).concat();
        file.extend(vec![0; 4 * in_header]);
        for frame in samples() {
            file.extend([7, 9, frame.len() as u32, frame.len() as u32].map(order).concat());
            file.extend([vec![0; 4 * in_record], frame].concat());
        }
        assert_eq!(replay(&file, "", 0).1, samples(), "{magic:x} with {in_record} more words");
    }
}

#[test]
fn every_packet_block_and_way_to_declare_an_fcs_gives_the_same_frame() {
    let frame = udp(RECORDED, 19);
    let with_fcs = [&frame, &b"FCS!"[..]].concat();
    let len = frame.len() as u32;
    for order in ORDERS {
        let interface =
            |options: &[u32]| block(order, 1, &[halves(order, ETHERNET, 0), 0], &[], options);
        let first_byte = if order(1)[0] == 1 { 1 } else { 1 << 24 };
        let fcs_len = [halves(order, 13, 1), 4 * first_byte];
        let flags = [halves(order, 2, 4), 4 << 5];
        let malformed = [halves(order, 9, 3), 0, halves(order, 2, 999)];
        let file = [
            section(order),
            interface(&malformed),
            interface(&fcs_len),
            block(order, 3, &[len], &frame, &[]),
            block(order, 2, &[halves(order, 1, 9), 0, 0, len + 4, len + 4], &with_fcs, &[]),
            block(order, 6, &[0, 0, 0, len + 4, len + 4], &with_fcs, &flags),
            // Only the FCS was snapped; an FCS that is counted but not declared; no original length.
            block(order, 6, &[1, 0, 0, len + 1, len + 4], &with_fcs[..frame.len() + 1], &[]),
            block(order, 6, &[0, 0, 0, len, len + 4], &frame, &malformed),
            block(order, 6, &[0, 0, 0, len, 0], &frame, &[]),
            block(order, 0xbad, &[], &vec![0; 9 << 20], &[]),
            section(order),
            interface(&fcs_len),
            block(order, 3, &[len + 4], &with_fcs, &[]),
        ];
        assert_eq!(replay(&file.concat(), "", 0).1, vec![frame.clone(); 7]);
    }
}

#[test]
fn a_full_size_frame_may_have_a_vlan_tag_or_an_undeclared_fcs() {
    let full = udp(RECORDED, 1472);
    let tagged = [&full[..12], &[0x81, 0, 0, 5], &full[12..]].concat();
    let with_fcs = [&full[..], &crc32fast::hash(&full).to_le_bytes()].concat();
    let file = pcap(ETHERNET, &[tagged.clone(), with_fcs]);
    assert_eq!(replay(&file, "", 0).1, [tagged.clone(), full]);
    assert_stops(&pcap(ETHERNET, &[[tagged, vec![0]].concat()]), 0, &["1519", "--mtu 1501"]);
}

#[test]
fn a_packet_captured_above_tso_gets_its_true_length() {
    let tcp = |(macs, ips, port): Ends| {
        let headers = PacketBuilder::ethernet2(macs[0], macs[1]).ipv4(ips[0], ips[1], 64);
        let mut frame = Vec::new();
        headers.tcp(4000, port, 1, 100).write(&mut frame, &[7; 1001]).unwrap();
        frame
    };
    let mut frames = [tcp(RECORDED), udp(RECORDED, 99)];
    frames.iter_mut().for_each(|frame| frame[16..18].fill(0));
    frames[1][38..40].fill(0);
    let sent = replay(&pcap(ETHERNET, &frames), "--to 192.0.2.7:99", 0).1;
    assert_eq!(sent, [tcp(OURS), udp(OURS, 99)]);
}

#[test]
fn readdressed_roce_keeps_a_good_icrc() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| json(enara(arguments).current_dir(&folder), 0);
    for (old, new) in [("192.0.2.2", "192.0.2.7"), ("2001:db8::2", "2001:db8::7")] {
        run(&format!("rdma bw -n 1 --size 3000 --standard --to {old} --capture old"));
        run(&format!("pktgen --replay old --to {new} --capture new --linger 1ms"));
        let decoded = run("rdma decode new");
        assert!(decoded["frames"][5]["to"] == new && decoded["bad_icrc"] == 0, "{decoded}");
    }
}

#[test]
fn what_is_skipped_is_reported_with_its_own_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let log = |contents: &[u8], flags| {
        fs::write(&file, contents).unwrap();
        let output = enara(&format!("pktgen {flags} --replay")).arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let jumbos = pcap(ETHERNET, &vec![udp(RECORDED, 2000); 3]);
    let text = log(&jumbos, "--skip-unfit --unchanged --loop");
    assert!(text.contains("skipped 3") && text.contains("MTU of 1500"), "{text}");
    assert!(!text.contains("--unchanged"), "{text}");
    let text = log(&pcap(ETHERNET, &samples()), "--to 2001:db8::2");
    assert!(text.contains("family") && text.contains("--unchanged"), "{text}");

    let whole = pcap(ETHERNET, &samples());
    let (result, sent) = replay(&whole[..whole.len() - 1], "--skip-unfit --loop 2", 0);
    assert_eq!((sent.len(), &result["skipped"]), (6, &2.into()));
}

#[test]
fn cooked_frames_get_our_ethernet_header() {
    let frame = udp(RECORDED, 30);
    let v1 = [&[0; 14][..], &frame[12..]].concat();
    let v2 = [&frame[12..14], &[0; 18], &frame[14..]].concat();
    let netlink = vec![0; 60];
    let file = pcapng(
        ORDERS[0],
        &[(COOKED, v1), (COOKED, netlink), (COOKED_V2, v2), (ETHERNET, frame.clone())],
    );
    let ours = udp((OURS.0, RECORDED.1, RECORDED.2), 30);
    let (result, sent) = replay(&file, "", 0);
    assert_eq!((sent, &result["skipped"]), (vec![ours.clone(), ours, frame], &1.into()));
}

#[test]
fn raw_ip_and_loopback_frames_get_our_ethernet_header() {
    let v4 = udp((OURS.0, RECORDED.1, RECORDED.2), 30);
    let mut v6 = Vec::new();
    let headers = PacketBuilder::ethernet2(OURS.0[0], OURS.0[1]).ipv6([1; 16], [2; 16], 64);
    headers.udp(1, 2).write(&mut v6, b"six").unwrap();
    let cases: [(u32, &[u8], &Vec<u8>); 8] = [
        (101, &[], &v4),
        (101, &[], &v6),
        (228, &[], &v4),
        (229, &[], &v6),
        (0, &[2, 0, 0, 0], &v4),
        (0, &[30, 0, 0, 0], &v6),
        (108, &[0, 0, 0, 2], &v4),
        (108, &[0, 0, 0, 24], &v6),
    ];
    let mut frames =
        cases.map(|(link, header, frame)| (link, [header, &frame[14..]].concat())).to_vec();
    frames.extend([(0, [&[7, 0, 0, 0], &v4[14..]].concat()), (101, Vec::new())]);
    let (result, sent) = replay(&pcapng(ORDERS[0], &frames), "", 0);
    assert_eq!((sent, &result["skipped"]), (cases.map(|it| it.2.clone()).into(), &2.into()));
}

/// Two frames, `ticks` apart.
fn timed_pcap(magic: u32, ticks: u32) -> Vec<u8> {
    let mut file = pcap_as(ORDERS[0], magic, ETHERNET, &vec![udp(RECORDED, 18); 2]);
    file[104..108].copy_from_slice(&(9 + ticks).to_le_bytes());
    file
}

#[test]
fn no_frame_leaves_before_its_recorded_time_in_any_unit() {
    let (order, frame) = (ORDERS[0], udp(RECORDED, 18));
    let next_generation = |options: &[u32], ticks| {
        let packet = |ticks| block(order, 6, &[0, 0, ticks, 60, 60], &frame, &[]);
        [section(order), block(order, 1, &[ETHERNET, 0], &[], options), packet(0), packet(ticks)]
            .concat()
    };
    let resolution = halves(order, 9, 1);
    // Each has a gap of half a second. A wrong unit would be too short, or would pass the duration.
    for file in [
        timed_pcap(MICROSECONDS, 500_000),
        timed_pcap(NANOSECONDS, 500_000_000),
        next_generation(&[], 500_000),
        next_generation(&[resolution, 9], 500_000_000),
        next_generation(&[resolution, 0x80 | 10], 512),
    ] {
        let (result, sent) = replay(&file, "--speed 10 --duration 20s", 0);
        assert!(sent.len() == 2 && result["seconds"].as_f64() >= Some(0.05), "{result}");
        assert!(result["timing_error"]["max_ns"].is_u64(), "{result}");
    }
}

#[test]
fn a_duration_ends_a_replay_in_a_long_gap() {
    let file = timed_pcap(MICROSECONDS, 999_000);
    assert_eq!(replay(&file, "--speed 0.0001 --duration 2s", 0).1.len(), 1);
    replay(&file, "--speed 0", 2);
    replay(&file, "--speed 1 --rate 1k", 2);
}

#[test]
fn loops_end_by_passes_or_by_count() {
    let file = gzip(&pcap(ETHERNET, &samples()));
    assert_eq!(replay(&file, "--loop 3", 0).1, [samples(), samples(), samples()].concat());
    assert_eq!(replay(&file, "--loop --count 1001 --queues 2", 0).1.len(), 1001);
    assert_eq!(replay(&file, "--count 1001", 0).1.len(), 4);
    assert_eq!(replay(&pcap(ETHERNET, &[]), "--loop", 0).0["sent"], 0);
    let paced = replay(&file, "--loop 10 --rate 1Mbps", 0).0;
    assert!(paced["bps"].as_f64().unwrap() <= 1_000_001.0, "{paced}");
}

#[test]
fn to_readdresses_ip_and_leaves_out_the_rest() {
    let mut unfinished = udp(RECORDED, 50);
    unfinished[40] ^= 0x55;
    let arp = [&unfinished[..12], &[8, 6], &[0; 28]].concat();
    let file = pcap(ETHERNET, &[arp.clone(), unfinished.clone()]);
    let (result, sent) = replay(&file, "--to 192.0.2.7:99", 0);
    assert_eq!((sent, &result["skipped"]), (vec![udp(OURS, 50)], &1.into()));
    assert_eq!(replay(&file, "--to 192.0.2.7", 0).1, [udp((OURS.0, OURS.1, 53), 50)]);
    assert_eq!(replay(&file, "--to 192.0.2.7 --unchanged", 0).1, [arp, unfinished]);
}

#[test]
fn checksums_of_fragments_and_icmpv6_follow_the_addresses() {
    let fragments = |ends| {
        let whole = udp(ends, 56);
        let pieces = (0..).zip(whole[34..].chunks(32)).map(|(index, piece)| {
            let mut ip = Ipv4Header::from_slice(&whole[14..]).unwrap().0;
            ip.total_len = 52;
            ip.dont_fragment = false;
            ip.more_fragments = index == 0;
            ip.fragment_offset = IpFragOffset::try_new(index * 4).unwrap();
            ip.header_checksum = ip.calc_header_checksum();
            [&whole[..14], &ip.to_bytes(), piece].concat()
        });
        pieces.collect::<Vec<_>>()
    };
    assert_eq!(
        replay(&pcap(ETHERNET, &fragments(RECORDED)), "--to 192.0.2.7:99", 0).1,
        fragments(OURS)
    );

    let ping = |macs: [[u8; 6]; 2], ips: [&str; 2]| {
        let [from, to] = ips.map(|ip| ip.parse::<std::net::Ipv6Addr>().unwrap().octets());
        let headers = PacketBuilder::ethernet2(macs[0], macs[1]).ipv6(from, to, 64);
        let mut frame = Vec::new();
        headers.icmpv6_raw(icmpv6::TYPE_ECHO_REQUEST, 0, [1; 4]).write(&mut frame, b"odd").unwrap();
        frame
    };
    let file = pcap(ETHERNET, &[ping(RECORDED.0, ["fd00::1", "fd00::2"])]);
    assert_eq!(
        replay(&file, "--to [2001:db8::7]:99", 0).1,
        [ping(OURS.0, ["2001:db8::1", "2001:db8::7"])]
    );
}

#[test]
fn a_bad_file_is_named_with_its_cause_and_frame() {
    let whole = pcap(ETHERNET, &samples());
    assert_stops(&whole[..whole.len() - 1], 3, &["frame 4", "cut off"]);
    assert_stops(&whole[..10], 0, &["cut off"]);
    let zipped = gzip(&whole);
    assert_stops(&zipped[..zipped.len() - 4], 4, &["cut off"]);
    let next = pcapng(ORDERS[0], &[(ETHERNET, udp(RECORDED, 9)), (WIRELESS, vec![0; 99])]);
    assert_stops(&next[..next.len() - 60], 1, &["frame 2", "cut off"]);
    assert_stops(&next, 1, &["frame 2", "link type 105"]);
    assert_stops(b"", 0, &["empty"]);
    let mut endless = whole.clone();
    endless[32..36].fill(0xff);
    assert_stops(&endless, 0, &["frame 1", "damaged"]);
    let mut flipped = zstd(&whole);
    *flipped.last_mut().unwrap() ^= 1;
    assert_stops(&flipped, 4, &["damaged", "checksum"]);
    assert_stops(b"No.,Time,Source\n", 0, &["not pcap"]);
}

#[test]
fn an_unfit_frame_stops_the_replay_or_is_skipped() {
    let good = udp(RECORDED, 18);
    let mut snapped = pcap(ETHERNET, &samples());
    snapped[36] = 200;
    let jumbo = pcap(ETHERNET, &[good.clone(), udp(RECORDED, 1473), good.clone()]);
    let runt = pcap(ETHERNET, &[good.clone(), good.clone(), vec![0; 13]]);
    assert_stops(&snapped, 0, &["frame 1", "snapped to 60 of its 200"]);
    assert_stops(&jumbo, 1, &["frame 2", "--mtu 1501"]);
    let joined = pcap(ETHERNET, &[udp(RECORDED, 20_000)]);
    assert_stops(&joined, 0, &["frame 1", "1500: capture with GRO and TSO off"]);
    assert_stops(&runt, 2, &["frame 3", "too short"]);
    assert_eq!(replay(&jumbo, "--mtu 1501", 0).1.len(), 3);
    assert_eq!(replay(&jumbo, "--skip-unfit", 0).1, [good.clone(), good]);
}

#[test]
fn a_dash_is_standard_input_and_never_a_file() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(&pcap(ETHERNET, &samples())).unwrap();
    drop(writer);
    assert_eq!(json(enara("pktgen --replay - --linger 1ms").stdin(reader), 0)["sent"], 4);
    json(&mut enara("pktgen --capture -"), 2);
}

#[test]
fn the_file_is_never_overwritten_by_its_own_capture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, pcap(ETHERNET, &samples())).unwrap();
    json(&mut enara(&format!("pktgen --replay {0} --capture {0}", file.path().display())), 2);
    assert_eq!(fs::read(&file).unwrap(), pcap(ETHERNET, &samples()));
}
