"""Two namespaces and the veth pair between them, or a model's TAP in its place."""

import os
import socket

from lab.cache import UnavailableError
from lab.host import Namespace
from lab.session import Lab

AF_XDP = 44
LEAST_PRIVILEGE = "setpriv --bounding-set=-all,+net_raw,+net_admin,+bpf,+ipc_lock"


def require_xdp() -> None:
    """Skips the case on a machine where it could not attach an XDP program."""
    if os.geteuid() != 0:
        raise UnavailableError("only root may load an XDP program")
    try:
        socket.socket(AF_XDP, socket.SOCK_RAW).close()
    except OSError as error:
        raise UnavailableError(f"this kernel has no AF_XDP: {error}") from error


def join(ours: Namespace, name: str, peer: Namespace, options: str = "") -> None:
    """Links interface `name` of `ours` to `eth0` of `peer`. Neither has an address."""
    require_xdp()
    ours.run(f"ip link add {name} {options} type veth peer name eth0 {options} netns {peer.pid}")
    ours.run(f"ip link set {name} up")
    peer.run("ip link set eth0 up")
    ours.await_carrier(name)
    peer.await_carrier("eth0")


def pair(lab: Lab, options: str = "") -> tuple[Namespace, Namespace]:
    """Two hosts, each on its `eth0`: 192.0.2.1 and 2001:db8::1, and the same ending in 2."""
    ours, peer = lab.host, lab.namespace()
    join(ours, "eth0", peer, options)
    for number, shell in enumerate((ours, peer), 1):
        shell.run(f"ip address add 192.0.2.{number}/24 dev eth0")
        shell.run(f"ip address add 2001:db8::{number}/64 dev eth0 nodad")
    return ours, peer


def wire(lab: Lab, carrier: str, subnet: str = "192.0.2") -> tuple[str, Namespace]:
    """A device for a program in `lab.host`, and the namespace whose kernel is at `subnet`.2."""
    name, far = f"wire{subnet.replace('.', '')}", lab.namespace() if carrier == "xdp" else lab.host
    if carrier == "model":
        far.add_tap(name, f"{subnet}.2/24")
        return f"model,tap={name}", far
    join(lab.host, name, far)
    far.run(f"ip address add {subnet}.2/24 dev eth0")
    return f"xdp:{name}", far
