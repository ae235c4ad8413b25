"""Detect from its source whether a target is a pytest suite or a bench file."""

import ast
from contextlib import suppress
from pathlib import Path

# The names of the fixtures, and also of the marks, of pytest-benchmark and pytest-codspeed.
BENCHMARK_NAMES = ("benchmark", "codspeed_benchmark")
_FIXTURE_NAMES = (*BENCHMARK_NAMES, "benchmark_weave")


def is_pytest_target(target: Path) -> bool:
    """Return whether `target` is a pytest suite, without running it.

    A suite is a directory, or a file with a test that uses a benchmark fixture. Another file
    with tests is a suite if it imports pytest or is named test_*.py or *_test.py, unless it imports
    jaxbench or google_benchmark.
    """
    if target.is_dir():
        return True
    nodes: list[ast.AST] = []
    with suppress(OSError, SyntaxError, ValueError):  # These are reported when the file runs.
        nodes += ast.walk(ast.parse(target.read_bytes()))
    imported_modules = {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    imported_modules |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    tests = [
        node for node in nodes if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]
    if any(arg.arg in _FIXTURE_NAMES for test in tests for arg in test.args.args):
        return True
    is_bench_file = any(
        name.partition(".")[0] in ("jaxbench", "google_benchmark") for name in imported_modules
    )
    is_test_module = (
        "pytest" in imported_modules or target.match("test_*.py") or target.match("*_test.py")
    )
    return not is_bench_file and is_test_module and bool(tests)
