"""The commands on `xdp:` devices, with the kernel as their peer and their neighbour."""

from signal import SIGKILL

import pytest

from lab import Lab, Shell, wait_until
from lab.linux import GUEST, Linux
from lab.programs import peer
from lab.traffic import ping, transfer
from lab.veth import LEAST_PRIVILEGE, pair

MODES = ["native", "generic"]
A_FEW = "--count 20 --rate 1kpps --linger 60s --timeout 60s --json"


def is_attached(shell: Shell) -> bool:
    return "xdp" in shell.run("ip link show eth0").stdout


@pytest.mark.parametrize("mode", MODES)
def test_a_shared_interface_leaves_the_rest_to_the_kernel(lab: Lab, mode: str) -> None:
    ours, other = pair(lab)
    log = lab.folder / "log"
    server = other.start(f"socat -dd -u TCP-LISTEN:22 CREATE:{log}")
    server.wait_for("listening on")
    ours.start("sh -c 'while echo tick; do sleep 0.05; done | socat -u - TCP:192.0.2.2:22'")
    server.wait_for("starting data transfer")

    echo = ours.start(f"enara echo -d xdp:eth0,udp=9000,mode={mode}")
    echo.wait_for("listening on 192.0.2.1/24, 2001:db8::1/64")
    for address in ("192.0.2.1", "2001:db8::1"):
        for shell in (ours, other):
            shell.run("ip neighbour flush all")
        other.run(peer(lab, f"udp_client {address} 9000 0 1 1400"))
        ping(other, address)
        transfer(lab, other, ours, address)
    before = log.stat().st_size
    wait_until(lambda: log.stat().st_size > before, "the older connection to carry more")
    echo.stop()
    assert not is_attached(ours)


@pytest.mark.parametrize("to", ["192.0.2.2", "[2001:db8::2]", "198.51.100.1"])
def test_a_shared_interface_finds_its_neighbours_and_its_gateway(lab: Lab, to: str) -> None:
    ours, other = pair(lab)
    ours.run("ip route add default via 192.0.2.2")
    other.run("ip address add 198.51.100.1/32 dev lo")
    other.start(peer(lab, f"udp_server {to.strip('[]')} 7")).wait_for("listening")
    report = ours.run(f"enara pktgen -d xdp:eth0,udp=7000 --to {to}:7 {A_FEW}")
    assert (report.json()["carrier"], report.json()["received"]) == ("xdp", 20)
    assert ":7000 to" in report.stderr


def test_a_killed_process_gives_the_interface_back(lab: Lab) -> None:
    ours, other = pair(lab)
    for _ in range(2):
        echo = ours.start("enara echo -d xdp:eth0")
        echo.wait_for("listening")
        other.run(peer(lab, "udp_client 192.0.2.1 9000 100"))
        assert is_attached(ours)
        echo.stop(SIGKILL, check=False)
    wait_until(lambda: not is_attached(ours), "the program to detach")
    transfer(lab, other, ours, "192.0.2.1")


def test_jumbo_frames_pass_between_two_ports(lab: Lab) -> None:
    ours, other = pair(lab, "mtu 9001")
    echo = other.start("enara echo -d xdp:eth0")
    echo.wait_for("listening")
    report = ours.run(f"enara pktgen -d xdp:eth0 --to 192.0.2.2 --size 9019 {A_FEW}").json()
    assert report["received"] == 20
    other.run("ip link delete eth0")
    assert "was removed" in str(echo.wait(check=False))


def test_the_default_route_and_ssh_are_guarded(lab: Lab) -> None:
    ours, other = pair(lab)

    def refusal(arguments: str) -> str:
        result = ours.run(f"enara {arguments} --json", check=False)
        assert result.status == (1 if "error" in result.json() else 0), result
        return str(result.json().get("error", ""))

    echo = "echo --duration 10ms -d xdp:eth0"
    ours.run("ip route add default via 192.0.2.2")
    for command in (echo, "info -d xdp:eth0", "pktgen --to 192.0.2.2 -n 1 -d xdp:eth0"):
        assert "preferred default route" in refusal(command)
    assert refusal(f"{echo},udp=9000") == refusal(f"{echo} --force") == ""

    ours.run("ip route delete default")
    server = ours.start("socat -dd TCP-LISTEN:22 PIPE")
    server.wait_for("listening on")
    assert refusal(echo) == ""
    other.start("socat TCP:192.0.2.1:22 PIPE")
    server.wait_for("starting data transfer")
    for device in ("", ",tcp=1-1023"):
        assert "SSH connection with 192.0.2.2" in refusal(echo + device)
    assert refusal(f"{echo},udp=22,tcp=23") == ""


def test_the_privileges_that_the_errors_name_are_enough(lab: Lab) -> None:
    ours, _ = pair(lab)

    def run(capabilities: str) -> str:
        limits = f"prlimit --memlock=1048576 setpriv --bounding-set=-all{capabilities}"
        return str(ours.run(f"{limits} enara info -d xdp:eth0,udp=9000", check=False))

    assert "CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF and CAP_IPC_LOCK" in run("")
    assert "ulimit -l" in run(",+net_raw,+net_admin,+bpf")
    assert "exited with 0" in run(",+net_raw,+net_admin,+bpf,+ipc_lock")


@pytest.mark.full
def test_a_kernel_that_cannot_split_frames_names_the_mtu(lab: Lab) -> None:
    guest = lab.boot("6.1")
    guest.run(
        """modprobe veth
        ip link add ours mtu 9001 type veth peer name peer mtu 9001
        ip address add 192.0.2.2/24 dev peer
        ip link set ours up; ip link set peer up"""
    )
    command = "enara echo --address 192.0.2.1/24 --device xdp:ours,udp=9000"
    assert "`ip link set ours mtu 3498`" in guest.run(command, check=False).stderr
    guest.run("ip link set ours mtu 3498; ip link set peer mtu 3498")
    # This kernel's BPF verifier is also stricter than the newest one's.
    guest.start(f"{LEAST_PRIVILEGE} {command}").wait_for("listening")
    guest.run(peer(lab, "udp_client 192.0.2.1 9000 1 3470"))


@pytest.mark.full
def test_virtio_net_copies_by_default_and_works_without(lab: Lab) -> None:
    lab.host.add_tap("tap0", "192.0.2.2/24")
    # Its driver binds a socket only if it uses the DMA API, and XDP only with no offloads.
    offloads = ",".join(f"guest_{it}=off" for it in ("csum", "tso4", "tso6", "ecn", "ufo"))
    device = f"virtio-net-pci,netdev=n,romfile=,disable-legacy=on,iommu_platform=on,{offloads}"
    tap = "tap,id=n,ifname=tap0,script=no,downscript=no"
    qemu = ["-netdev", tap, "-device", device]
    # As a module, the driver gives the device a wrong address for its header of zeros. Without
    # KASLR that is just past 1 GiB, where this guest has no memory and the device reads zeros.
    guest = lab.boot("newest", cpus=1, memory_mib=1024, append="nokaslr", qemu=qemu)
    guest.run("modprobe virtio_net; ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up")
    for options, zero_copy in (("", False), (",zero-copy=on", True)):
        info = guest.run(f"enara info -d xdp:eth0{options} --json").json()
        assert (info["xdp"]["mode"], info["xdp"]["zero_copy"]) == ("native", zero_copy)
    echo = guest.start("enara echo -d xdp:eth0,zero-copy=on --rx-ring 256")
    echo.wait_for("listening")
    sizes = " ".join(map(str, range(1, 1473, 2)))
    lab.host.run(peer(lab, f"udp_client 192.0.2.1 9000 {sizes}"))
    echo.stop()
    ping(lab.host, "192.0.2.1")


@pytest.mark.full
def test_an_ena_is_shared_with_linuxs_own_driver(lab: Lab) -> None:
    linux = Linux(lab, "newest", "nitro-v4")
    linux.guest.run("ip link set eth0 mtu 1500")
    linux.ethtool("-L", "combined 2")
    device = "--device xdp:eth0,udp=9000,mode=native --rx-ring 256"
    echo = linux.guest.start(f"enara echo {device}")
    echo.wait_for("listening")
    linux.check_alive()
    for _ in range(4):  # Each from a new port, which RSS may send to either queue.
        lab.host.run(peer(lab, f"udp_client {GUEST} 9000 1 1472"))
    echo.stop()
    linux.check_alive()
    linux.model.stop()
