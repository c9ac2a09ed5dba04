"""Our RoCE against Linux's. rxe drops a packet with a wrong ICRC, so each run checks ours too."""

from itertools import product
from typing import get_args

import pytest

from lab import Kernel, Lab
from lab.rxe import DeviceKind, Program, Rxe, Talk

DEVICE_KINDS: tuple[DeviceKind, ...] = get_args(DeviceKind)
PROGRAMS: tuple[Program, ...] = get_args(Program)
RELIABLE: tuple[Program, ...] = ("rping", "rc", "operations")
ROLES = (False, True)

# All of RC up to the atomics, a send with invalidate, the parts of a UC send, and UD's send.
OPCODES = {*range(21), 23, 32, 33, 34, 100}
# REQ, REP, RTU, DREQ and DREP.
MANAGEMENT = {0x10, 0x13, 0x14, 0x15, 0x16}


def spread(programs: tuple[Program, ...], shift: int, rounds: int) -> list[Talk]:
    """Each program in each role. Over six shifts, each meets every device on both families."""
    return [
        Talk(program, DEVICE_KINDS[nth % 3], we_serve, nth // 3 % 2 == 1, rounds)
        for nth, (program, we_serve) in enumerate(product(programs, ROLES), shift)
    ]


def check_loss(rxe: Rxe, talks: list[Talk]) -> None:
    rxe.lose_one_percent()
    reports = [rxe.talk(talk) for talk in talks]
    from_guest, to_guest = rxe.losses()
    assert from_guest > 0
    assert to_guest > 0
    assert sum(report["retransmits"] for report in reports) > 0
    assert sum(report["out_of_sequence"] for report in reports) > 0


def check_keep_alives(rxe: Rxe) -> None:
    for we_serve in ROLES:
        before = rxe.answered_probes()
        rxe.talk(Talk("rping", "udp", we_serve, idle=4))
        assert rxe.answered_probes() > before, we_serve


def check_gso_and_offers(rxe: Rxe) -> None:
    """A segment whose ICRC rxe refused would leave a gap. An offer counts as a duplicate."""
    names = ("out_of_seq_request", "duplicate_request")
    before = [rxe.counter(name) for name in names]
    rxe.talk(Talk("rc", "udp", we_serve=False))
    gaps, duplicates = (rxe.counter(name) - old for name, old in zip(names, before, strict=True))
    assert gaps == 0
    assert duplicates > 0


def check_dissection(rxe: Rxe) -> None:
    fields = ["infiniband.bth.opcode", "infiniband.mad.attributeid", "ip.checksum.status"]
    frames = rxe.dissect_ours(*fields, "_ws.malformed", "ip.id", "frame.number")
    assert [frame for frame in frames if not frame[0] or frame[2] == "0" or frame[3]] == []
    assert any(int(frame[4] or "0", 16) > 0 for frame in frames), "GSO was not used"
    assert {int(frame[0]) for frame in frames} >= OPCODES
    assert {int(frame[1], 16) for frame in frames if frame[1]} >= MANAGEMENT


def test_a_sample_of_everything(lab: Lab) -> None:
    rxe = Rxe(lab, "6.1", 1500)
    for talk in spread(PROGRAMS, 0, 12):
        rxe.talk(talk)
    check_gso_and_offers(rxe)
    check_keep_alives(rxe)
    check_loss(rxe, spread(RELIABLE, 1, 24))
    check_dissection(rxe)


@pytest.mark.full
@pytest.mark.parametrize(("kernel", "mtu"), [("6.1", 9000), ("newest", 1500)])
def test_every_program_on_every_device(lab: Lab, kernel: Kernel, mtu: int) -> None:
    rxe = Rxe(lab, kernel, mtu)
    for shift in (1, 2, 3):
        for talk in spread(PROGRAMS, shift, 12):
            rxe.talk(talk)
    check_gso_and_offers(rxe)
    check_keep_alives(rxe)
    check_loss(rxe, spread(RELIABLE, 3, 24 if mtu == 1500 else 60))  # As many packets.
    check_dissection(rxe)
