"""Debian's kernels, each with an initramfs that starts the lab's agent."""

import lzma
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lab import parts
from lab.cache import cached, require
from lab.debian import LIBRARIES, Suite
from lab.shell import call

Kernel = Literal["6.1", "newest"]
KERNELS: tuple[Kernel, ...] = ("6.1", "newest")

SUITES: dict[Kernel, str] = {"6.1": "bookworm", "newest": "trixie-backports"}
INIT = Path(__file__).with_name("init.sh")
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p")
# Indexing modules is slow, and these are most of them.
UNUSED = ("sound", "drivers/gpu", "drivers/iio", "drivers/media", "drivers/net/wireless")


@dataclass(frozen=True)
class Image:
    """What QEMU boots."""

    kernel: Path
    modules: Path
    initramfs: Path


def image(kernel: Kernel) -> Image:
    root = _packages(kernel)
    [vmlinuz] = [*root.glob("boot/vmlinuz-*"), *root.glob("lib/modules/*/vmlinuz")]
    [modules] = root.glob("lib/modules/*")
    recipe = (root, parts.userland(), INIT.read_text(), BOOT_MODULES)
    folder = cached("initramfs", recipe, lambda folder: _build_initramfs(folder, modules))
    return Image(vmlinuz, modules, folder / "initramfs")


def _packages(kernel: Kernel) -> Path:
    def build(folder: Path) -> None:
        suite, root = Suite(SUITES[kernel]), folder / "root"
        wanted = re.compile(r"linux-(image|binary|modules|base)-\d")
        suite.unpack(list(filter(wanted.match, suite.closure("linux-image-amd64"))), root)
        [modules] = root.glob("lib/modules/*")
        for unused in UNUSED:
            shutil.rmtree(modules / "kernel" / unused)
        call(parts.userland() / "bin/depmod", "--basedir", root, modules.name)

    return cached(f"linux-{kernel}", (SUITES[kernel], UNUSED), build) / "root"


def _build_initramfs(folder: Path, modules: Path) -> None:
    tree, busybox = folder / "tree", parts.userland() / "root/usr/bin/busybox"
    (tree / "boot").mkdir(parents=True)
    shutil.copy(busybox, tree / "boot")
    shutil.copy(INIT, tree / "init")
    (tree / "etc").mkdir()
    shutil.copy(parts.userland() / "root/etc/ld.so.cache", tree / "etc")
    for position, module in enumerate(_load_order(modules)):
        data = module.read_bytes()
        plain = lzma.decompress(data) if module.suffix == ".xz" else data
        (tree / f"boot/{position:02}.ko").write_bytes(plain)
    call(busybox, "sh", "-c", "find . | cpio -o -H newc >../initramfs", cwd=tree)


def _load_order(modules: Path) -> list[Path]:
    order: list[str] = []
    for line in (modules / "modules.dep").read_text().splitlines():
        module, _, needs = line.partition(":")
        if Path(module).name.split(".")[0] in BOOT_MODULES:
            order += [*reversed(needs.split()), module]
    return [modules / module for module in dict.fromkeys(order)]


class _Sources:
    """One folder of Linux 6.1's source, with what it takes to build modules from it."""

    def __init__(self, root: Path, subtree: str) -> None:
        require("make", "gcc", "tar", "xz")
        release = image("6.1").modules.name
        headers = [
            f"linux-headers-{release}",
            f"linux-headers-{release}".replace("amd64", "common"),
        ]
        packages = [*headers, "linux-kbuild-6.1", "linux-source-6.1", "libelf1"]
        Suite(SUITES["6.1"]).unpack(packages, root)
        sources, member = root / "usr/src", f"linux-source-6.1/{subtree}"
        call("tar", "-xf", "linux-source-6.1.tar.xz", "--occurrence", member, cwd=sources)
        self._root, self.folder = root, sources / member
        self._built, self._common = (sources / name for name in headers)

    def make(self, module: str, setting: str) -> Path:
        call(
            *("env", f"LD_LIBRARY_PATH={self._root / LIBRARIES}"),
            *("make", "-C", self._built, "-f", self._common / "Makefile", f"M={self.folder}"),
            *("CC=gcc", setting, module),
        )
        return self.folder / module


def no_iommu_vfio() -> Path:
    """`vfio.ko` for 6.1 with no-IOMMU mode, which Debian's own build leaves out."""

    def build(folder: Path) -> None:
        sources = _Sources(folder / "root", "drivers/vfio")
        shutil.copy(sources.make("vfio.ko", "KCFLAGS=-DCONFIG_VFIO_NOIOMMU=1"), folder)
        shutil.rmtree(folder / "root")

    return cached("vfio-no-iommu", _packages("6.1"), build) / "vfio.ko"


def siw(*, crc: bool) -> Path:
    """`siw.ko` for 6.1, which Debian does not build. Whether it asks for CRCs is a constant."""

    def build(folder: Path) -> None:
        sources = _Sources(folder / "root", "drivers/infiniband/sw/siw")
        shutil.copy(sources.make("siw.ko", "CONFIG_RDMA_SIW=m"), folder / "stock.ko")
        main, constant = sources.folder / "siw_main.c", "const bool mpa_crc_required"
        assert f"{constant};" in main.read_text()
        main.write_text(main.read_text().replace(f"{constant};", f"{constant} = true;"))
        shutil.copy(sources.make("siw.ko", "CONFIG_RDMA_SIW=m"), folder / "crc.ko")
        shutil.rmtree(folder / "root")

    return cached("siw", _packages("6.1"), build) / ("crc.ko" if crc else "stock.ko")
