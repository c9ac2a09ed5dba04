"""The programs besides `enara` that cases run: the examples, and the checks against the kernel."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

from lab.cache import WORKSPACE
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


@cache
def built_tests(package: str, name: str) -> Path:
    """The binary of one of a package's integration tests."""
    # A whole tests/run names the packages that it has already built together.
    packages = os.environ.get("ENARA_LAB_PACKAGES", f"--package={package}").split()
    target = [*packages, f"--test={name}"]
    lines = call("cargo", "test", *target, "--no-run", "--message-format=json", cwd=WORKSPACE)
    built = (json.loads(line) for line in lines.splitlines() if f"#{package}@" in line)
    return next(Path(it["executable"]) for it in built if it.get("profile", {}).get("test"))


def conformance(client: str, server: str, server_ip: str) -> str:
    """The command that runs the RDMA conformance suite between two devices."""
    suite = built_tests("enara-tests", "conformance")
    return f"ENARA_TEST_PAIR='{client} {server} {server_ip}' {suite} suite:: --test-threads=1"


def peer(lab: Lab, arguments: str) -> str:
    """The command that runs one of `peers`, in a namespace or a guest."""
    return f"python3 {shutil.copy(Path(__file__).with_name('peers.py'), lab.folder)} {arguments}"
