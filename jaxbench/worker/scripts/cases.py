"""Defines the cases that repeat a jitted call or a statement of a script."""

from collections.abc import Callable, Iterator
from itertools import repeat, starmap
from typing import Any

import jax

from jaxbench.define.case import Case
from jaxbench.define.scope import Scope
from jaxbench.worker.guards.arrays import list_arrays
from jaxbench.worker.guards.captures import list_captured_leaves
from jaxbench.worker.guards.monitoring import MAX_RECENT_PROGRAMS
from jaxbench.worker.scripts.bindings import Bindings
from jaxbench.worker.scripts.dispatches import DispatchLog, list_pending_arrays


class CapturedCase(Case):
    """A call that is timed exactly as its script made it. A guard adds a note, and never fails it.

    `variables` are the values that the call reads besides `args`. `stage_seconds` is the compile
    time of the script's own call, or None if the call has not been made.
    """

    is_captured = True

    def __init__(
        self,
        fn: Callable[..., Any],
        *args: Any,
        variables: Any = (),
        scope: Scope | None = None,
        stage_seconds: dict[str, float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(fn, *args, jit=False, allow="cached", **options)
        self.variables, self.stage_seconds = variables, stage_seconds
        self.scope = scope or self.scope

    @property
    def inputs(self) -> list[Any]:
        return [*self.args, *list_arrays(list_captured_leaves(list(self.variables)))]


def iter_call_results(fn: Callable[[], Any]) -> Iterator[Any]:
    return starmap(fn, repeat(()))


class StatementCall:
    """A function that runs a statement once, so that waiting for its result waits for all its work.

    `make_iterator` returns an iterator that runs the statement for each item. `bindings` are
    restored whenever another statement has run in between.
    """

    __slots__ = ("__call__", "__dict__")  # so that a call can go straight to the iterator

    def __init__(
        self, make_iterator: Callable[[], Iterator[Any]], bindings: Bindings | None = None
    ) -> None:
        self._make_iterator, self._bindings = make_iterator, bindings
        self._run: Callable[[], Any] = self._start
        self._suspend()

    def _suspend(self) -> None:
        self.__call__: Callable[[], Any] = self._resume

    def _resume(self) -> Any:
        if self._bindings:
            self._bindings.restore(on_replaced=self._suspend)
        self.__call__ = self._run
        return self._run()

    def _start(self) -> Any:
        """Run the statement, and choose the cheapest way to wait for the work that it does."""
        get_next_value, log = self._make_iterator().__next__, DispatchLog(MAX_RECENT_PROGRAMS)
        outputs = log.outputs

        def run_and_wait() -> Any:
            with log:
                value = get_next_value()
            while outputs:
                _wait_for_output(outputs.pop())
            return value

        with log:
            value = jax.block_until_ready(get_next_value())
        value_ids = set(map(id, jax.tree.leaves(value)))
        has_last_output = not outputs or value_ids & set(map(id, jax.tree.leaves(outputs[-1])))
        is_covered = has_last_output and not list_pending_arrays(outputs)
        self._run = self.__call__ = get_next_value if is_covered else run_and_wait
        while outputs:
            _wait_for_output(outputs.pop())
        return value


def _wait_for_output(output: Any) -> None:
    for leaf in (output,) if hasattr(output, "is_deleted") else jax.tree_util.tree_leaves(output):
        # A later call may have donated the array.
        if hasattr(leaf, "is_deleted") and not leaf.is_deleted():
            leaf.block_until_ready()


def build_statement_case(call: StatementCall, **options: Any) -> CapturedCase:
    # A statement's value may be any object, of which only the arrays can be compared.
    return CapturedCase(call, compare=list_arrays, **options)
