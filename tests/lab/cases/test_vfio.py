"""Our driver on a strict model, through the kernel's own vfio-pci and uio_pci_generic."""

from signal import SIGKILL
from typing import Any

import pytest

from lab import KERNELS, Guest, Kernel, Lab, Model
from lab.cases.instance import refusal

PEER = "--address 192.0.2.1/24 --to 192.0.2.2:9000"
AS_USER = "setpriv --reuid=1000 --regid=1000 --clear-groups"


def pktgen(guest: Guest, prefix: str = "") -> Any:
    load = "--count 500 --rate 2000 --linger 60s"
    report = guest.run(f"{prefix} enara pktgen --json -d {guest.devices[0]} {PEER} {load}").json()
    assert (report["sent"], report["received"], report["resets"]) == (500, 500, 0)
    return report


def check_selftest(guest: Guest, *skipped: str) -> None:
    """It covers a reset, a resize and a sleep on MSI-X under traffic."""
    command = f"enara selftest --json -d {guest.devices[0]} --report /tmp/report.json"
    checks = guest.run(f"{command} {PEER} --mtu 9001", timeout=600).json()["checks"]
    others = {check["name"]: check["status"] for check in checks if check["status"] != "passed"}
    assert others == dict.fromkeys(skipped, "skipped"), checks
    assert sum(check["name"].endswith("-under-traffic") for check in checks) == 3


def pinned_pages(guest: Guest) -> int:
    counts = dict(line.split() for line in guest.run("cat /proc/vmstat").stdout.splitlines())
    return int(counts["nr_foll_pin_acquired"]) - int(counts["nr_foll_pin_released"])


def is_bus_master(guest: Guest) -> bool:
    command = guest.run(f"od -An -tu1 -j4 -N1 /sys/bus/pci/devices/{guest.devices[0]}/config")
    return bool(int(command.stdout) & 4)


def check_a_running_program(guest: Guest) -> None:
    """Its LLQ window is write-combining, its device is its own, and killing it does no harm."""
    device, unpinned = guest.devices[0], pinned_pages(guest)
    job = guest.start(f"enara pktgen -d {device} {PEER} --rate 2000 --duration 10m")
    job.wait_for("received", times=2)
    assert pinned_pages(guest) - unpinned >= 1024, "its rings and its pool, in pages of 4 KiB"
    assert guest.llq_memory_types(device) == {"write-combining"}
    refusal(guest, f"enara info -d {device}", "in use by another program", "stop")
    assert job.stop(SIGKILL, check=False).status == 128 + SIGKILL
    assert pktgen(guest)["llq"] == "write-combined"


def check_a_reset_that_needs_bus_mastering(guest: Guest, model: Model) -> None:
    model.inject("reset-needs-bus-master")
    pktgen(guest)
    model.heal("reset-needs-bus-master")


def check_a_removal(guest: Guest) -> None:
    """The program must notice and end. VFIO waits for that, and UIO does not."""
    device = guest.devices[0]
    job = guest.start(f"enara pktgen -d {device} {PEER} --rate 2000 --duration 10m")
    job.wait_for("received")
    guest.run(f"echo {device} >/sys/bus/pci/devices/{device}/driver/unbind")
    assert "wants the device back" in str(job.wait(check=False))


def check_wrong_devices(guest: Guest) -> None:
    refusal(guest, "enara info -d 00:1e.7", "no PCI device at 0000:00:1e.7", "enara devices")
    refusal(guest, "enara info -d 00:00.0", "not an ENA", "enara devices")


def check_a_user(guest: Guest) -> None:
    info = f"enara info -d {guest.devices[0]}"
    refusal(guest, f"{AS_USER} {info}", "may not open /dev/vfio/", "--user")
    guest.run(f"enara bind --user 1000 {guest.devices[0]}")
    refusal(guest, f"prlimit --memlock=65536 {AS_USER} {info}", "limit of 64 KiB", "prlimit")
    user = f"prlimit --memlock=unlimited {AS_USER}"
    guest.run(f"{user} enara doctor")
    assert pktgen(guest, user)["llq"] == "unverified"


@pytest.mark.parametrize("kernel", [KERNELS[0], pytest.param(KERNELS[1], marks=pytest.mark.full)])
def test_behind_an_iommu(lab: Lab, kernel: Kernel) -> None:
    model = lab.model("nitro-v4", "--strict")
    guest = lab.boot(kernel, [model], iommu=True)
    guest.kernel_complaints()
    guest.run(f"enara bind {guest.devices[0]} --hugepages 64")
    info = guest.run(f"enara info --json -d {guest.devices[0]}").json()
    assert (info["carrier"], info["llq"]) == ("card", "write-combined")
    check_wrong_devices(guest)
    check_selftest(guest)
    check_a_reset_that_needs_bus_mastering(guest, model)
    guest.run(f"enara bind {guest.devices[0]} --hugepages 0")
    check_a_user(guest)
    assert "broke a rule" not in model.job.output

    # The kernel cannot reset an ENA, so it unmaps a killed program's memory while the device has
    # its addresses. The model rightly says so, but it must see no access and nothing else.
    check_a_running_program(guest)
    check_a_removal(guest)
    guest.run(f"enara unbind {guest.devices[0]}")
    assert [line for line in guest.kernel_complaints() if "DMAR" in line] == []
    violations = model.job.stop(check=False).json()["violations"]
    assert {violation["rule"] for violation in violations} == {"freed-while-reachable"}


@pytest.mark.full
def test_without_an_iommu(lab: Lab) -> None:
    model = lab.model("nitro-v4", "--strict")
    guest = lab.boot("6.1", [model])
    device = guest.devices[0]
    guest.load_no_iommu_vfio()
    guest.run(f"enara bind --no-iommu {device} --hugepages 0")
    refusal(guest, f"enara info -d {device}", "needs hugepages", "vm.nr_hugepages")
    guest.run(f"enara bind {device} --hugepages 128")
    refusal(guest, f"{AS_USER} enara info -d {device}", "no-IOMMU mode", "as root")
    check_selftest(guest)
    check_a_running_program(guest)
    guest.run(f"enara unbind {device}")
    model.stop()


@pytest.mark.full
@pytest.mark.parametrize("kernel", KERNELS)
def test_through_uio(lab: Lab, kernel: Kernel) -> None:
    model = lab.model("nitro-v4", "--strict")
    guest = lab.boot(kernel, [model])
    device = guest.devices[0]
    guest.run(f"enara bind --no-iommu --uio {device}")
    info = guest.run(f"enara info --json -d {device}").json()
    assert (info["llq"], info["offered"]["interrupts"]) == ("write-combined", False)
    refusal(guest, f"{AS_USER} enara info -d {device}", "no-IOMMU mode", "as root")
    check_selftest(guest, "sleep-under-traffic")
    check_a_running_program(guest)
    # Closing UIO's node ends bus mastering, which a kill must do and a refused command must not.
    job = guest.start(f"enara pktgen --json -d {device} {PEER} --rate 500 --duration 10m")
    job.wait_for("received")
    refusal(guest, f"enara unbind {device}", "in use")
    refusal(guest, f"enara info -d {device}", "in use")
    assert is_bus_master(guest)
    job.stop(SIGKILL, check=False)
    assert not is_bus_master(guest)
    check_a_removal(guest)
    assert guest.run(f"enara unbind --json {device}").json()["warnings"] == []
    model.stop()


@pytest.mark.full
def test_selftest_without_a_peer_sends_nothing(lab: Lab) -> None:
    model = lab.model("nitro-v6", "--strict")
    guest = lab.boot("newest", [model], iommu=True)
    guest.run(f"enara bind {guest.devices[0]}")
    command = f"enara selftest --json -d {guest.devices[0]} --report /tmp/report.json"
    checks = guest.run(command).json()["checks"]
    passed = [check["name"] for check in checks if check["status"] == "passed"]
    assert passed == ["bring-up", "write-combining", "reset", "resize", "shutdown"]
    assert all("--to" in check["detail"] for check in checks if check["name"] not in passed)
    assert model.stop()["sent"] == 0
