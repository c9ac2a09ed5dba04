"""pktgen, echo and latency, checked by tshark and by the kernel's own stack."""

from collections import Counter

import pytest

from lab import PROFILES, Lab, parts, veth
from lab.programs import peer

GOOD = "1"
COMPLAINTS = "_ws.malformed || _ws.expert.severity >= warning"


def add_wire(lab: Lab) -> None:
    lab.host.add_tap("tap0", "192.0.2.2/24", mtu=9001)
    lab.host.run("ip address add 2001:db8::2/64 dev tap0 nodad")


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(("to", "smallest"), [("192.0.2.2", 64), ("2001:db8::2", 82)])
def test_tshark_accepts_what_pktgen_sends(lab: Lab, profile: str, to: str, smallest: int) -> None:
    capture = lab.folder / "sent.pcap"
    load = f"--to {to} --count 1200 --size imix --flows 50 --queues 2"
    lab.host.run(f"enara pktgen -d model:{profile} {load} --capture {capture}")
    fields = ("frame.len", "udp.checksum.status", "ip.checksum.status")
    frames = lab.dissect(capture, *fields, where=f"!({COMPLAINTS})")
    header = "" if ":" in to else GOOD
    assert Counter(map(tuple, frames)) == {
        (str(size - 4), GOOD, header): count
        for size, count in [(smallest, 700), (594, 400), (1518, 100)]
    }


@pytest.mark.parametrize("profile", PROFILES)
def test_the_kernel_pings_echo_and_gets_udp_back(lab: Lab, profile: str) -> None:
    add_wire(lab)
    echo = lab.host.start(f"enara echo -d model:{profile},tap=tap0 --mtu 9001 --queues 2 --json")
    echo.wait_for("listening")
    lab.host.await_carrier("tap0")
    for address, port in (("192.0.2.1", 1000), ("2001:db8::1", 65535)):
        for size in (56, 8001):
            assert "wrong data" not in lab.host.run(f"ping -c1 -w60 -s{size} {address}").stdout
        lab.host.run(peer(lab, f"udp_client {address} {port} 0 1 18 1400 8900"))
    assert echo.stop().json()["datagrams"] == 10


@pytest.mark.parametrize("to", ["192.0.2.2", "[2001:db8::2]", "198.51.100.1"])
def test_latency_finds_the_kernel_on_the_link_or_as_a_gateway(lab: Lab, to: str) -> None:
    add_wire(lab)
    lab.host.run("ip address add 198.51.100.1/32 dev lo")
    lab.host.start(peer(lab, f"udp_server {to.strip('[]')} 7000")).wait_for("listening")
    load = f"--to '{to}:7000' --count 50 --rate 1k --linger 60s --timeout 60s --json"
    for carrier in ("-d model,tap=tap0", "--kernel"):
        result = lab.host.run(f"enara latency {carrier} {load}").json()
        assert (result["samples"], result["lost"]) == (50, 0)


def test_pktgen_warns_when_nothing_comes_back(lab: Lab) -> None:
    add_wire(lab)
    load = "--to 192.0.2.2:9 --count 5 --timeout 60s"
    assert "sent nothing back" in lab.host.run(f"enara pktgen -d model,tap=tap0 {load}").stderr


@pytest.mark.parametrize("kind", ["pcapng", "nsecpcap"])
def test_tshark_accepts_a_readdressed_replay_of_its_own_file(lab: Lab, kind: str) -> None:
    first, saved, sent = (lab.folder / name for name in ("first.pcap", "saved.gz", "sent.pcap"))
    lab.host.run(f"enara pktgen --count 120 --size imix --capture {first}")
    lab.host.run(f"{parts.tshark()}/bin/tshark -r {first} -F {kind} -w - | gzip >{saved}")
    lab.host.run(f"enara pktgen --replay {saved} --to 192.0.2.77:19 --capture {sent}")
    fields = ("ip.dst", "udp.dstport", "ip.checksum.status", "udp.checksum.status")
    assert lab.dissect(sent, *fields) == [["192.0.2.77", "19", GOOD, GOOD]] * 120


@pytest.mark.parametrize("stream", ["to=192.0.2.1", "to=192.0.2.1,vlan=7", "to=2001:db8::1,vlan=7"])
def test_echo_returns_tagged_frames_and_a_sink_says_what_it_got(lab: Lab, stream: str) -> None:
    ours, far = lab.host, lab.namespace()
    veth.join(ours, "eth0", far)
    addresses = "-d xdp:eth0 --address 192.0.2.{0}/24,2001:db8::{0}/64 --json"
    pktgen = f"enara pktgen {addresses.format(2)} --stream {stream},count=50,rate=1k --timeout 60s"
    for echo_flag, flag, received in (("--sleep", "--linger 60s", 50), ("--sink", "--one-way", 0)):
        echo = far.start(f"enara echo {addresses.format(1)} {echo_flag}")
        echo.wait_for("listening")
        result = ours.run(f"{pktgen} {flag}").json()
        assert (result["delivered"], result["received"]) == (50, received)
        assert echo.stop().json()["datagrams"] == 50


def test_a_member_of_a_group_says_what_it_got(lab: Lab) -> None:
    ours, far = lab.host, lab.namespace()
    veth.join(ours, "eth0", far)
    echo = far.start("enara echo -d xdp:eth0 --address 192.0.2.1/24 --group 239.1.1.1 --json")
    echo.wait_for("listening")
    load = "--to 239.1.1.1 --count 50 --rate 1k --one-way --json"
    result = ours.run(f"enara pktgen -d xdp:eth0 --address 192.0.2.2/24 {load}").json()
    assert result["delivered"] == echo.stop().json()["datagrams"] == 50


def test_a_second_interface_receives_in_place_of_the_peer(lab: Lab) -> None:
    veth.require_xdp()
    lab.host.run("ip link add near type veth peer name far")
    lab.host.run("ip link set near up && ip link set far up")
    ports = "-d xdp:near --address 192.0.2.1/24 --receive-on xdp:far --to 192.0.2.2"
    result = lab.host.run(f"enara pktgen {ports} -n 50 --rate 1k --linger 60s --json").json()
    assert (result["received"], result["receiver"]["carrier"]) == (50, "xdp")
