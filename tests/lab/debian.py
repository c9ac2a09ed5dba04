"""Debian packages, unpacked into a folder through a private apt configuration."""

import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.cache import CACHE, UnavailableError, locked, require
from lab.shell import call

LIBRARIES = "usr/lib/x86_64-linux-gnu"
# Mirrors drop superseded packages, so older lists name files that are gone.
LIST_LIFETIME = 3600


def mirror() -> str:
    """The Debian mirror that this machine's own apt uses."""
    if chosen := os.environ.get("ENARA_LAB_MIRROR"):
        return chosen
    sources = call("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for uri in sources.split():
        if uri.rstrip("/").endswith(("/debian", "/debian.list")):
            return uri
    raise UnavailableError("apt has no Debian mirror: name one in ENARA_LAB_MIRROR")


class Suite:
    """A Debian suite, with its base suite if it is a backports one."""

    def __init__(self, name: str) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise UnavailableError("the lab's programs are for x86-64 Linux")
        require("apt-get", "dpkg-deb")
        self._state = CACHE / "apt" / name
        self._options = [
            f"--target-release={name}",
            f"-oDir::Etc::SourceList={self._state}/sources.list",
            f"-oDir::Etc::SourceParts={self._state}/empty",
            f"-oDir::Etc::PreferencesParts={self._state}/empty",
            f"-oDir::State={self._state}",
            f"-oDir::State::Lists={self._state}/lists",
            f"-oDir::State::status={self._state}/status",
            f"-oDir::Cache={self._state}",
            "-oAcquire::IndexTargets::deb::DEP-11::DefaultEnabled=false",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
            "-oAPT::Install-Recommends=false",
            "-oAPT::Sandbox::User=root",
            "-oDebug::NoLocking=true",
        ]
        with locked(f"apt-{name}"):
            self._update(name)

    def _update(self, name: str) -> None:
        stamp = self._state / "updated"
        if stamp.exists() and time.time() - stamp.stat().st_mtime < LIST_LIFETIME:
            return
        for folder in ("lists/partial", "archives/partial", "empty"):
            (self._state / folder).mkdir(parents=True, exist_ok=True)
        (self._state / "status").touch()
        suites = {name, name.removesuffix("-backports")}
        lines = (f"deb [arch=amd64] {mirror()} {suite} main\n" for suite in suites)
        (self._state / "sources.list").write_text("".join(lines))
        self._fetch("update", "--error-on=any", cwd=self._state)
        stamp.touch()

    def _fetch(self, *arguments: str, cwd: Path) -> None:
        command = ["apt-get", "-qq", *self._options, *arguments]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UnavailableError(f"apt could not fetch from Debian: {done.stderr.strip()}")

    def closure(self, *packages: str) -> list[str]:
        """The packages and all that they depend on."""
        plan = call("apt-get", *self._options, "--simulate", "install", *packages)
        return re.findall(r"^Inst (\S+)", plan, re.MULTILINE)

    def unpack(self, packages: Sequence[str], root: Path) -> None:
        """Unpacks exactly these packages into `root`. No maintainer script runs."""
        root.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as downloads:
            self._fetch("download", *packages, cwd=Path(downloads))
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                archives = Path(downloads).glob("*.deb")
                list(pool.map(lambda archive: call("dpkg-deb", "-x", archive, root), archives))
        _keep_links_inside(root)
        for merged in ("lib", "lib64"):
            if not (root / merged).is_dir() and (root / "usr" / merged).is_dir():
                (root / merged).symlink_to(f"usr/{merged}")


def _keep_links_inside(root: Path) -> None:
    for link in [path for path in root.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        if target.is_absolute():
            link.unlink()
            link.symlink_to(os.path.relpath(root / target.relative_to("/"), link.parent))
