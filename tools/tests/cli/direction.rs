//! Which way frames were lost, a second port, and peers on the kernel's sockets.

use std::net::{SocketAddr, UdpSocket};

use rustix::process::Signal;
use serde_json::Value;

use crate::common::{Running, enara};
use crate::traffic::{assert_fails, numbers, peer, run};

fn kernel_echo(flags: &str) -> (Running, SocketAddr) {
    let mut echo =
        Running::start(&mut enara(&format!("echo --kernel --listen 127.0.0.1:0 --json {flags}")));
    let address = echo.wait_for("listening").rsplit(' ').next().unwrap().parse().unwrap();
    (echo, address)
}

#[test]
fn loss_is_split_into_going_and_returning() {
    let (echo, address) = kernel_echo("");
    let onward = UdpSocket::bind("127.0.0.1:0").unwrap();
    let to = peer(move |number, mut datagram| {
        if (3..6).contains(&number) {
            return vec![];
        }
        onward.send_to(&datagram, address).unwrap();
        onward.recv(&mut datagram).unwrap();
        if (10..17).contains(&number) { vec![] } else { vec![datagram] }
    });
    let result = run(&format!("pktgen --kernel --to {to} -n 50 --rate 1k --linger 2s"));
    assert_eq!(
        numbers(&result, ["lost", "lost_going", "lost_returning", "delivered"]),
        [10, 3, 7, 47]
    );
    assert_eq!(echo.stop(Signal::INT, 0)["datagrams"], 47);
}

#[test]
fn another_echo_leaves_the_direction_unknown() {
    let to = peer(|number, datagram| if number == 3 { vec![] } else { vec![datagram] });
    let result = run(&format!("pktgen --kernel --to {to} -n 9 --rate 1k --linger 2s"));
    assert!(result["lost"] == 1 && result["lost_going"].is_null(), "{result}");
}

#[test]
fn a_sink_says_what_it_got_of_each_stream() {
    let (echo, to) = kernel_echo("--sink");
    let streams = "--stream count=30,flows=3 --stream count=12,size=100,dscp=46";
    let result = run(&format!("pktgen --kernel --to {to} --one-way --rate 1k {streams}"));
    assert_eq!(numbers(&result, ["received", "lost", "delivered", "lost_going"]), [0, 42, 42, 0]);
    assert!(
        result["streams"][1]["delivered"] == 12 && result["lost_returning"].is_null(),
        "{result}"
    );
    let got = echo.stop(Signal::TERM, 0);
    assert_eq!(numbers(&got, ["datagrams", "payload_bytes"]), [42, 30 * 18 + 12 * 54]);
}

#[test]
fn the_flows_of_sockets_share_one_pace() {
    let to = peer(|_, datagram| vec![datagram]);
    for flags in ["--flows 64", "--flows 8 --burst 10"] {
        let result = run(&format!("pktgen --kernel --to {to} --rate 100 --duration 300ms {flags}"));
        let [sent, duplicated, reordered] = numbers(&result, ["sent", "duplicated", "reordered"]);
        assert!(sent <= 30 && duplicated + reordered == 0, "{result}");
    }
}

#[test]
fn a_second_port_receives_the_frames_and_none_returns() {
    let result =
        run("pktgen --receive-on model -n 5000 --queues 2 --flows 9 --vlan 5 --linger 60s");
    assert_eq!(numbers(&result, ["received", "lost", "lost_going"]), [5000, 0, 0]);
    let received = |record: &Value| {
        record["queues"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| numbers(it, ["received"])[0])
            .sum::<u64>()
    };
    assert!(received(&result) < 100 && received(&result["receiver"]) >= 5000, "{result}");
    assert!(result["latency"]["p50_ns"].is_u64() && result["lost_returning"].is_null());
    assert_eq!(
        run("latency --receive-on model -n 20 --to 2001:db8:1::9 --linger 60s")["samples"],
        20
    );
    assert_fails("pktgen --receive-on 0000:ff:1f.7", 2, "model for both");
}

#[test]
fn an_echo_that_sleeps_ends_at_its_duration() {
    assert_eq!(run("echo --sleep --queues 2 --duration 200ms")["violation_count"], 0);
    assert_fails("pktgen --kernel", 2, "--to");
    assert_fails("echo --kernel", 2, "--listen");
}
