"""Unmodified verbs programs on our preloaded library."""

import gzip
import json
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from lab import Lab, preload, veth
from lab.preload import VERBS, End, Program, compiled, talk, two_hosts
from lab.rxe import Rxe

HERE = Path(preload.__file__).parent
MODEL = "model,tap=tap0"

PINGPONGS = [preload.pingpong(kind) for kind in ("rc", "uc", "ud", "srq")]
PERFTEST = [preload.perftest(*it) for it in product(VERBS, ("lat", "bw"), ("", "-R"))]
MANAGED = [preload.rping(), preload.ucmatose(), preload.synchronous()]
VARIANTS = [
    preload.pingpong("rc", "--events --new_send"),
    preload.pingpong("rc", "--mtu 4096"),
    preload.pingpong("ud", "--events"),
    preload.rping("-q"),
    preload.ucmatose("-m"),
    preload.perftest("send", "bw", "--use-srq"),
    preload.perftest("send", "lat", "-c UD"),
    preload.perftest("send", "lat", "-e -R"),
    preload.perftest("write", "bw", "-c UC"),
    preload.perftest("atomic", "bw", "-A CMP_AND_SWAP"),
]


def test_the_device_is_listed_and_active(lab: Lab) -> None:
    end = End(lab.host, "127.0.0.7", "udp")
    assert "enara0" in lab.host.run(end.command("ibv_devices")).stdout
    details = lab.host.run(end.command("ibv_devinfo -v")).stdout
    for fact in ("PORT_ACTIVE", "Ethernet", "::ffff:127.0.0.7, RoCE v2"):
        assert fact in details
    elsewhere = lab.host.run(End(lab.host, "192.0.2.9", "udp").command("ibv_devinfo"), check=False)
    assert "PORT_ACTIVE" not in elsewhere.stdout
    assert "give an address that `ip address` lists" in elsewhere.stderr


def test_the_promises_of_the_manuals(lab: Lab) -> None:
    program = compiled(lab, "contracts")
    for device in ("udp", "tcp"):
        lab.host.run(End(lab.host, "127.0.0.1", device).command(program))


def test_their_promises_across_shards(lab: Lab) -> None:
    lab.host.run(End(lab.host, "127.0.0.1", "udp", is_told=False).command(compiled(lab, "shards")))


@pytest.mark.parametrize("device", ["udp", "tcp"])
def test_their_promises_between_processes(lab: Lab, device: str) -> None:
    command = End(lab.host, "127.0.0.1", device).command(compiled(lab, "processes"))
    lab.host.run(f"{command} {device}")


def test_a_sample_between_namespaces(lab: Lab) -> None:
    server, client = two_hosts(lab, "udp")
    sample = [preload.perftest("write", "lat", "-R"), preload.perftest("send", "bw")]
    for program in [*PINGPONGS, *MANAGED, *sample, preload.libfabric("msg")]:
        talk(program, server, client)
    server.device = client.device = "tcp"
    talk(preload.rping(), server, client)


@pytest.mark.full
@pytest.mark.parametrize("device", ["udp", "tcp", "xdp:eth0"])
def test_every_program_between_namespaces(lab: Lab, device: str) -> None:
    programs = [*PINGPONGS, *MANAGED, *PERFTEST]
    if device == "xdp:eth0":
        veth.require_xdp()
        programs = [*PINGPONGS, *MANAGED, *PERFTEST[::3]]
    else:
        programs += [*VARIANTS, preload.libfabric("msg"), preload.libfabric("rdm")]
    server, client = two_hosts(lab, device)
    for program in programs:
        if program.needs_manager or device != "tcp":
            talk(program, server, client)


@pytest.mark.full
def test_a_program_may_choose_the_second_gid(lab: Lab) -> None:
    veth.require_xdp()
    server, client = two_hosts(lab, "xdp:eth0")
    client.shell.run("ip address add 192.0.2.9/24 dev eth0")
    client.device, client.gid = "xdp:eth0,address=192.0.2.9/24", 1
    talk(preload.pingpong("rc"), server, client)


@pytest.mark.full
def test_ipv6(lab: Lab) -> None:
    server, client = two_hosts(lab, "udp", ipv6=True)
    talk(preload.rping(), server, client)
    talk(preload.perftest("send", "lat", "-c UD --ipv6-addr --ipv6"), server, client)


def against_rxe(lab: Lab, programs: list[Program], shift: int) -> None:
    """Our end is the server and the client in turn."""
    rxe = Rxe(lab, "6.1", 1500)
    ours = End(lab.host, "192.0.2.3", "udp")
    theirs = End(rxe.guest, "192.0.2.2", None, rxe.gid("192.0.2.2"))
    for nth, program in enumerate(programs, shift):
        talk(program, *((ours, theirs) if nth.bit_count() % 2 else (theirs, ours)))


def test_a_sample_against_rxe(lab: Lab) -> None:
    against_rxe(lab, [preload.pingpong("rc"), preload.rping(), preload.perftest("read", "bw")], 0)


@pytest.mark.full
def test_every_program_against_rxe(lab: Lab) -> None:
    against_rxe(lab, [*PERFTEST, *PINGPONGS, *MANAGED, preload.ucmatose()], 0)


def run_pyverbs(lab: Lab, end: End, modules: str, links: object) -> dict[str, list[str]]:
    """Each of rdma-core's tests in `modules`, with its verdict and the reason."""
    folder = lab.folder / "pyverbs"
    (folder / "tests").mkdir(parents=True)
    for path in (end.tools / "root/usr/share/doc/rdma-core/tests").glob("*.py*"):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (folder / "tests" / path.name.removesuffix(".gz")).write_bytes(text)
    # They ask iproute2 for the device's interface, and the kernel does not know the device.
    (folder / "rdma").write_text(f"#!/bin/sh\necho '{json.dumps(links)}'\n")
    (folder / "rdma").chmod(0o755)
    runner = shutil.copy(HERE / "pyverbs_runner.py", folder)
    command = end.command(f"pyverbs {runner} '{modules}'")
    end.shell.run(f"cd {folder}; PATH={folder}:$PATH; {command}")
    verdicts: dict[str, list[str]] = json.loads((folder / "verdicts.json").read_text())
    print(Counter(verdict for verdict, _ in verdicts.values()))
    return verdicts


def check_pyverbs(verdicts: dict[str, list[str]], least: int) -> None:
    assert {name: why for name, (verdict, why) in verdicts.items() if verdict == "failed"} == {}
    assert sum(verdict == "passed" for verdict, _ in verdicts.values()) >= least


def test_the_python_tests_of_rdma_core(lab: Lab) -> None:
    check_pyverbs(run_pyverbs(lab, End(lab.host, "127.0.0.1", "udp"), "", []), 106)


@pytest.mark.full
@pytest.mark.parametrize("device", ["udp", "tcp"])
def test_its_tests_of_the_connection_manager(lab: Lab, device: str) -> None:
    links = [{"ifname": "enara0", "port": 1, "netdev": "eth0"}]
    verdicts = run_pyverbs(lab, two_hosts(lab, device)[0], "rdmacm", links)
    if device == "tcp":
        # It assumes that a write's completion means delivery, which iWARP does not guarantee.
        del verdicts["test_rdmacm_async_write"]
    check_pyverbs(verdicts, 8 if device == "udp" else 5)


def test_the_library_on_a_model(lab: Lab) -> None:
    lab.host.add_tap("tap0", "192.0.2.2/24")
    talk(preload.rping(), End(lab.host, "192.0.2.2", "udp"), End(lab.host, "192.0.2.1", MODEL))


@pytest.mark.full
def test_the_library_through_vfio(lab: Lab) -> None:
    lab.host.add_tap("tap0", "192.0.2.2/24")
    model = lab.model("nitro-v4", "--strict --tap tap0")
    guest = lab.boot("6.1", [model], iommu=True)
    [device] = guest.devices
    guest.run(f"enara bind {device} --hugepages 128")
    talk(preload.rping(), End(lab.host, "192.0.2.2", "udp"), End(guest, "192.0.2.1", device))
    model.stop()
