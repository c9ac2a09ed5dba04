"""Linux's software RoCE in a guest, on a bridge with each kind of device that enara runs on."""

import re
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from signal import SIGINT
from typing import Any, Literal

from lab import nft, parts
from lab.kernel import Kernel
from lab.session import Lab
from lab.shell import Shell, call, wait_until

DeviceKind = Literal["udp", "model", "xdp"]
Program = Literal["rping", "rc", "uc", "ud", "operations"]

GUEST_MAC = "02:00:00:00:00:02"
# The last part of each host's addresses. The model has no TCP, so it uses the bridge's.
HOSTS = {"model": 1, "guest": 2, "udp": 3, "xdp": 4}
# The maximum bytes of headers and trailers in a packet.
HEADERS = 96
UNPRIVILEGED = "setpriv --bounding-set=-all --inh-caps=-all"


@dataclass(frozen=True)
class Talk:
    """One run of a Linux program against `rdma-peer`."""

    program: Program
    device_kind: DeviceKind
    we_serve: bool
    ipv6: bool = False
    rounds: int = 12
    idle: int = 0

    def ip(self, host: str) -> str:
        return f"2001:db8::{HOSTS[host]}" if self.ipv6 else f"192.0.2.{HOSTS[host]}"

    @property
    def is_pingpong(self) -> bool:
        return self.program in ("rc", "uc", "ud")

    @property
    def server(self) -> str:
        """The ping-pongs exchange addresses over TCP, and their servers accept only IPv4."""
        host = self.device_kind if self.we_serve else "guest"
        if self.is_pingpong:
            return f"192.0.2.{HOSTS['udp' if host == 'model' else host]}"
        return self.ip(host)


class Rxe:
    """The network, with the guest booted and a capture of its wire running."""

    def __init__(self, lab: Lab, kernel: Kernel, mtu: int) -> None:
        self._lab, self._mtu, self._port = lab, mtu, 7000
        self._path_mtu = max(size for size in (1024, 2048, 4096) if size + HEADERS <= mtu)
        self._tools = parts.rdma_core()
        self._xdp = lab.namespace()
        self._wire()
        self.guest = lab.boot(kernel, nics=["guest"])
        source, self._operations = (
            Path(__file__).with_name("operations.c"),
            lab.folder / "operations",
        )
        flags = ["-O1", "-Wall", "-Werror", "-lrdmacm", "-libverbs", "-o", str(self._operations)]
        call(self._tools / "bin/verbs-cc", source, *flags)
        self._gids = self._start_rxe()
        self._capture = lab.folder / "wire.pcapng"
        dumpcap = parts.tshark() / "bin/dumpcap"
        self._dumpcap = lab.host.start(f"{dumpcap} -q -B 64 -i guest -w - >{self._capture}")
        self._dumpcap.wait_for("File:")

    def _wire(self) -> None:
        host = self._lab.host
        host.add_tap("guest", mtu=self._mtu)
        host.add_tap("model", mtu=self._mtu)
        host.run(
            f"""ip link add name switch address 02:00:00:00:00:03 type bridge mcast_snooping 0
            ip link add name veth mtu {self._mtu} type veth peer eth0 netns {self._xdp.pid}
            for port in guest model veth; do ip link set dev $port master switch up; done
            {self._configure("switch", "udp")}"""
        )
        self._xdp.run(self._configure("eth0", "xdp"))

    def _configure(self, interface: str, host: str) -> str:
        return f"""ip link set {interface} mtu {self._mtu} up
            ip address add 192.0.2.{HOSTS[host]}/24 dev {interface}
            ip address add 2001:db8::{HOSTS[host]}/64 dev {interface} nodad"""

    def _start_rxe(self) -> dict[IPv6Address, int]:
        """Returns the index of each GID."""
        self.guest.run(
            f"""modprobe -a e1000 rdma_rxe rdma_ucm
            modprobe crc32_generic || true
            ip link set eth0 address {GUEST_MAC}
            {self._configure("eth0", "guest")}
            mkdir /etc/libibverbs.d
            echo driver {self._tools}/root/usr/lib/x86_64-linux-gnu/libibverbs/librxe \
                >/etc/libibverbs.d/rxe.driver
            until grep -q up /sys/class/net/eth0/operstate; do sleep 0.1; done
            rdma link add rxe0 type rxe netdev eth0"""
        )

        def gids() -> dict[IPv6Address, int] | None:
            table = self.guest.run("cat /sys/class/infiniband/rxe0/ports/1/gids/[0-7]").stdout
            found = {IPv6Address(gid): index for index, gid in enumerate(table.split())}
            return found if {_gid("192.0.2.2"), _gid("2001:db8::2")} <= found.keys() else None

        return wait_until(gids, "rxe's addresses")

    def gid(self, ip: str) -> int:
        """The index of one of the guest's addresses."""
        return self._gids[_gid(ip)]

    def talk(self, talk: Talk) -> Any:
        """Runs both ends, each of which checks its data, and returns our end's counters."""
        self._port += 1
        size = self._path_mtu if talk.program == "ud" else 20_003
        shell, command = self._ours(talk, size)
        if talk.we_serve:
            ours = shell.start(command)
            ours.wait_for("listening")
            theirs = self.guest.start(self._theirs(talk, size))
        else:
            theirs = self.guest.start(self._theirs(talk, size))
            self._await_listener(talk)
            ours = shell.start(command)

        def reported() -> bool:
            for job in (theirs, ours):
                result = job.poll()
                assert not (result and result.status), f"{talk}: {result}"
            return "}" in ours.output

        wait_until(reported, f"the end of {talk}")
        printed = theirs.wait()
        assert not re.search("invalid data|mismatch", printed.stdout + printed.stderr), printed
        report = ours.stop(check=False).json()
        assert report["rejected"] == 0, (talk, report)
        assert report["received"] >= talk.rounds, (talk, report)
        return report

    def _await_listener(self, talk: Talk) -> None:
        """Linux's programs do not say when they are ready."""
        listeners = "netstat -ltn" if talk.is_pingpong else "rdma resource show cm_id state LISTEN"
        self.guest.run(f"until {listeners} | grep -q :{self._port}; do sleep 0.2; done")

    def _ours(self, talk: Talk, size: int) -> tuple[Shell, str]:
        device = {"udp": "udp", "model": "model,tap=model", "xdp": "xdp:eth0"}[talk.device_kind]
        server = f"[{talk.server}]" if ":" in talk.server else talk.server
        command = (
            f"{UNPRIVILEGED if talk.device_kind == 'udp' else ''} rdma-peer {talk.program}"
            f" --device {device} --address {talk.ip(talk.device_kind)}/{64 if talk.ipv6 else 24}"
            f" --mtu {self._mtu} --at {server}:{self._port} {'--serve' * talk.we_serve}"
            f" --size {size} --rounds {talk.rounds} --idle {talk.idle}"
        )
        return self._xdp if talk.device_kind == "xdp" else self._lab.host, command

    def _theirs(self, talk: Talk, size: int) -> str:
        role, port = "client" if talk.we_serve else "server", self._port
        if talk.program == "operations":
            return f"{self._operations} {role} {talk.server} {port} {size} {talk.rounds}"
        if talk.program == "rping":
            options = f"-{role[0]} -a {talk.server} -p {port} -V -S {size} -C {talk.rounds}"
            return f"{self._tools}/bin/rping {options}"
        gid = self.gid(talk.ip("guest"))
        options = f"--events --chk -g {gid} -p {port} -s {size} -n {talk.rounds}"
        options += "" if talk.program == "ud" else f" -m {self._path_mtu}"
        return (
            f"{self._tools}/bin/ibv_{talk.program}_pingpong {options} {talk.server * talk.we_serve}"
        )

    def answered_probes(self) -> int:
        """How many RTUs Linux's CM has sent in answer to duplicate REPs, our keep-alives."""
        counter = "/sys/class/infiniband/rxe0/ports/1/cm_tx_retries/rtu"
        return int(self.guest.run(f"cat {counter}").stdout)

    def counter(self, name: str) -> int:
        """One of rxe's own."""
        return int(
            self.guest.run(f"cat /sys/class/infiniband/rxe0/ports/1/hw_counters/{name}").stdout
        )

    def lose_one_percent(self) -> None:
        """From now on the bridge drops RoCE at random, in both directions."""
        drop = "udp dport 4791 numgen random mod 100 == 0 counter drop"
        nft.run(
            self._lab.host,
            f"""table bridge loss {{
                chain arriving {{
                    type filter hook prerouting priority 0; iifname guest {drop}; }}
                chain leaving {{
                    type filter hook postrouting priority 0; oifname guest {drop}; }}
            }}""",
        )

    def losses(self) -> list[int]:
        """The packets dropped on their way from the guest, and to it."""
        return nft.counters(self._lab.host)

    def dissect_ours(self, *fields: str) -> list[list[str]]:
        """Ends the capture, and returns tshark's `fields` for the RoCE that the guest was sent."""
        self._dumpcap.stop(SIGINT)
        where = f"udp.dstport == 4791 && eth.dst == {GUEST_MAC} && !icmp && !icmpv6"
        return self._lab.dissect(self._capture, *fields, where=where)


def _gid(ip: str) -> IPv6Address:
    return IPv6Address(ip if ip_address(ip).version == 6 else f"::ffff:{ip}")
