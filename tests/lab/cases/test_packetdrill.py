"""Linux's packetdrill scripts. The interpreter is in tests/kernel/packetdrill."""

import os

import pytest

from lab import Lab, UnavailableError, parts
from lab.programs import packetdrill

pytestmark = pytest.mark.full


def test_linux_passes_its_own_scripts(lab: Lab) -> None:
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise UnavailableError("this user may not open /dev/net/tun")
    lab.host.run(f"{packetdrill()} linux {parts.packetdrill_scripts()}", timeout=600)


def test_our_tcp_passes_each_script_or_differs_as_listed(lab: Lab) -> None:
    lab.host.run(f"{packetdrill()} ours {parts.packetdrill_scripts()}")
