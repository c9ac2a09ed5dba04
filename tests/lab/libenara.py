"""The C library, installed as a user would, and programs that are built on it."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from lab.cache import WORKSPACE, require
from lab.shell import Shell, call

CRATE = WORKSPACE / "pmd/c"
EXAMPLES = WORKSPACE / "examples/c"
CHECKS = Path(__file__).parent
WARNINGS = ("-Wall", "-Wextra", "-pedantic", "-Werror")


@dataclass(frozen=True)
class Library:
    """An installation. A package's `prefix` is `root`/usr, and its own files say /usr."""

    prefix: Path
    root: Path | None = None

    def pkg_config(self, *options: str) -> list[str]:
        require("pkg-config")
        settings = [f"PKG_CONFIG_LIBDIR={self.prefix}/lib/pkgconfig"]
        settings += [f"PKG_CONFIG_SYSROOT_DIR={self.root}"] if self.root else []
        return shlex.split(call("env", *settings, "pkg-config", *options, "enara"))

    def build(self, source: Path, folder: Path, *options: str, static: bool = False) -> Path:
        """Compiles C99, or C++17 for a `.cpp` file, with the flags that pkg-config gives."""
        program = folder / source.stem
        compiler = ["g++", "-std=c++17"] if source.suffix == ".cpp" else ["gcc", "-std=c99"]
        if static:
            flags = ["-static", *self.pkg_config("--static", "--cflags", "--libs")]
        else:
            flags = [*self.pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{self.prefix}/lib"]
        call(*compiler, *WARNINGS, "-g", *options, source, *flags, "-o", program)
        return program

    def check_the_echo(self, shell: Shell, folder: Path, *, static: bool) -> None:
        """The example keeps a datagram going between itself and the model's reflector."""
        echo = self.build(EXAMPLES / "echo.c", folder, "-O2", static=static)
        needed = re.findall(r"NEEDED.*\[(libenara.*)\]", call("readelf", "--dynamic", echo))
        assert needed == ([] if static else ["libenara.so.1"])
        report = shell.run(f"{echo} -t 1 -p 192.0.2.2 model 192.0.2.1/24").stdout
        received, sent = map(int, re.findall(r"received (\d+) packets and sent (\d+)", report)[0])
        assert received > 10
        assert sent == received + 1


def install(prefix: Path) -> Library:
    """A build with debug assertions, which is the workspace's own in a whole tests/run."""
    require("gcc", "g++", "objcopy", "ar")
    built = os.environ.get("ENARA_LAB_BINARIES")
    call(CRATE / "install", "--prefix", prefix, *(["--from", built] if built else ["--debug"]))
    return Library(prefix)
