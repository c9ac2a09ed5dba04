//! How closely `enara pktgen --replay --speed 1` and tcpreplay keep a capture's timing.
//!
//! Both send the same file on one veth pair, and neither reports on itself: the receiving kernel
//! stamps each frame, and the socket is read only after the sender has ended.

use std::fs;
use std::io::IoSliceMut;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etherparse::PacketBuilder;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeSpec;

use crate::cpu;
use crate::namespaces::{self, ip, tool};
use crate::report::Report;
use crate::timing::percentiles;

/// tcpreplay has its most exact settings: the file in memory, and a timer that spins.
const SUBJECTS: [(&str, &str); 2] = [
    ("enara", "enara pktgen -d xdp:veth0,udp=7 --unchanged --linger 0 --speed 1 --replay"),
    ("tcpreplay", "tcpreplay --intf1=veth0 --preload-pcap --timer=gtod --quiet"),
];
/// Each case's least and greatest gap, in microseconds.
const CASES: [(&str, u32, u32); 2] = [("steady", 100, 100), ("irregular", 20, 400)];
const FRAMES: u32 = 2_000;
const TURNS: usize = 5;
const RECEIVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

pub fn run() -> Result<Report> {
    let ((give, socket), (finish, finished)) = (channel(), channel());
    namespaces::run(
        1,
        move || {
            ip("link set veth0 up")?;
            measure(&socket.recv()?)
        },
        move || {
            ip(&format!("address add {RECEIVER}/24 dev veth0"))?;
            ip("link set veth0 address 02:00:00:00:00:02 up")?;
            let socket = UdpSocket::bind((RECEIVER, 7))?;
            setsockopt(&socket, sockopt::ReceiveTimestampns, &true)?;
            setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20))?;
            socket.set_read_timeout(Some(Duration::from_secs(1)))?;
            give.send(socket)?;
            Ok(finished.recv()?)
        },
        move || _ = finish.send(()),
    )
}

fn measure(socket: &UdpSocket) -> Result<Report> {
    let (mut report, file) = (Report::default(), tempfile::NamedTempFile::new()?);
    // This thread is pinned, and the senders should not inherit that.
    let cores = cpu::CORES.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    for (case, least, most) in CASES {
        let (mut random, mut time) = (fastrand::Rng::with_seed(1), 0);
        let mut next = |_| {
            time += random.u32(least..=most);
            time
        };
        let recorded: Vec<_> = (0..FRAMES).map(&mut next).collect();
        fs::write(&file, capture(&recorded)?)?;

        let mut samples = SUBJECTS.map(|_| (Vec::new(), Vec::new()));
        for _ in 0..TURNS {
            for ((name, command), (times, gaps)) in SUBJECTS.iter().zip(&mut samples) {
                tool(
                    "taskset",
                    &format!("--cpu-list {cores} {command} {}", file.path().display()),
                )?;
                let offsets =
                    offsets(socket, &recorded).with_context(|| format!("{name} lost a frame"))?;
                // When the replay began does not matter, so errors count from the median offset.
                let mut sorted = offsets.clone();
                let median = *sorted.select_nth_unstable(offsets.len() / 2).1;
                times.extend(offsets.iter().map(|offset| offset.abs_diff(median)));
                gaps.extend(offsets.windows(2).map(|pair| pair[0].abs_diff(pair[1])));
            }
        }
        for ((name, _), (times, gaps)) in SUBJECTS.iter().zip(samples) {
            report.add(percentiles(&format!("{case}-time-error"), name, times));
            report.add(percentiles(&format!("{case}-gap-error"), name, gaps));
        }
        let case = format!("{case}-time-error");
        let [ours, theirs] = SUBJECTS.map(|(name, _)| report.value(&case, name, "p50_ns"));
        report.gate(&format!("the median of {case}, in ns,"), ours?, theirs?);
    }
    Ok(report)
}

/// A pcap file of numbered frames, at `times` in microseconds.
fn capture(times: &[u32]) -> Result<Vec<u8>> {
    let mut file = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 65535, 1].map(u32::to_le_bytes).concat();
    for (number, time) in (0u128..).zip(times) {
        let headers = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2])
            .ipv4([198, 18, 0, 1], RECEIVER.octets(), 64)
            .udp(7, 7);
        let len = headers.size(size_of_val(&number)) as u32;
        file.extend(
            [1 + time / 1_000_000, time % 1_000_000, len, len].map(u32::to_le_bytes).concat(),
        );
        headers.write(&mut file, &number.to_le_bytes())?;
    }
    Ok(file)
}

/// Each frame's time of arrival, less its recorded time.
fn offsets(socket: &UdpSocket, recorded: &[u32]) -> Result<Vec<Duration>> {
    let mut offsets = vec![Duration::ZERO; recorded.len()];
    for _ in recorded {
        let (mut payload, mut control) = ([0; 16], nix::cmsg_space!(TimeSpec));
        let mut parts = [IoSliceMut::new(&mut payload)];
        let message =
            recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
        let Some(ControlMessageOwned::ScmTimestampns(arrival)) = message.cmsgs()?.next() else {
            bail!("the kernel gave no timestamp");
        };
        let number = u128::from_le_bytes(payload) as usize;
        ensure!(offsets.get(number) == Some(&Duration::ZERO), "frame {number} was not expected");
        offsets[number] = Duration::from(arrival) - Duration::from_micros(recorded[number].into());
    }
    Ok(offsets)
}
