"""MPI jobs on two hosts."""

from dataclasses import dataclass
from pathlib import Path

from lab import parts
from lab.preload import two_hosts
from lab.rxe import UNPRIVILEGED
from lab.session import Lab
from lab.shell import call

FIRST, SECOND = "192.0.2.1", "192.0.2.2"
# In place of ssh. Its arguments are options, a host, and then a command line.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
echo "$*; exit" | socat -t 600 - "TCP:$host:2222,retry=50,interval=0.1,shut-none"
"""


@dataclass(frozen=True)
class Mpi:
    """An implementation, and the settings that choose its transport."""

    is_open_mpi: bool
    settings: str = ""

    @property
    def root(self) -> Path:
        return parts.open_mpi() if self.is_open_mpi else parts.mpich()

    def compile(self, source: Path, program: Path) -> Path:
        flags = [f"-I{self.root}/include", f"-L{self.root}/lib", f"-Wl,-rpath,{self.root}/lib"]
        call("cc", "-O1", "-Wall", "-Werror", source, *flags, "-lmpi", "-o", program)
        return program

    def launcher(self, agent: Path, ranks_a_host: int) -> str:
        hosts = f"{FIRST}:{ranks_a_host},{SECOND}:{ranks_a_host}"
        if self.is_open_mpi:
            options = f"--host {hosts} --allow-run-as-root --bind-to none"
            options += f" --mca plm_ssh_agent {agent} --mca mpi_yield_when_idle 1"
        else:
            options = f"-hosts {hosts} -localhost {FIRST} -launcher ssh -launcher-exec {agent}"
        return f"{self.root}/bin/mpirun -n {2 * ranks_a_host} {options} env {self.settings}"


class Cluster:
    """Two namespaces, each with a host name of its own."""

    def __init__(self, lab: Lab) -> None:
        self.first, self.second = (end.shell for end in two_hosts(lab, "udp"))
        self._agent = lab.folder / "ssh"
        self._agent.write_text(AGENT)
        self._agent.chmod(0o755)
        listener = f"TCP-LISTEN:2222,bind={SECOND},fork,reuseaddr"
        self.second.start(self._named("second", f"socat {listener} EXEC:sh,stderr"))

    @staticmethod
    def _named(name: str, command: str) -> str:
        script = f'echo {name} >/proc/sys/kernel/hostname; exec {UNPRIVILEGED} "$@"'
        return f"unshare --uts --ipc sh -c '{script}' sh {command}"

    def run(self, mpi: Mpi, ranks_a_host: int, command: str) -> str:
        line = self._named("first", f"{mpi.launcher(self._agent, ranks_a_host)} {command}")
        result = self.first.run(line)
        assert "enara: " not in result.stderr, result
        return result.stdout
