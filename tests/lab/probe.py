"""Runs inside a guest, to ask its kernel what no stock program shows. Prints a Python literal."""

import ctypes
import os
import socket
import struct
import sys
import time

SO_ATTACH_FILTER = 26
UDP_HEADER = 8


def queues(port: int, count: int) -> dict[int, int]:
    """The Rx queue that each of the next `count` datagrams arrived on, by its source port."""
    # A socket filter can read a packet's queue, counted from 1, but can only answer with a
    # length to cut it to. So the length that we receive is the queue.
    load_queue, add, answer = (0x20, 0xFFFFF018), (0x04, UDP_HEADER - 1), (0x16, 0)
    steps = [struct.pack("HBBI", code, 0, 0, value) for code, value in (load_queue, add, answer)]
    program = ctypes.create_string_buffer(b"".join(steps))
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as receiver:
        attached = struct.pack("HP", len(steps), ctypes.addressof(program))
        receiver.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, attached)
        receiver.bind(("::", port))
        print("listening", file=sys.stderr, flush=True)
        datagrams = [receiver.recvfrom(64) for _ in range(count)]
    return {source[1]: len(data) for data, source in datagrams}


def clock(index: int, count: int) -> list[int]:
    """Readings of a hardware clock in nanoseconds, taken slowly enough for its rate limit."""
    clock_id = ~os.open(f"/dev/ptp{index}", os.O_RDONLY) << 3 | 3
    readings = []
    for _ in range(count):
        time.sleep(0.05)
        readings.append(time.clock_gettime_ns(clock_id))
    return readings


if __name__ == "__main__":
    probe = queues if sys.argv[1] == "queues" else clock
    print(probe(int(sys.argv[2]), int(sys.argv[3])))
