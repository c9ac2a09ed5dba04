"""The library's AF_XDP and TCP against the kernel's stack. The checks are in tests/kernel."""

import re

import pytest

from lab import Lab
from lab.cache import WORKSPACE
from lab.programs import kernel_checks
from lab.veth import require_xdp

# Read from the source, so that collecting the cases builds nothing.
CHECKS = re.findall(r"^ +(\w+::\w+),$", (WORKSPACE / "tests/kernel/main.rs").read_text(), re.M)


def test_every_check_has_a_case(lab: Lab) -> None:
    assert lab.host.run(str(kernel_checks())).stdout.split() == CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_check(lab: Lab, check: str) -> None:
    require_xdp()
    lab.host.run(f"{kernel_checks()} {check}")
