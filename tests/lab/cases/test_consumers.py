"""UCX and the transfer libraries of machine learning, unmodified, with no flag but --expect-use."""

import re
from pathlib import Path

import pytest

from lab import Lab, parts, preload
from lab.preload import two_hosts
from lab.rxe import UNPRIVILEGED

RUN = f"{UNPRIVILEGED} enara rdma run --expect-use --"

pytestmark = pytest.mark.full


@pytest.mark.parametrize("release", ["conda-forge", "Debian 12"])
def test_ucx_perftest(lab: Lab, release: str) -> None:
    folder = parts.open_mpi() if release == "conda-forge" else parts.old_ucx()
    server, client = two_hosts(lab, "udp")
    program = f"env UCX_TLS=rc,ud {RUN} {folder}/bin/ucx_perftest"
    for port, test in enumerate(("tag_bw -s 300001", "ucp_get -s 20003", "ucp_fadd"), 13337):
        serving = server.shell.start(f"{program} -p {port}")
        server.shell.run(f"until ss -ltn | grep -q :{port}; do sleep 0.1; done")
        printed = client.shell.run(f"{program} {server.ip} -p {port} -t {test} -n 20 -w 2").stdout
        assert re.search(r"Final: +20 ", printed), printed
        assert not re.search("ERROR|WARN", printed + serving.wait().stdout), printed


@pytest.mark.parametrize("library", ["nccl", "nixl", "mooncake"])
def test_a_transfer_between_host_memories(lab: Lab, library: str) -> None:
    script = Path(preload.__file__).with_name("transfers.py")
    python = f"{RUN} {parts.transfer_libraries()}/bin/python -I {script} {library}"
    ends = zip(two_hosts(lab, "udp"), ("target", "initiator"), strict=True)
    for job in [end.shell.start(f"{python} {role} {end.ip}") for end, role in ends][::-1]:
        job.wait()
