"""The programs besides `enara` that cases run: the examples, and the checks against the kernel."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

from lab.cache import TARGET, WORKSPACE
from lab.session import Lab, binaries
from lab.shell import call


@cache
def _built() -> Path:
    if not os.environ.get("ENARA_LAB_BINARIES"):
        packages = ["--package=enara-examples", "--package=enara-kernel-checks"]
        call("cargo", "build", *packages, "--all-features", "--bins", "--examples", cwd=WORKSPACE)
    return binaries()


def example(name: str) -> Path:
    return _built() / "examples" / name


def kernel_checks() -> Path:
    return _built() / "kernel-checks"


def packetdrill() -> Path:
    return _built() / "packetdrill"


def _packages(package: str) -> list[str]:
    """A whole tests/run names the packages that it has already built together."""
    return os.environ.get("ENARA_LAB_PACKAGES", f"--package={package}").split()


@cache
def built_tests(package: str, name: str) -> Path:
    """The binary of one of a package's integration tests."""
    target = [*_packages(package), f"--test={name}"]
    lines = call("cargo", "test", *target, "--no-run", "--message-format=json", cwd=WORKSPACE)
    built = (json.loads(line) for line in lines.splitlines() if f"#{package}@" in line)
    return next(Path(it["executable"]) for it in built if it.get("profile", {}).get("test"))


def conformance(client: str, server: str, server_ip: str) -> str:
    """The command that runs the RDMA conformance suite between two devices."""
    return _suite(built_tests("enara-tests", "conformance"), client, server, server_ip)


def rpc_suite(client: str, server: str, server_ip: str) -> str:
    """The same for the tests of RPC, which leave their soaks to `cargo test`."""
    return f"env -u ENARA_FULL {_suite(built_tests('enara-rpc', 'rpc'), client, server, server_ip)}"


def rpc_example(name: str) -> Path:
    call("cargo", "build", *_packages("enara-rpc"), f"--example={name}", cwd=WORKSPACE)
    return TARGET / "debug/examples" / name


def grpc_example() -> Path:
    call("cargo", "build", *_packages("enara-stream"), "--example=grpc", cwd=WORKSPACE)
    return TARGET / "debug/examples/grpc"


def _suite(suite: Path, client: str, server: str, server_ip: str) -> str:
    return f"ENARA_TEST_PAIR='{client} {server} {server_ip}' {suite} suite:: --test-threads=1"


def peer(lab: Lab, arguments: str) -> str:
    """The command that runs one of `peers`, in a namespace or a guest."""
    return f"python3 {shutil.copy(Path(__file__).with_name('peers.py'), lab.folder)} {arguments}"
