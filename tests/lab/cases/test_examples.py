"""Each example against the kernel's own stack, on the model and on AF_XDP."""

import re
from pathlib import Path
from signal import SIGINT

import pytest

from lab import Lab
from lab.cache import require
from lab.capture import Capture
from lab.libenara import EXAMPLES, Library
from lab.programs import example, peer
from lab.shell import Job, wait_until
from lab.traffic import TRANSFER_BYTES, ping, transfer
from lab.veth import wire

pytestmark = pytest.mark.parametrize("carrier", ["model", "xdp"])


def certify(lab: Lab, authority: str) -> None:
    """Makes `authority`.pem, and with it a certificate and a key for venue.test."""
    require("openssl")
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    lab.host.run(
        f"""{new} -subj /CN={authority} -keyout {authority}.key -out {authority}.pem
        {new} -subj /CN=venue -keyout venue.key -out venue.pem \
            -CA {authority}.pem -CAkey {authority}.key \
            -addext subjectAltName=DNS:venue.test -addext basicConstraints=CA:FALSE"""
    )


def test_the_websocket_client_checks_its_server(lab: Lab, carrier: str) -> None:
    device, far = wire(lab, carrier)
    certify(lab, "untrusted")
    certify(lab, "trusted")
    far.run("ip address add 198.51.100.1/32 dev lo")
    server = far.start(peer(lab, "websocket venue.pem venue.key"))
    server.wait_for("listening")

    def run(roots: str, name: str, messages: list[str]) -> str:
        route = "--gateway 192.0.2.2 --connect 198.51.100.1"
        talk = " ".join(f"--send {it}" for it in messages) + f" --count {len(messages)}"
        client = f"{example('websocket')} {device} 192.0.2.1/24 wss://{name}/feed {route} {talk}"
        result = lab.host.run(f"SSL_CERT_DIR= SSL_CERT_FILE={roots}.pem {client}", check=False)
        return result.stderr if result.status else result.stdout

    assert run("trusted", "venue.test", ["buy", "x" * 20000]).split() == ["BUY", "X" * 20000]
    server.wait_for("close")
    assert server.output.count("pong") == 2
    assert "UnknownIssuer" in run("untrusted", "venue.test", ["secret"])
    assert "not valid for name" in run("trusted", "other.test", ["secret"])
    assert server.output.count("text") == 2


def test_the_feed_handler_reports_gaps(lab: Lab, carrier: str) -> None:
    device, far = wire(lab, carrier)
    handler = lab.host.start(f"{example('feed')} {device} 192.0.2.1/24 9000 --count 7")
    handler.wait_for("listening")
    far.run(peer(lab, "feed 192.0.2.1 9001 1000"))
    far.run(peer(lab, "feed 192.0.2.1 9000 10 11 15 16 13 16 18"))
    report = handler.wait().stdout
    assert re.findall(r"gap from (\d+) to (\d+).*Software", report) == [("12", "14"), ("17", "17")]
    assert "7 received, 4 skipped, 2 late or repeated" in report


@pytest.mark.parametrize(
    ("address", "group", "options", "field", "values"),
    [
        ("192.0.2.1/24", "239.1.1.1", "", "igmp.record_type", ["4", "3"]),
        ("192.0.2.1/24", "239.1.1.1", "--igmp-v2", "igmp.type", ["0x16", "0x17"]),
        ("2001:db8::1/64", "ff15::7", "", "icmpv6.mldr.mar.record_type", ["4", "3"]),
    ],
)
def test_the_feed_handler_joins_and_leaves_a_group(
    lab: Lab, carrier: str, address: str, group: str, options: str, field: str, values: list[str]
) -> None:
    device, far = wire(lab, carrier)
    name = "eth0" if carrier == "xdp" else device.split("=")[1]
    far.run(f"ip address add 2001:db8::2/64 dev {name} nodad; ip route add 239.0.0.0/8 dev {name}")
    capture = Capture(lab, far, name)
    arguments = f"{device} {address} 9000 --group {group} {options} --count 2"
    handler = lab.host.start(f"{example('feed')} {arguments}")
    handler.wait_for("listening")
    far.await_carrier(name)
    far.run(peer(lab, f"feed {group} 9000 1 2"))
    assert "2 received" in handler.wait().stdout

    about = f"icmpv6.mldr.mar.multicast_address == {group}" if ":" in group else "igmp"

    def reports() -> list[str]:
        where = f"{about} && !_ws.malformed && !(_ws.expert.severity >= warning)"
        return [it for [it] in lab.dissect(capture.file, field, where=where)]

    wait_until(lambda: values[-1] in reports(), "the capture to have the leave")
    assert list(dict.fromkeys(reports())) == values


def check_routing(lab: Lab, carrier: str, program: Path) -> Job:
    device, left = wire(lab, carrier)
    second, right = wire(lab, "xdp", "198.51.100")
    left.run("ip route add default via 192.0.2.1")
    right.run("ip route add default via 198.51.100.1")
    router = lab.host.start(f"{program} {device} 192.0.2.1/24 {second} 198.51.100.1/24")
    router.wait_for("listening")
    ping(left, "192.0.2.1")
    ping(left, "198.51.100.2", size=1472)
    assert "ttl=63" in right.run("ping -c1 -w60 192.0.2.2").stdout
    transfer(lab, left, right, "198.51.100.2")
    for shell in (left, right):
        names, values = shell.run("grep ^Ip: /proc/net/snmp").stdout.splitlines()
        assert values.split()[names.split().index("InHdrErrors")] == "0"
    return router


def test_the_forwarder_routes_between_two_subnets(lab: Lab, carrier: str) -> None:
    check_routing(lab, carrier, example("forward"))


def test_the_c_forwarder_does_too(lab: Lab, libenara: Library, carrier: str) -> None:
    router = check_routing(lab, carrier, libenara.build(EXAMPLES / "forward.c", lab.folder))
    left, right = map(int, re.findall(r"forwarded (\d+)", router.stop(SIGINT).stdout))
    assert left > TRANSFER_BYTES // 1500
    assert right > 5


def test_the_c_echo_answers_in_both_families(lab: Lab, libenara: Library, carrier: str) -> None:
    device, far = wire(lab, carrier)
    interface = "eth0" if carrier == "xdp" else device.partition("=")[2]
    far.run(f"ip address add 2001:db8::2/64 dev {interface} nodad")
    program = libenara.build(EXAMPLES / "echo.c", lab.folder)
    echo = lab.host.start(f"{program} -t 0 {device} 192.0.2.1/24,2001:db8::1/64")
    echo.wait_for("listening")
    for address in ("192.0.2.1", "2001:db8::1"):
        ping(far, address)
        far.run(peer(lab, f"udp_client {address} 9000 0 100 1452"))
    assert int(echo.stop(SIGINT).stdout.split()[-1]) >= 16


def test_the_c_tcp_echo_serves_many_clients(lab: Lab, libenara: Library, carrier: str) -> None:
    device, far = wire(lab, carrier)
    program = libenara.build(EXAMPLES / "tcp_echo.c", lab.folder)
    echo = lab.host.start(f"{program} {device} 192.0.2.1/24")
    echo.wait_for("listening")
    far.run(peer(lab, "tcp_client 192.0.2.1 7 0 1 1460 100000 3000000"))
    result = echo.stop(SIGINT)
    assert (result.stdout.splitlines()[-1], result.stderr) == ("served 5", "")


def test_the_tokio_task_is_woken_by_its_queue(lab: Lab, carrier: str) -> None:
    device, far = wire(lab, carrier)
    task = lab.host.start(f"{example('tokio')} {device} 192.0.2.1/24 --count 3")
    task.wait_for("listening")
    ping(far, "192.0.2.1", count=20)
    far.run(peer(lab, "udp_client 192.0.2.1 9000 0 100 1472"))
    # A task that never slept would count every poll, and one that was never woken would count none.
    assert 0 < int(task.wait().stdout.split()[-2]) < 1000


def test_hyper_serves_pythons_client(lab: Lab, carrier: str) -> None:
    device, far = wire(lab, carrier)
    server = lab.host.start(f"{example('hyper')} {device} 192.0.2.1/24 --count 8")
    server.wait_for("listening")
    far.run(peer(lab, "http_client 192.0.2.1 8080 8"))
    assert server.wait().stderr == ""
