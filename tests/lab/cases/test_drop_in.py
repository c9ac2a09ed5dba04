"""Our libraries in place of rdma-core's: their names, versions and files."""

import json
import re
import sys
from pathlib import Path

import pytest

from lab import Lab, parts
from lab.debian import LIBRARIES
from lab.preload import End, compiled, two_hosts
from lab.shell import call

# Opens each library by name, and looks each function up by its version as NCCL does, and without.
LOOK_UP = """
import ctypes, json, sys
c = ctypes.CDLL(None)
c.dlvsym.restype = ctypes.c_void_p
for name, symbols in json.load(open(sys.argv[1])).items():
    library = ctypes.CDLL(name)
    for symbol, version in symbols:
        getattr(library, symbol)
        found = c.dlvsym(ctypes.c_void_p(library._handle), symbol.encode(), version.encode())
        assert found or "ibverbs" not in name and "rdmacm" not in name, (name, symbol)
        if symbol == "ibv_wc_status_str":
            print(ctypes.CFUNCTYPE(ctypes.c_char_p)(found)(5).decode())
print(*{line.split()[-1] for line in open("/proc/self/maps") if "verbs" in line or "mlx" in line})
"""


def exports(soname: str) -> list[list[str]]:
    """The public functions of one of Debian's libraries, each with its version."""
    path = parts.rdma_core() / "root" / LIBRARIES / soname
    symbols = (line.split()[2] for line in call("nm", "-D", "--defined-only", path).splitlines())
    return [it.split("@@") for it in symbols if "@@" in it and "PRIVATE" not in it]


def test_dlopen_finds_every_function_of_rdma_core(lab: Lab) -> None:
    names = [f"lib{name}.so{end}" for name in ("ibverbs", "rdmacm") for end in ("", ".1")]
    names += [f"lib{name}.so.1" for name in ("efa", "hns", "ionic", "mana", "mlx4", "mlx5")]
    wanted = {name: exports(name) for name in names}
    assert all(wanted.values())
    (lab.folder / "wanted.json").write_text(json.dumps(wanted))
    (lab.folder / "look_up.py").write_text(LOOK_UP)
    printed = lab.host.run(f"enara rdma run -- {sys.executable} look_up.py wanted.json").stdout
    *statuses, mapped = printed.splitlines()
    assert statuses == ["Work Request Flushed Error"] * 2
    assert all("/enara-verbs-" in path for path in mapped.split())
    for name in (name for name in names if name.endswith(".1")):
        folders = Path(mapped.split()[0]).parent, parts.rdma_core() / "root" / LIBRARIES
        ours, theirs = (call("readelf", "--version-info", it / name) for it in folders)
        pattern = r"Index: .* Name: (\S+)"
        assert set(re.findall(pattern, ours)) >= set(re.findall(pattern, theirs)) > {name}


def test_names_and_rates_are_rdma_cores(lab: Lab) -> None:
    program = compiled(lab, "names")
    assert lab.host.run(f"enara rdma run -- {program}").stdout == call(program)


def test_sysfs_shows_the_device(lab: Lab) -> None:
    host = two_hosts(lab, "udp")[0].shell
    script = """test -c /dev/infiniband/uverbs0 -a -w /dev/infiniband/uverbs0
        (cd /sys/class/infiniband; ls)
        port=/sys/class/infiniband/enara0/ports/1
        cat $port/gids/3 $port/gid_attrs/types/3 $port/gid_attrs/ndevs/3"""
    printed = host.run(f"enara rdma run -- sh -ec '{script}'").stdout.splitlines()
    assert printed == ["enara0", "0000:0000:0000:0000:0000:ffff:c000:0201", "RoCE v2", "eth0"]


@pytest.mark.parametrize(
    ("program", "complaint"),
    [("ibv_devices", "never opened the RDMA device"), ("ibv_devinfo", "and sent nothing by it")],
)
def test_a_program_that_leaves_the_device_unused_is_reported(
    lab: Lab, program: str, complaint: str
) -> None:
    result = lab.host.run(
        f"enara rdma run --expect-use -- {parts.rdma_core()}/bin/{program}", check=False
    )
    assert result.status == 1
    assert complaint in result.stderr


def test_ordinary_programs_behave_as_they_do_alone(lab: Lab) -> None:
    source, program = Path(parts.__file__).with_name("bystander.c"), lab.folder / "bystander"
    call("cc", source, "-shared", "-fPIC", "-DLIBRARY", "-o", f"{program}.so")
    call("cc", source, "-fsanitize=address", "-o", program)
    lab.host.run(f"ASAN_OPTIONS=detect_leaks=0 enara rdma run -- {program} {program}.so")


def test_memory_windows(lab: Lab) -> None:
    program = compiled(lab, "windows")
    for device in ("udp", "tcp"):
        lab.host.run(End(lab.host, "127.0.0.1", device).command(program))
