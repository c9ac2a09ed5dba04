"""devices, doctor, bind and unbind against the kernel's own ena, vfio-pci and UIO."""

import pytest

from lab import KERNELS, Kernel, Lab, wait_until
from lab.cases.instance import NO_IOMMU_MODE, POOL, Instance, refusal


def failed_checks(instance: Instance) -> dict[str, str]:
    """The checks that `enara doctor` fails, and their remedies."""
    result = instance.guest.run("enara doctor --json", check=False)
    checks = result.json()["checks"]
    failed = {check["name"]: check["remedy"] for check in checks if check["status"] == "failed"}
    assert result.status == bool(failed)
    return failed


def check_guards(lab: Lab, instance: Instance) -> None:
    guest = instance.guest
    refusal(guest, "enara bind primary", "not an ENA", "enara devices")
    refusal(guest, "setpriv --reuid=1000 enara bind second", "as root")

    guest.run("ip route add default via 192.0.2.2 metric 1")
    refusal(guest, "enara bind second", "preferred default route", "--force")
    assert guest.run("enara bind second --force --dry-run --json").json()["driver"] == "ena"
    guest.run("ip route del default via 192.0.2.2 metric 1")

    guest.run("modprobe sch_ingress; tc qdisc add dev second clsact")
    refusal(guest, "enara bind second", "clsact, which unbind would not restore", "--force")
    guest.run("tc qdisc del dev second clsact")

    server = guest.start("socat -d -d TCP6-LISTEN:22 PIPE")
    server.wait_for("listening")
    client = lab.host.start("socat -u TCP:192.0.2.1:22 STDOUT")
    server.wait_for("starting data transfer")
    refusal(guest, "enara bind second", "SSH connection with 192.0.2.2:", "--force")
    client.stop(check=False)
    server.wait()


def check_traffic_uses_the_record(lab: Lab, instance: Instance) -> None:
    guest, device = instance.guest, instance.device
    echo = guest.start(f"enara echo --json -d {device}")
    echo.wait_for("listening")
    lab.host.run("ping -c3 -i0.2 -w60 -s8973 -Mdo 192.0.2.1")
    refusal(guest, f"enara unbind {device}", "in use")
    assert echo.stop().json()["sent"] >= 3

    # Off the subnet, so the frames arrive only if they went to the recorded gateway.
    lab.host.run("ip address add 203.0.113.250/32 dev lo")
    sink = lab.host.start("socat -d -d -u UDP-RECVFROM:9000 /dev/null")
    sink.wait_for("receiving")
    guest.run(f"enara pktgen -d {device} --to 203.0.113.250:9000 --count 10", check=False)
    sink.wait_for("from AF=2 192.0.2.1:")


def check_crashes_are_undone(instance: Instance, flags: str, driver: str = "vfio-pci") -> None:
    guest, device = instance.guest, instance.device
    before = instance.state()
    attach = f"echo {device} >/sys/bus/pci/drivers/ena/bind"
    detach = f"echo {device} >/sys/bus/pci/drivers/{driver}/unbind"
    clear = f"echo >/sys/bus/pci/devices/{device}/driver_override"

    # The state left by a bind that dies between the two drivers.
    guest.run(f"enara bind {flags} second; {detach}; enara unbind second")
    assert instance.state() == before

    # The state left by an unbind that dies after rebinding the device, before restoring its
    # settings.
    guest.run(f"enara bind {flags} second; {detach}; {clear}; {attach}")
    refusal(guest, f"enara bind {flags} {device}", "enara unbind")
    guest.run("enara unbind second")
    assert instance.state() == before


@pytest.mark.full
@pytest.mark.parametrize("kernel", KERNELS)
def test_bind_guards_and_unbind_restores(lab: Lab, kernel: Kernel) -> None:
    instance = Instance.boot(lab, kernel, iommu=True)
    guest, device = instance.guest, instance.device
    before = instance.state()

    (listed,) = guest.run("enara devices --json").json()["devices"]
    assert (listed["name"], listed["driver"], listed["interface"]) == (device, "ena", "second")
    assert (listed["generation"], listed["iommu"]) == ("ENAv3", True)
    check_guards(lab, instance)
    guest.run("enara bind second --dry-run")
    refusal(guest, f"enara info -d {device}", "bound to ena", "enara bind")
    assert instance.state() == before

    guest.run(failed_checks(instance)["driver"].removeprefix("sudo "))
    assert failed_checks(instance) == {}
    assert guest.run(f"cat {POOL}").stdout == "131\n"
    assert guest.run("enara bind second --json").json()["steps"] == []
    check_traffic_uses_the_record(lab, instance)

    guest.run("ip rule del priority 100")  # As a network daemon does when the interface goes.
    assert guest.run("enara unbind second --json").json()["driver"] == "ena"
    assert instance.state() == before
    assert guest.run("enara unbind second --json").json()["steps"] == []
    wait_until(lambda: not lab.host.run("ping -c1 -w1 192.0.2.1", check=False).status, "a pong")
    check_crashes_are_undone(instance, "")
    instance.model.stop()


@pytest.mark.full
def test_bind_without_an_iommu(lab: Lab) -> None:
    instance = Instance.boot(lab, "6.1", iommu=False)
    guest, device = instance.guest, instance.device
    before = instance.state()

    refusal(guest, f"enara info -d {device}", "no IOMMU group", "--no-iommu")
    refusal(guest, "enara bind second", "no IOMMU", "--no-iommu")
    refusal(guest, "enara bind second --no-iommu", "CONFIG_VFIO_NOIOMMU")
    assert "--no-iommu --uio" in failed_checks(instance)["iommu"]
    guest.run("modprobe --remove vfio-pci vfio_iommu_type1 vfio")
    guest.load_no_iommu_vfio()
    refusal(guest, "enara bind second --no-iommu --hugepages 100000", "would starve", "--hugepages")
    assert instance.state() == before

    guest.run(failed_checks(instance)["iommu"].removeprefix("sudo "))
    assert failed_checks(instance) == {}
    check_traffic_uses_the_record(lab, instance)
    guest.run(f"enara unbind {device}")
    assert instance.state() == before
    assert guest.run(f"cat {NO_IOMMU_MODE}").stdout == "N\n"
    check_crashes_are_undone(instance, "--no-iommu")
    instance.model.stop()


@pytest.mark.full
def test_bind_to_uio_on_a_stock_kernel(lab: Lab) -> None:
    instance = Instance.boot(lab, "6.1", iommu=False)
    guest = instance.guest
    before = instance.state()

    refusal(guest, "enara bind second --uio", "no IOMMU", "--no-iommu")
    refusal(guest, "enara bind second --no-iommu", "without VFIO's no-IOMMU mode", "--uio")
    guest.run(failed_checks(instance)["iommu"].removeprefix("sudo "))
    assert failed_checks(instance) == {}
    assert guest.run("enara bind second --json").json()["driver"] == "uio_pci_generic"
    check_traffic_uses_the_record(lab, instance)
    assert guest.run("enara unbind second --json").json()["driver"] == "ena"
    assert instance.state() == before
    check_crashes_are_undone(instance, "--no-iommu --uio", "uio_pci_generic")
    instance.model.stop()
