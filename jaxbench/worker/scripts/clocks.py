"""Replaces Python's clocks for a script, to see which intervals its own timers measure.

A reading is a number that remembers JAX's progress. Subtracting two readings is a measurement.
"""

import ast
import linecache
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from time import perf_counter
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

from jaxbench.worker.scripts.findings import Findings, Progress, TimerReading
from jaxbench.worker.scripts.frames import Site, is_user_source

_CLOCK_NAMES = ("time", "perf_counter", "monotonic", "process_time")
MAX_READINGS = 50  # that are annotated for each call of a clock in the source; each costs 20 µs


class _Reading:
    findings: Findings
    details: TimerReading
    plain_type: Any

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, _Reading):
            self.findings.record_interval(other.details, self.details)
        return self.plain_type.__sub__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.plain_type, (self + 0,)  # type: ignore[operator]


class _FloatReading(_Reading, float):  # type: ignore[misc]
    plain_type = float


class _IntegerReading(_Reading, int):  # type: ignore[misc]
    plain_type = int


class Clocks:
    """The replaced clocks. Assign `read_progress` once the script has imported JAX."""

    def __init__(
        self, findings: Findings, exclude_time: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._findings, self.exclude_time, self.is_active = findings, exclude_time, True
        self.read_progress: Callable[[], Progress] = Progress

    def list_patches(self) -> list[AbstractContextManager[Any]]:
        names = [name + suffix for name in _CLOCK_NAMES for suffix in ("", "_ns")]
        return [
            patch.object(module, name, _Clock(self, module, name))
            for module, name in [*((time, name) for name in names), (timeit, "default_timer")]
        ]

    def annotate_reading(self, value: Any, site: Site, is_repeated: bool = False) -> Any:
        """Return the number `value`, which a clock has just returned, as a reading at `site`."""
        if type(value) not in (int, float):
            return value
        reading: Any = (_FloatReading if type(value) is float else _IntegerReading)(value)
        reading.findings = findings = self._findings
        reading.details = TimerReading(
            site, perf_counter(), findings.compile_seconds, self.read_progress(), is_repeated
        )
        return reading


class _Clock:
    """A class instead of a function, which would become a method as an attribute of a class."""

    def __init__(self, clocks: Clocks, module: ModuleType, name: str) -> None:
        self._clocks, self.__wrapped__ = clocks, getattr(module, name)
        self.__module__, self.__name__ = module.__name__, name
        self._remaining_counts: dict[tuple[CodeType, int], int] = {}  # by calling instruction

    def __call__(self) -> Any:
        value, frame = self.__wrapped__(), sys._getframe(1)
        if (count := self._remaining_counts.get(key := (frame.f_code, frame.f_lasti))) == 0:
            return value
        site = frame.f_code.co_filename, frame.f_lineno
        with self._clocks.exclude_time():
            if count is None:
                count = MAX_READINGS if site[1] in _find_timer_lines(site[0]) else 0
            self._remaining_counts[key] = max(0, count - 1)
            return (
                self._clocks.annotate_reading(value, site)
                if count and self._clocks.is_active
                else value
            )

    def __reduce__(self) -> str:
        return self.__name__


@cache
def _find_timer_lines(file: str) -> set[int]:
    """Return the user's lines whose clock readings may reach a subtraction.

    Any other reading stays a plain number, which strict serializers such as msgpack require.
    """
    if not is_user_source(file):
        return set()
    nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    subtractions = [node for node in nodes if isinstance(getattr(node, "op", None), ast.Sub)]
    operand_names = {name for node in subtractions for name in _list_names(node)}
    timer_nodes: list[Any] = subtractions + [
        node for node in nodes if isinstance(node, ast.Return | ast.Lambda)
    ]
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        else:
            is_append = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "append"
            targets = [node.func] if is_append else []  # type: ignore[attr-defined]
        if any(operand_names.intersection(_list_names(target)) for target in targets):
            timer_nodes.append(node)
    return {line for node in timer_nodes for line in range(node.lineno, node.end_lineno + 1)}


def _list_names(root: ast.AST) -> list[str]:
    return [name for node in ast.walk(root) if (name := getattr(node, "id", None))]
