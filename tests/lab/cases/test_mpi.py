"""Unmodified MPI, with two ranks on each of two hosts."""

import re
from pathlib import Path

import pytest

from lab import Lab, mpi
from lab.mpi import Cluster, Mpi

OVER_LIBFABRIC = "OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi"
FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("implementation", "device"),
    [
        pytest.param(Mpi(True), "udp", id="Open MPI over UCX"),
        pytest.param(Mpi(True, OVER_LIBFABRIC), "udp", id="Open MPI over libfabric", marks=FULL),
        pytest.param(Mpi(True, OVER_LIBFABRIC), "tcp", id="the same on tcp", marks=FULL),
        pytest.param(Mpi(False, "MPIR_CVAR_CH4_NETMOD=ucx"), "udp", id="MPICH, UCX", marks=FULL),
        pytest.param(Mpi(False, "MPIR_CVAR_CH4_NETMOD=ofi"), "udp", id="MPICH, OFI", marks=FULL),
        pytest.param(Mpi(False, "MPIR_CVAR_CH4_NETMOD=ofi"), "tcp", id="and on tcp", marks=FULL),
    ],
)
def test_every_rank_checks_its_data_and_uses_the_device(
    lab: Lab, implementation: Mpi, device: str
) -> None:
    program = implementation.compile(Path(mpi.__file__).with_suffix(".c"), lab.folder / "mpi")
    command = f"enara rdma run --device {device} --expect-use -- {program}"
    printed = Cluster(lab).run(implementation, 2, command)
    assert sorted(re.findall(r"rank (\d) of 4 passed", printed)) == list("0123")
