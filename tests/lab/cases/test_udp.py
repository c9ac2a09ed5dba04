"""RDMA through the kernel, between two hosts on a veth pair, with no flags but the device."""

import os
import shutil
from pathlib import Path
from signal import SIGINT, SIGKILL
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from lab import Lab, nft, parts, preload, veth
from lab.cache import UnavailableError
from lab.capture import Capture
from lab.preload import End, talk, two_hosts
from lab.rxe import UNPRIVILEGED
from lab.session import binaries
from lab.shell import Job, Shell, wait_until

SERVER, CLIENT = "192.0.2.1", "192.0.2.2"


def hosts(lab: Lab, ipv6: bool = False) -> tuple[Shell, Shell]:
    """The server's and the client's. Frames cross one at a time, as on a wire."""
    ends = two_hosts(lab, "udp", ipv6)
    for end in ends:
        end.shell.run("ethtool -K eth0 tso off tx-udp-segmentation off")
    return ends[0].shell, ends[1].shell


def serve(host: Shell, options: str) -> Job:
    server = host.start(f"enara rdma serve {options}")
    server.wait_for("listening")
    return server


def transfer(host: Shell, options: str) -> Any:
    line = f"enara rdma bw --size 300001 --count 10 --verify --timeout 60s --json {options}"
    report = host.run(line).json()
    assert report["bad_icrc"] == 0
    return report


def test_segments_have_the_right_icrc_and_marks_and_take_several_paths(lab: Lab) -> None:
    server, client = hosts(lab)
    serve(server, f"-d udp --listen {SERVER}")
    nft.run(
        client,
        """table inet count { chain leaving { type filter hook postrouting priority 0;
            udp dport 4791 meta priority 0:3 counter; udp dport 4791 counter; }; }""",
    )
    capture = Capture(lab, server)
    report = transfer(client, f"-d udp --to {SERVER} --dscp 26 --priority 3")
    fields = ["ip.dsfield.dscp", "ip.id", "udp.srcport", "ip.len", "_ws.malformed", "frame.number"]
    frames = capture.dissect(*fields, where="udp.dstport == 4791 && udp.srcport != 4791")
    assert {frame[0] for frame in frames if int(frame[3]) > 1000} == {"26"}
    assert max(int(frame[1], 16) for frame in frames) > 30
    assert len({frame[2] for frame in frames}) >= 16
    assert max(int(frame[3]) for frame in frames) in range(1470, 1501)
    assert [frame for frame in frames if frame[4]] == []
    assert lab.host.run(f"enara rdma decode {capture.file} --json").json()["bad_icrc"] == 0
    assert report["tx_zero_copy"] > 0
    marked, calls = nft.counters(client)
    assert marked > calls * 0.9
    assert calls < report["tx_packets"] / 2


@pytest.mark.parametrize(
    "narrow",
    [
        "ip link set eth0 mtu 1400",
        "ip route replace 192.0.2.0/24 dev eth0 mtu 1400",
        "ip link set eth0 mtu 9001",
    ],
)
def test_the_mtu_is_the_interfaces_or_the_routes(lab: Lab, narrow: str) -> None:
    server, client = hosts(lab)
    server.run(narrow)
    client.run(narrow)
    serve(server, f"-d udp --listen {SERVER}")
    capture = Capture(lab, server)
    for options in ("--op write", "--op read --standard", "--op send"):
        transfer(client, f"-d udp --to {SERVER} {options}")
    frames = capture.dissect("ip.len", "infiniband.bth.opcode", where="udp.dstport == 4791")
    mtu = int(narrow.split()[-1])
    assert max(int(frame[0]) for frame in frames) in range(mtu - 80, mtu + 1)
    assert str(0xD9) not in {frame[1] for frame in frames}, "a packet was fragmented"


@pytest.mark.parametrize(("device", "ipv6"), [("udp", False), ("udp", True), ("xdp:eth0", False)])
def test_a_switch_with_a_smaller_mtu_and_priority_tags(lab: Lab, device: str, ipv6: bool) -> None:
    """A bridge drops what its port cannot carry, and says nothing."""
    switch, server, client = lab.host, lab.namespace(), lab.namespace()
    switch.run("ip link add name switch up type bridge mcast_snooping 0")
    for number, host in enumerate((server, client), 1):
        veth.join(switch, f"port{number}", host)
        switch.run(f"ip link set port{number} master switch")
        host.run("ethtool -K eth0 tso off tx-udp-segmentation off")
        host.run(f"ip address add 192.0.2.{number}/24 dev eth0")
        host.run(f"ip address add 2001:db8::{number}/64 dev eth0 nodad")
    switch.run("ip link set port1 mtu 1300")
    address = "[2001:db8::1]" if ipv6 else SERVER
    serve(server, f"-d {device} --listen {address}:7471")
    capture = Capture(lab, switch, "port2")
    for operation in ("write", "read"):
        transfer(client, f"-d {device} --to {address}:7471 --op {operation} --dscp 10 --priority 5")
    fields = ["infiniband.bth.opcode", "ip.dsfield.dscp", "ipv6.tclass.dscp", "vlan.priority"]
    frames = capture.dissect(*fields, "frame.number", where="udp.dstport == 4791")
    marks = {(frame[1] + frame[2], frame[3]) for frame in frames if frame[0] == str(0xD9)}
    assert marks == {("10", "" if device == "udp" else "5")}


@pytest.mark.parametrize("mtu", [1000, 1400])
def test_a_router_that_reports_a_smaller_mtu(lab: Lab, mtu: int) -> None:
    """The sender's kernel then refuses long messages, and all that GSO has joined to them."""
    router, server, client = lab.host, lab.namespace(), lab.namespace()
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
    for net, host in (("192.0.2", server), ("198.51.100", client)):
        port = f"to{net[:3]}"
        veth.join(router, port, host)
        router.run(f"ip address add {net}.9/24 dev {port}")
        router.run(f"ip route replace {net}.0/24 dev {port} mtu lock {mtu}")
        host.run("ethtool -K eth0 tso off tx-udp-segmentation off")
        host.run(f"ip address add {net}.1/24 dev eth0; ip route add default via {net}.9")
    ends = (End(it, SERVER, "udp", is_told=False) for it in (server, client))
    talk(preload.pingpong("rc", "-m 1024"), *ends)
    serve(server, f"-d udp --listen {SERVER}")
    transfer(client, f"-d udp --to {SERVER}")


def test_gro_cannot_join_the_messages_that_end_a_killed_processs_connections(lab: Lab) -> None:
    server, client = hosts(lab)
    serve(client, f"-d udp --listen {CLIENT}")
    ends = End(server, SERVER, "udp"), End(client, CLIENT, "udp")
    options = "-R -F -q 8 -s 64 --run_infinitely -D 1"
    listener = server.start(ends[0].command(f"ib_write_bw {options}"))
    ends[0].await_listener(listener, preload.rping())
    victim = client.start(ends[1].command(f"ib_write_bw {options} {SERVER}"))
    victim.wait_for("#bytes")
    capture = Capture(lab, server)
    victim.stop(SIGKILL, check=False)
    where = f"ip.src == {CLIENT} && udp.srcport == 4791 && infiniband.mad.attributeid == 0x15"
    # dumpcap writes in blocks, and loses the last if it is stopped.
    reading = f"{parts.tshark()}/bin/tshark -r {capture.file} -Y '{where}' | wc -l"
    wait_until(lambda: int(server.run(reading).stdout) >= 8, "the DREQs")
    limits = [frame[0] for frame in capture.dissect("ip.ttl", where=where)]
    assert len(set(limits)) == len(limits) >= 8


def test_tcp_has_the_dscp(lab: Lab) -> None:
    server, client = hosts(lab)
    serve(server, f"-d tcp --listen {SERVER}")
    capture = Capture(lab, server)
    transfer(client, f"-d tcp --to {SERVER} --dscp 46")
    frames = capture.dissect("ip.dsfield.dscp", where=f"ip.src == {CLIENT} && tcp.len > 0")
    assert {frame[0] for frame in frames} == {"46"}


def test_verbs_programs_find_the_machines_addresses_and_get_multipath_by_hand(lab: Lab) -> None:
    server, client = hosts(lab)
    server.run("ip address add 198.51.100.1/24 dev eth0")
    details = server.run(End(server, SERVER, "udp", is_told=False).command("ibv_devinfo -v")).stdout
    assert f"GID[  0]:\t\t::ffff:{SERVER}, RoCE v2" in details
    assert "::ffff:198.51.100.1, RoCE v2" in details
    capture = Capture(lab, server)
    ends = End(server, SERVER, "udp", is_told=False), End(client, CLIENT, "udp", is_told=False)
    talk(preload.perftest("send", "bw", "--tclass 104"), *ends)
    talk(preload.perftest("send", "lat", "-c UD --tclass 104"), *ends)
    talk(preload.perftest("write", "bw", "-R --tos 104"), *ends)
    where = f"ip.src == {CLIENT} && udp.dstport == 4791 && ip.len > 1000"
    frames = capture.dissect("infiniband.bth.opcode", "ip.dsfield.dscp", where=where)
    assert {frame[1] for frame in frames} == {"26"}
    talk(preload.pingpong("rc"), *ends)


@pytest.mark.parametrize("count", [24, pytest.param(300, marks=pytest.mark.full)])
def test_many_processes_share_an_address_and_some_are_killed(lab: Lab, count: int) -> None:
    server, client = hosts(lab)
    server.run(
        f"""ulimit -S -n 256
        for port in $(seq 8000 {8000 + count - 1}); do
            {UNPRIVILEGED} enara rdma serve -d udp --listen {SERVER}:$port --duration 20m \\
                >log.$port 2>&1 &
            echo $! >pid.$port
        done
        for log in log.*; do until test -s $log; do sleep 0.1; done; grep listening $log; done"""
    )

    def call(host: Shell, ports: range) -> None:
        line = f"enara rdma lat -d udp --to {SERVER}:$port --count 3 --verify --timeout 60s"
        host.run(f"for port in {' '.join(map(str, ports))}; do {line}; done")

    call(client, range(8000, 8000 + count))
    steady = client.start(f"enara rdma lat -d udp --to {SERVER}:8001 --duration 20m --json")
    cut = client.start(f"enara rdma lat -d udp --to {SERVER}:8000 --duration 20m --timeout 20m")
    for port in (8000, 8001):
        server.run(f"until test $(grep -c connected log.{port}) = 2; do sleep 0.1; done")
    server.run(f"kill -{SIGKILL.value} $(cat pid.*[0234])")
    assert "disconnected" in cut.wait(check=False).stderr
    assert steady.stop(SIGINT).json()["interrupted"]
    call(server, range(8005, 8008))
    call(client, range(8009, 8000 + count, 10))
    serve(server, f"-d udp --listen {SERVER}:8000")
    call(server, range(8000, 8002))


def test_a_second_user_is_told_that_the_address_is_taken(lab: Lab) -> None:
    if os.geteuid() != 0:
        raise UnavailableError("only root can act as two users")
    serve(lab.host, "-d udp")
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        program = shutil.copy(binaries() / "enara", folder)
        other = f"setpriv --reuid=1000 --regid=1000 --clear-groups {program} rdma lat -d udp"
        refusal = lab.host.run(f"{other} --to 127.0.0.1", check=False).stderr
        assert "user 0 has it" in refusal
        assert "use another address" in refusal
        lab.host.run(f"{other} --to 127.0.0.1 --address 127.0.0.2/8 --count 3 --verify")
