"""`enara tcp`, with our stack at one end and the kernel's at the other."""

import pytest

from lab import Lab, Namespace
from lab.programs import peer
from lab.shell import Job, Shell
from lab.veth import wire

pytestmark = pytest.mark.parametrize("carrier", ["model", "xdp"])

RUNS = {"bw": 100_001, "bw --verify": 100_001, "lat --verify": 200}


def port(lab: Lab, carrier: str) -> tuple[str, Namespace]:
    """The flags of our end, and the kernel's namespace. Both have both families."""
    device, far = wire(lab, carrier)
    interface = "eth0" if carrier == "xdp" else device.partition("=")[2]
    far.run(f"ip address add 2001:db8::2/64 dev {interface} nodad")
    return f"-d {device} --address 192.0.2.1/24,2001:db8::1/64", far


def serve(shell: Shell, flags: str) -> Job:
    server = shell.start(f"enara tcp serve {flags} --duration 3m --timeout 1h --json")
    server.wait_for("listening")
    return server


def measure(shell: Shell, flags: str, carrier: str) -> None:
    for run, size in RUNS.items():
        report = shell.run(f"enara tcp {run} {flags} -s {size} -n 10 --timeout 1m --json").json()
        said = report["carrier"], report["bytes"], report["verified"]
        assert said == (carrier, 10 * size, "verify" in run)


def test_our_client_measures_the_kernels_server(lab: Lab, carrier: str) -> None:
    flags, far = port(lab, carrier)
    server = serve(far, "--kernel --listen ::")
    for address in ("192.0.2.2", "2001:db8::2"):
        measure(lab.host, f"{flags} --to {address}", carrier)
    server.wait_for(" left", times=2 * len(RUNS))
    assert server.stop().json()["clients"] == 2 * len(RUNS)


def test_our_server_serves_the_kernel_past_a_deaf_client(lab: Lab, carrier: str) -> None:
    flags, far = port(lab, carrier)
    server = serve(lab.host, f"{flags} --window 64KiB")
    far.start(peer(lab, "deaf_client 192.0.2.1")).wait_for("blocked")
    for address in ("192.0.2.1", "2001:db8::1"):
        measure(far, f"--kernel --to {address}", "kernel")
    server.wait_for(" left", times=2 * len(RUNS))
    # The deaf client's echoes can never be delivered, and a stack that is dropped would wait.
    report = server.stop().json()
    assert report["clients"] == report["stack"]["passive_opens"] == 1 + 2 * len(RUNS)
    assert report["stack"]["bytes_lost"] > 0


def test_a_server_on_one_address_serves_no_other(lab: Lab, carrier: str) -> None:
    flags, far = port(lab, carrier)
    server = serve(lab.host, f"{flags} --listen 192.0.2.1:9000")
    client = "enara tcp lat --kernel -n 1 --timeout 1m --to"
    assert "was reset" in far.run(f"{client} [2001:db8::1]:9000", check=False).stderr
    far.run(f"{client} 192.0.2.1:9000")
    assert server.stop().json()["clients"] == 1
