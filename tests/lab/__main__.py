"""Fetches parts of the lab for use outside pytest, and prints the folder of each."""

import argparse
import sys

from lab import UnavailableError, parts

PARTS = {
    part.__name__: part
    for part in (
        parts.aarch64,
        parts.dpdk,
        parts.minimum_rust,
        parts.qemu,
        parts.rdma_core,
        parts.tshark,
        parts.userland,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="lab", description=__doc__)
    parser.add_argument("part", nargs="+", choices=PARTS)
    try:
        for name in parser.parse_args().part:
            print(PARTS[name]())
    except UnavailableError as error:
        sys.exit(f"lab: {error}")


main()
