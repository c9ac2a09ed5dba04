"""RDMA through the kernel's own vfio-pci and UIO, so that the device reads memory by DMA."""

import pytest

from lab import Lab

# The multipath transport's payload per packet at an MTU of 9,001.
PAYLOAD = 8896


@pytest.mark.parametrize(
    "flags",
    ["", *(pytest.param(it, marks=pytest.mark.full) for it in ("--no-iommu", "--no-iommu --uio"))],
    ids=["iommu", "no-iommu", "uio"],
)
def test_payloads_leave_in_place_and_arrive_intact(lab: Lab, flags: str) -> None:
    lab.host.add_tap("tap0", "192.0.2.2/24", mtu=9001)
    link = "--mtu 9001 --timeout 120s --json"
    server = lab.host.start(f"enara rdma serve -d udp --listen 192.0.2.2:7471 {link}")
    model = lab.model("nitro-v4", "--strict --tap tap0")
    guest = lab.boot("6.1", [model], iommu=not flags)
    [device] = guest.devices
    if flags == "--no-iommu":
        guest.load_no_iommu_vfio()
    guest.run(f"enara bind {device} --hugepages 128 {flags}")
    server.wait_for("listening")

    bw = f"enara rdma bw --verify -d {device} --address 192.0.2.1/24 --to 192.0.2.2:7471 {link}"
    # The write spans two huge pages, which need not be contiguous on the bus.
    for op, size, count in [("write", 2_200_001, 1), ("send", 30_001, 20)]:
        report = guest.run(f"{bw} --op {op} --size {size} --count {count}").json()
        assert (report["carrier"], report["verified"]) == ("card", True)
        assert (report["bytes"], report["resets"], report["bad_icrc"]) == (size * count, 0, 0)
        assert report["tx_zero_copy"] >= size // PAYLOAD * count

    served = server.stop().json()
    assert (served["clients"], served["bad_icrc"]) == (2, 0)
    assert [line for line in guest.kernel_complaints() if "DMAR:" in line and "fault" in line] == []
    model.stop()
