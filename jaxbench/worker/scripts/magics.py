"""Stands in for IPython in a notebook or a pasted session, whose magics the parent translated."""

import ast
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from time import perf_counter
from types import FrameType, SimpleNamespace
from typing import Any

from jaxbench.output import write_stderr
from jaxbench.worker.scripts.clocks import Clocks
from jaxbench.worker.scripts.frames import find_user_site
from jaxbench.worker.scripts.source_statement import SourceStatement

_TIMEIT_OPTIONS = re.compile(r"\s*(?:-[qotc]*(?:[nrp]\s*\d+|v\s+\w+)\s+|-[qotc]+(?:\s+|$))*")


class Shell:
    """The result of `get_ipython()`. It runs the timing magics, and never a shell command.

    `capture_statement` takes the magic's name and a `SourceStatement`, and returns the context in
    which to run that statement.
    """

    def __init__(
        self, clocks: Clocks, capture_statement: Callable[..., AbstractContextManager[Any]]
    ) -> None:
        self._clocks, self._capture_statement = clocks, capture_statement

    def run_line_magic(self, name: str, line: str) -> Any:
        if name in ("timeit", "time"):
            return self._time_statement(name, _drop_options(name, line), "", sys._getframe(1))
        if name in ("env", "set_env") and (
            match := re.fullmatch(r"(\w+)[= ]\s*(.*)", line.strip())
        ):
            os.environ[match[1]] = match[2]
        elif name not in ("matplotlib", "load_ext", "autoreload", "config"):
            self.system(f"%{name} {line}")
        return None

    def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
        if name in ("timeit", "time"):
            return self._time_statement(
                name, "\n" + cell, _drop_options(name, line), sys._getframe(1)
            )
        if name == "writefile":
            *flags, file = shlex.split(line)
            with Path(file).open("a" if flags else "w", encoding="utf-8") as stream:
                return stream.write(cell)
        return self.system(f"%%{name} {line}")

    def system(self, command: str) -> list[str]:
        write_stderr(f"jaxbench: skipped {command.strip()!r}\n")
        return []

    getoutput = system

    def _time_statement(self, name: str, source: str, setup: str, frame: FrameType) -> Any:
        """Run the statement once. `%timeit` would run it for seconds, whatever its speed."""
        namespace, variables, site = frame.f_globals, frame.f_locals, find_user_site(frame)
        local_values = {} if variables is namespace else variables
        statement = SourceStatement(source.strip(), namespace, setup.strip(), local_values)
        is_timeit = name == "timeit"
        # A capture would import JAX before the cell configures it, and cannot repeat `import *`.
        imports = [
            node.name for node in ast.walk(ast.parse(statement.source)) if type(node) is ast.alias
        ]
        is_setup = imports and ("*" in imports or "jax" not in sys.modules)
        if not is_timeit and (is_setup or "get_ipython()." in source):  # nested magics have rows
            return _run_source(source, frame)
        with self._capture_statement(name, statement):
            start = self._clocks.annotate_reading(perf_counter(), site)
            value = next(iter(statement)) if is_timeit else _run_source(source, frame)
            end = self._clocks.annotate_reading(perf_counter(), site)
            if is_timeit:  # IPython discards its first calls
                start.details = start.details._replace(compile_seconds=end.details.compile_seconds)
            seconds = end - start
        if not is_timeit:
            return value
        statistics = dict.fromkeys(("average", "best", "worst"), seconds)
        return SimpleNamespace(
            **statistics,
            stdev=0.0,
            compile_time=0.0,
            loops=1,
            repeat=1,
            timings=[seconds],
            all_runs=[seconds],
        )


def _drop_options(name: str, line: str) -> str:
    options = _TIMEIT_OPTIONS.match(line + " ") if name == "timeit" else None
    return line[options.end() if options else 0 :]


def _run_source(source: str, frame: FrameType) -> Any:
    """Run `source` in the scope of `frame`, and return the value of a final expression."""
    file = frame.f_code.co_filename
    module = ast.increment_lineno(ast.parse(source.lstrip(" ")), frame.f_lineno - 1)
    last_node = module.body.pop() if module.body and type(module.body[-1]) is ast.Expr else None
    exec(compile(module, file, "exec"), frame.f_globals, frame.f_locals)
    if not isinstance(last_node, ast.Expr):
        return None
    code = compile(ast.Expression(last_node.value), file, "eval")
    return eval(code, frame.f_globals, frame.f_locals)
