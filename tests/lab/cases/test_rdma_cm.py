"""Our rdma_cm against Linux's: the same program must print the same on both."""

from pathlib import Path

import pytest

from lab import Lab, preload, veth
from lab.preload import End, Program, compiled, talk, two_hosts
from lab.rxe import Rxe

OPTIONS = f"-c 3 -C {preload.ROUNDS} -S 1000"
UDADDY = Program(
    "udaddy",
    OPTIONS,
    f"{OPTIONS} -s {{server}}",
    "data transfers complete(?s:.*)return status 0",
    True,
)


def transcripts(program: Path, server: End, client: End, source: str) -> list[list[str]]:
    """What each end prints. `source` is the client's second address."""
    serving = server.shell.start(f"{server.command(program)} server {server.ip}")
    serving.wait_for("listening")
    asked = client.shell.run(f"{client.command(program)} client {server.ip} {source}")
    return [(it.stdout + it.stderr).splitlines() for it in (serving.wait(), asked)]


def test_linux_and_our_library_do_the_same(lab: Lab) -> None:
    program = compiled(lab, "rdma_cm")
    rxe = Rxe(lab, "6.1", 1500)
    rxe.guest.run("ip address add 192.0.2.12/24 dev eth0")
    lab.host.run("ip address add 192.0.2.13/24 dev switch")
    linux = End(rxe.guest, "192.0.2.2", None)
    ours = End(lab.host, "192.0.2.3", "udp", is_told=False)
    talk(UDADDY, linux, ours)
    talk(UDADDY, ours, linux)

    expected = transcripts(program, linux, linux, "192.0.2.12")
    assert transcripts(program, ours, linux, "192.0.2.12") == expected
    assert transcripts(program, linux, ours, "192.0.2.13") == expected
    server, client = two_hosts(lab, "udp")
    client.shell.run("ip address add 192.0.2.12/24 dev eth0")
    client.is_told = False
    assert transcripts(program, server, client, "192.0.2.12") == expected


@pytest.mark.parametrize("device", ["udp", pytest.param("xdp:eth0", marks=pytest.mark.full)])
def test_udaddy_between_namespaces(lab: Lab, device: str) -> None:
    if device != "udp":
        veth.require_xdp()
    talk(UDADDY, *two_hosts(lab, device))


def test_udaddy_shares_an_address(lab: Lab) -> None:
    """What is not steered goes to the oldest process. That has the same port, in TCP's space."""
    end = End(lab.host, "127.0.0.1", "udp")
    oldest = lab.host.start(end.command("rping -s -a 127.0.0.1 -p 7174"))
    end.await_listener(oldest, preload.rping())
    talk(UDADDY, end, end)
    assert oldest.poll() is None
