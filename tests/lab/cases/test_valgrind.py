"""The C libraries under Valgrind. This is part of the stage `valgrind`, and not of `lab`."""

import re
from pathlib import Path

from lab import Lab, parts, preload
from lab.libenara import CHECKS, EXAMPLES, Library
from lab.programs import peer
from lab.session import binaries
from lab.shell import call
from lab.veth import wire

VALGRIND = (
    f"valgrind --quiet --fair-sched=yes --error-exitcode=1 --suppressions={CHECKS}/valgrind.supp"
)


def test_a_c_program_makes_no_bad_access(lab: Lab) -> None:
    # Valgrind needs the symbols of the loader, which it has only for the host's. So the program
    # takes rdma-core's headers alone, and links to our library in place of rdma-core's.
    program, source = lab.folder / "contracts", Path(preload.__file__).parent / "contracts.c"
    headers = ["-idirafter", str(parts.rdma_core() / "root/usr/include")]
    call("cc", "-O1", "-g", *headers, source, binaries() / "libenara_verbs.so", "-o", program)
    for device in ("udp", "tcp"):
        lab.host.run(f"ENARA_DEVICE={device},address=127.0.0.1 {VALGRIND} {program}")


def test_libenara_makes_no_bad_access_and_leaks_nothing(lab: Lab, libenara: Library) -> None:
    for source, arguments in [
        (CHECKS / "enara_calls.c", ""),
        (CHECKS / "enara_misuse.c", ""),
        (EXAMPLES / "echo.c", "-t 1 -p 192.0.2.2 model 192.0.2.1/24"),
    ]:
        program = libenara.build(source, lab.folder, "-O1", "-DDEBUG_LIBRARY")
        lab.host.run(f"{VALGRIND} --leak-check=full {program} {arguments}")


def test_its_tcp_calls_do_not_either(lab: Lab, libenara: Library) -> None:
    device, far = wire(lab, "model")
    far.start(peer(lab, "tcp_server 7")).wait_for("listening")
    program = libenara.build(CHECKS / "enara_tcp.c", lab.folder, "-O1")
    lab.host.run(f"{VALGRIND} --leak-check=full {program} {device}")


def test_a_c_programs_use_of_a_freed_packet_is_seen(lab: Lab, libenara: Library) -> None:
    program = libenara.build(CHECKS / "enara_misuse.c", lab.folder)
    result = lab.host.run(f"{VALGRIND} {program} planted", check=False)
    assert result.status == 1
    assert re.search(r"Invalid write of size 1\n.*write_after_free", result.stderr), result
