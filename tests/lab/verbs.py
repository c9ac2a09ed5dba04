"""A guest in which our `verbs` back end finds the real libibverbs, and Linux's software devices."""

import json
import shutil
from signal import SIGINT
from typing import Any

from lab import parts
from lab.debian import LIBRARIES
from lab.kernel import Kernel
from lab.programs import built_tests, conformance
from lab.session import Lab

MODEL_MAC = "02:00:00:00:00:01"
# The address of the one interface, and of a device model that may be put on its wire.
CARD, MODEL = "192.0.2.2", "192.0.2.1"
LIBRARY_PATH = "LD_LIBRARY_PATH=/tmp/verbs"
ENVIRONMENT = f"ulimit -l unlimited; {LIBRARY_PATH}"


class VerbsGuest:
    """Its interface `card` is a bridge, on which the device `model` is our software RoCE."""

    model = f"model,tap=model,address={MODEL}/24"

    def __init__(self, lab: Lab, kernel: Kernel = "6.1") -> None:
        self._suite = built_tests("enara-tests", "conformance")
        self._libraries = parts.rdma_core() / "root" / LIBRARIES
        copy = shutil.copy(self._suite, lab.folder)
        self.guest = lab.boot(kernel)
        self.guest.run(
            f"""mkdir -p /tmp/verbs /etc/libibverbs.d
            cd {self._libraries}
            cp -L libibverbs.so.1 librdmacm.so.1 libnl-3.so.200 libnl-route-3.so.200 /tmp/verbs
            cp {copy} /tmp/conformance
            modprobe -a bridge dummy tun rdma_ucm
            ip link add card address 02:00:00:00:00:02 type bridge mcast_snooping 0
            ip tuntap add model mode tap
            ip link add idle type dummy
            for port in model idle; do ip link set $port master card up; done
            ip address add {CARD}/24 dev card
            ip link set card up
            ip neighbour add {MODEL} lladdr {MODEL_MAC} dev card"""
        )

    def load_rxe(self) -> None:
        self.guest.run(
            f"""modprobe rdma_rxe
            modprobe crc32_generic || true
            echo driver {self._libraries}/libibverbs/librxe >/etc/libibverbs.d/rxe.driver
            rdma link add rxe0 type rxe netdev card"""
        )

    def enara(self, arguments: str) -> Any:
        """The report of an `enara rdma` command."""
        return json.loads(self.guest.run(f"{ENVIRONMENT} enara rdma {arguments} --json").stdout)

    def transports(self, *devices: str) -> list[str]:
        """What carries verified writes from each device to one server on `auto`."""
        server = self.guest.start(f"{LIBRARY_PATH} enara rdma serve -d auto --listen {CARD}")
        server.wait_for("listening")
        run = f"bw --to {CARD} --size 5000 --count 20 --verify"
        reports = [self.enara(f"{run} -d {device}") for device in devices]
        server.stop(SIGINT)
        return [report["transport"] for report in reports]

    def conform(self, client: str, server: str, server_ip: str, options: str = "") -> str:
        """Runs the conformance suite, which must pass, and returns what it printed."""
        command = conformance(client, server, server_ip)
        command = command.replace(str(self._suite), "/tmp/conformance")
        command = f"{ENVIRONMENT} {command} --nocapture {options}"
        return self.guest.run(command, timeout=600).stdout
