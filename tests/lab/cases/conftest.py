"""The fixtures, and what happens when a case fails or cannot run."""

import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab import Lab, UnavailableError
from lab.cache import TARGET
from lab.libenara import Library, install
from lab.shell import read_text

FOLDER = pytest.StashKey[Path]()
# The exit status that tells tests/run that this machine cannot run the whole stage.
UNAVAILABLE = 77


@pytest.fixture
def lab(request: pytest.FixtureRequest) -> Iterator[Lab]:
    # Not pytest's tmp_path, which is too long for the name of a socket.
    with tempfile.TemporaryDirectory(prefix="enara-lab-") as name, ExitStack() as cleanup:
        folder = request.node.stash[FOLDER] = Path(name)
        folder.chmod(0o755)
        yield Lab(folder, cleanup)


@pytest.fixture(scope="session")
def libenara() -> Iterator[Library]:
    with tempfile.TemporaryDirectory(prefix="enara-c-") as prefix:
        yield install(Path(prefix))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo and call.excinfo.errisinstance(UnavailableError):
        if os.environ.get("CI") != "true":
            report.outcome = "skipped"
            report.longrepr = (item.nodeid, 0, f"left out {item.name}: {call.excinfo.value}")
    elif report.failed and (folder := item.stash.get(FOLDER, None)) and folder.exists():
        _keep_evidence(folder, item.name, report)
    return report


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    """A run that skipped cases is incomplete, not passed."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == pytest.ExitCode.OK and reporter and "skipped" in reporter.stats:
        session.exitstatus = UNAVAILABLE


def _keep_evidence(folder: Path, case: str, report: pytest.TestReport) -> None:
    kept = TARGET / "lab-failures" / re.sub(r"[^\w.-]+", "-", case).strip("-")
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("socket", "*.sock", "faults"))
    for console in kept.glob("*/console.log"):
        report.sections.append((f"{console.parent.name} console", read_text(console)[-4000:]))
    report.sections.append(("consoles, commands and their output", f"kept in {kept}"))
