"""One end of a checked transfer by NCCL, NIXL or Mooncake: `transfers.py LIBRARY ROLE ADDRESS`.

The two ends swap notes through files in the current folder.
"""

import ctypes
import importlib
import random
import subprocess
import sys
import sysconfig
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

SIZE = 1_000_003
DATA = random.Random(0).randbytes(SIZE)


def tell(name: str, note: bytes = b"") -> None:
    Path(f"{name}.draft").write_bytes(note)
    Path(f"{name}.draft").rename(name)


def hear(name: str) -> bytes:
    while not Path(name).exists():
        time.sleep(0.01)
    return Path(name).read_bytes()


class NcclNet:
    """NCCL's IB transport. Only its table of calls can be used without a GPU."""

    # The fields of `ncclNet_v12_t`.
    FIELDS = "name init devices getProperties listen connect accept regMr regMrDmaBuf deregMr"
    FIELDS += " isend irecv iflush test"

    def __init__(self) -> None:
        path = Path(sysconfig.get_path("purelib")) / "nvidia/nccl/lib/libnccl.so.2"
        lines = map(str.split, subprocess.check_output(["nm", path], text=True).splitlines())
        offsets = {line[2]: int(line[0], 16) for line in lines if len(line) == 3}
        exported = ctypes.cast(ctypes.CDLL(str(path)).ncclGetVersion, c_void_p).value or 0
        table = exported - offsets["ncclGetVersion"] + offsets["ncclNetIb"]
        names = self.FIELDS.split()
        self._calls = dict(zip(names, (c_void_p * len(names)).from_address(table), strict=True))

    def call(self, name: str, *arguments: object) -> None:
        assert ctypes.CFUNCTYPE(c_int)(self._calls[name])(*arguments) == 0, name

    def make(self, name: str, *arguments: object, more: tuple[object, ...] = ()) -> c_void_p:
        """Repeats a call until it gives an object."""
        made = c_void_p()
        while not made:
            self.call(name, *arguments, byref(made), *more)
            time.sleep(0.001)
        return made


def nccl(is_target: bool, _: str) -> None:
    net, context, count = NcclNet(), c_void_p(), c_int()
    net.call("init", byref(context), c_size_t(0), byref(c_int(-1)), None, None)
    net.call("devices", byref(count))
    assert count.value == 1
    handle, no_device = ctypes.create_string_buffer(256), (byref(c_void_p()),)
    if is_target:
        listener = net.make("listen", context, 0, handle)
        tell("address", handle.raw)
        comm = net.make("accept", listener, more=no_device)
    else:
        handle.raw = hear("address")
        comm = net.make("connect", context, 0, handle, more=no_device)
    memory, size = ctypes.create_string_buffer(b"" if is_target else DATA, SIZE), c_size_t(SIZE)
    region = net.make("regMr", comm, memory, size, 1)
    if is_target:
        start, tag = c_void_p(ctypes.addressof(memory)), c_int(7)
        lists = map(byref, (start, size, tag, region, c_void_p()))
        request = net.make("irecv", comm, 1, *lists)
    else:
        request = net.make("isend", comm, memory, size, 7, region, None)
    done = c_int()
    while not done:
        net.call("test", request, byref(done), byref(count))
    assert memory.raw == DATA
    tell(f"done-{is_target}")
    hear(f"done-{not is_target}")


def nixl(is_target: bool, _: str) -> None:
    agent = importlib.import_module("nixl_cu12").nixl_agent("target" if is_target else "initiator")
    memory = ctypes.create_string_buffer(b"" if is_target else DATA, SIZE)
    start = ctypes.addressof(memory)
    agent.register_memory([(start, SIZE, 0, "")], "DRAM")
    if is_target:
        tell("start", str(start).encode())
        tell("address", agent.get_agent_metadata())
        hear("done")
    else:
        target = agent.add_remote_agent(hear("address"))
        ends = [agent.get_xfer_descs([(it, SIZE, 0)], "DRAM") for it in (start, int(hear("start")))]
        for operation in ("WRITE", "READ"):
            if operation == "READ":
                ctypes.memset(memory, 0, SIZE)
            transfer = agent.initialize_xfer(operation, *ends, target)
            state = agent.transfer(transfer)
            while state == "PROC":
                state = agent.check_xfer_state(transfer)
            assert state == "DONE"
            transfer.release()
        tell("done")
    assert memory.raw == DATA


def mooncake(is_target: bool, address: str) -> None:
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0
    memory = ctypes.create_string_buffer(b"" if is_target else DATA, SIZE)
    start = ctypes.addressof(memory)
    assert engine.register_memory(start, SIZE) == 0
    if is_target:
        tell("address", f"{address}:{engine.get_rpc_port()} {start}".encode())
        hear("done")
    else:
        target, remote = hear("address").decode().split()
        assert engine.transfer_sync_write(target, start, int(remote), SIZE) == 0
        ctypes.memset(memory, 0, SIZE)
        assert engine.transfer_sync_read(target, start, int(remote), SIZE) == 0
        tell("done")
    assert memory.raw == DATA
    assert engine.unregister_memory(start) == 0


if __name__ == "__main__":
    library, role, ip = sys.argv[1:]
    {"nccl": nccl, "nixl": nixl, "mooncake": mooncake}[library](role == "target", ip)
