"""enara.h and libenara, as C and C++ programs meet them. test_examples.py has more traffic."""

import re
import subprocess

import pytest

from lab import Lab, c_declarations
from lab.libenara import CHECKS, CRATE, WARNINGS, Library
from lab.programs import peer
from lab.shell import call
from lab.veth import wire

HEADER = re.sub(r"/\*.*?\*/", "", (CRATE / "include/enara.h").read_text(), flags=re.DOTALL)
RUST = "".join(path.read_text() for path in sorted(CRATE.glob("src/**/*.rs")))


def complaints(source: str, *compiler: str) -> str:
    command = [*compiler, *WARNINGS, f"-I{CRATE}/include", "-fsyntax-only", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    return done.stderr


@pytest.mark.parametrize(
    "compiler", ["gcc -xc -std=c99 -Wstrict-prototypes", "g++ -xc++ -std=c++17 -Wold-style-cast"]
)
def test_the_header_compiles_without_a_warning(compiler: str) -> None:
    # A struct with padding could not tell a new field from garbage.
    more = ("-Wconversion", "-Wshadow", "-Wundef", "-Wpadded")
    assert complaints("#include <enara.h>\n#include <enara.h>\n", *compiler.split(), *more) == ""


def test_the_header_declares_what_the_rust_defines() -> None:
    def check(rust: str) -> str:
        return complaints(c_declarations.as_c(rust), "gcc", "-xc", "-Wno-array-parameter")

    assert check(RUST) == ""
    constants = {name for name, _ in c_declarations.CONSTANT.findall(RUST)}
    assert set(re.findall(r"(ENARA_\w+) =", HEADER)) == constants
    records = {name for _, name, _ in c_declarations.RECORD.findall(RUST)}
    assert set(re.findall(r"(?:struct|union) (\w+) \{", HEADER)) == records
    for old, new in [
        ("ENARA_FORCE: u32 = 0x2", "ENARA_FORCE: u32 = 0x3"),
        ("mss: u16", "mss: u32"),
        ("code: i32", "code: u32"),
        ("rx_ring: u32,\n    tx_ring: u32", "tx_ring: u32,\n    rx_ring: u32"),
    ]:
        assert "error" in check(RUST.replace(old, new)), new


def test_the_libraries_export_the_headers_calls_and_no_more(libenara: Library) -> None:
    def defined(library: str, *options: str) -> list[str]:
        listing = call("nm", "--defined-only", "-g", *options, libenara.prefix / "lib" / library)
        return sorted(re.findall(r"^\w+ [^A] (\S+)$", listing, re.MULTILINE))

    declared = sorted(re.findall(r"^(?!static)\w[\w *]*?(enara_\w+)\(", HEADER, re.MULTILINE))
    assert declared == sorted(name for name, _, _ in c_declarations.FUNCTION.findall(RUST))
    assert declared == defined("libenara.a")
    assert declared == [it.partition("@@ENARA_")[0] for it in defined("libenara.so", "-D")]
    assert all("@@ENARA_" in it for it in defined("libenara.so", "-D"))


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_a_program_links_through_pkg_config(lab: Lab, libenara: Library, static: bool) -> None:
    libenara.check_the_echo(lab.host, lab.folder, static=static)
    # Catching a panic needs the unwinding tables, which must have survived the linking.
    misuse = libenara.build(CHECKS / "enara_misuse.c", lab.folder, static=static)
    assert "unreachable" in lab.host.run(f"{misuse} panic").stderr


def test_the_manuals_program_runs_as_c_and_as_cpp(lab: Lab, libenara: Library) -> None:
    manual = (CRATE / "../../docs/c.md").read_text()
    for name in ("manual.c", "manual.cpp"):
        (lab.folder / name).write_text(re.findall(r"```c\n(.*?)```", manual, re.DOTALL)[0])
        program = libenara.build(lab.folder / name, lab.folder)
        assert lab.host.run(f"timeout 0.5 {program} model", check=False).status == 124
        assert "is not a device" in lab.host.run(f"{program} wrong", check=False).stderr
    assert set(re.findall(r"`(enara_\w+)", manual)) <= set(re.findall(r"enara_\w+", HEADER))


@pytest.mark.parametrize("name", ["enara_calls.c", "enara_misuse.c"])
def test_the_calls_keep_their_contracts(lab: Lab, libenara: Library, name: str) -> None:
    program = libenara.build(CHECKS / name, lab.folder, "-O2", "-DDEBUG_LIBRARY")
    result = lab.host.run(str(program))
    assert result.stdout.endswith(f"passed on {libenara.pkg_config('--modversion')[0]}\n")
    assert result.stderr == ""


@pytest.mark.parametrize("carrier", ["model", "xdp"])
def test_the_tcp_calls_keep_theirs(lab: Lab, libenara: Library, carrier: str) -> None:
    device, far = wire(lab, carrier)
    far.start(peer(lab, "tcp_server 7")).wait_for("listening")
    result = lab.host.run(f"{libenara.build(CHECKS / 'enara_tcp.c', lab.folder, '-O2')} {device}")
    assert result.stdout.endswith("passed\n")
    assert result.stderr == ""
