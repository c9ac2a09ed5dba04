"""Commands on this machine, in a network namespace that reaches nothing else."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lab.cache import UnavailableError, require
from lab.shell import Shell, wait_until

RUN_JOB = 'sh "$0.sh" >"$0.out" 2>"$0.err"; echo $? >"$0.status"'


def end(process: subprocess.Popen[bytes]) -> None:
    """Kills a process that leads a group of its own, and all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


class Namespace(Shell):
    """A new network namespace, with `programs` first on the PATH. It has only a loopback."""

    def __init__(self, folder: Path, programs: Sequence[Path]) -> None:
        require("unshare", "nsenter", "timeout")
        super().__init__(folder)
        self._path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        self._processes: list[subprocess.Popen[bytes]] = []
        as_root = os.geteuid() == 0
        unshare = ["unshare", "--net", *([] if as_root else ["--map-root-user"])]
        # The namespace lasts until its holder's input closes, which also happens if we die.
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not (self._holder.stdout and self._holder.stdout.readline()):
            self._holder.communicate()
            raise UnavailableError("this user may not make network namespaces")
        self.pid = self._holder.pid
        user = [] if as_root else ["--user", "--preserve-credentials"]
        self._enter = ["nsenter", f"--target={self.pid}", "--net", *user]
        self.run("ip link set lo up")

    def add_tap(self, name: str, address: str | None = None, *, mtu: int = 1500) -> None:
        """Makes a TAP interface that is up, with an address such as `192.0.2.2/24`."""
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
            raise UnavailableError("this user may not open /dev/net/tun")
        self.run(f"ip tuntap add {name} mode tap; ip link set {name} mtu {mtu} up")
        if address:
            self.run(f"ip address add {address} dev {name}")

    def await_carrier(self, name: str) -> None:
        wait_until(lambda: "state UP" in self.run(f"ip link show {name}").stdout, f"{name} to link")

    def spawn(self, command: Sequence[str], seconds: float, log: Path) -> subprocess.Popen[bytes]:
        """Starts a process that ends with the namespace, or after `seconds` whatever happens."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*self._enter, "timeout", "--signal=KILL", str(seconds), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PATH": self._path},
                cwd=self.folder.parent,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def _launch(self, files: Path) -> None:
        self.spawn(["sh", "-c", f"exec </dev/null; {RUN_JOB}", str(files)], 1800, Path(os.devnull))

    def check_alive(self) -> None:
        if self._holder.poll() is not None:
            raise RuntimeError("the namespace is closed")

    def close(self) -> None:
        for process in self._processes:
            end(process)
        self._holder.communicate()
