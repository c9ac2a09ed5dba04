"""The library's AF_XDP and TCP against the kernel's stack. The checks are in tests/kernel."""

import re

import pytest

from lab import Lab
from lab.cache import WORKSPACE
from lab.programs import kernel_checks
from lab.veth import LEAST_PRIVILEGE, require_xdp

# Read from the source, so that collecting the cases builds nothing.
CHECKS = re.findall(r"^ +(\w+::\w+),$", (WORKSPACE / "tests/kernel/main.rs").read_text(), re.M)
# A machine's own kernel may lack hints, or keep them from XDP programs.
IN_A_GUEST = "hints::a_native_port_has_the_drivers_hash"


def test_every_check_has_a_case(lab: Lab) -> None:
    assert lab.host.run(str(kernel_checks())).stdout.split() == CHECKS


@pytest.mark.parametrize("check", [check for check in CHECKS if check != IN_A_GUEST])
def test_check(lab: Lab, check: str) -> None:
    require_xdp()
    lab.host.run(f"{kernel_checks()} {check}")


@pytest.mark.full
def test_hints_on_the_newest_kernel(lab: Lab) -> None:
    program, guest = kernel_checks().name, lab.boot("newest")
    guest.run(f"modprobe veth; {LEAST_PRIVILEGE} {program} {IN_A_GUEST}")
    # The program with hints is another program, which this machine's kernel may never have run.
    guest.run(f"{program} xdp::a_poller_learns_of_a_removal_and_outlasts_a_link_that_goes_down")
    guest.run(f"{program} filter::only_the_listed_ports_are_taken")
