"""Runs the vendor-neutral tests of rdma-core in `tests`, and writes their verdicts to a file."""

import importlib
import json
import random
import re
import sys
import unittest
from pathlib import Path

VENDORS = re.compile("mlx5|efa|irdma|cuda")


def main() -> None:
    pattern = re.compile(sys.argv.pop())
    sys.path[:0] = [".", "tests"]
    random.seed(0)
    importlib.import_module("args_parser").parser.parse_args()
    verdicts = {}
    for path in sorted(Path("tests").glob("test_*.py")):
        if VENDORS.search(path.stem) or not pattern.search(path.stem):
            continue
        module = importlib.import_module(f"tests.{path.stem}")
        for suite in unittest.defaultTestLoader.loadTestsFromModule(module):
            assert isinstance(suite, unittest.TestSuite)
            for case in suite:
                assert isinstance(case, unittest.TestCase)
                print(case.id(), file=sys.stderr, flush=True)  # For a crash or a hang.
                result = unittest.TestResult()
                case.run(result)
                reasons = [("failed", why) for _, why in result.errors + result.failures]
                reasons += [("skipped", why) for _, why in result.skipped]
                verdicts[case.id().rpartition(".")[2]] = reasons[0] if reasons else ("passed", "")
    Path("verdicts.json").write_text(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    main()
