"""Our declarations of libibverbs and librdmacm, against Debian's headers."""

import subprocess

from lab import parts
from lab.cache import WORKSPACE
from lab.shell import call


def complaints(source: str) -> str:
    compiler = [str(parts.rdma_core() / "bin/verbs-cc"), "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(compiler, input=source, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else ""


def test_every_size_offset_and_constant_is_the_headers() -> None:
    source = call("cargo", "run", "--package=enara-rdma-abi", "--example=assertions", cwd=WORKSPACE)
    assert complaints(source) == ""
    assert "static assertion failed" in complaints(source.replace("== 48,", "== 40,"))
