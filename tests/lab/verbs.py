"""A guest in which our `verbs` back end finds the real libibverbs, and Linux's software devices."""

import shutil

from lab import parts
from lab.debian import LIBRARIES
from lab.kernel import Kernel
from lab.programs import built_tests, conformance
from lab.session import Lab

MODEL_MAC = "02:00:00:00:00:01"
# The address of the one interface, and of a device model that may be put on its wire.
CARD, MODEL = "192.0.2.2", "192.0.2.1"
ENVIRONMENT = "ulimit -l unlimited; LD_LIBRARY_PATH=/tmp/verbs"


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

    def conform(self, client: str, server: str, server_ip: str, options: str = "") -> str:
        """Runs the conformance suite, which must pass, and returns what it printed."""
        command = conformance(client, server, server_ip)
        command = command.replace(str(self._suite), "/tmp/conformance")
        command = f"{ENVIRONMENT} {command} --nocapture {options}"
        return self.guest.run(command, timeout=600).stdout
