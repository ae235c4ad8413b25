"""Captures the statements that a script gives to `timeit`, `%timeit` and `%time`."""

import ast
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType
from typing import Any

from jaxbench.define.case import Case
from jaxbench.worker.scripts.bindings import Bindings
from jaxbench.worker.scripts.captures import MAX_STATEMENT_ROWS, Capture
from jaxbench.worker.scripts.cases import (
    StatementCall,
    build_statement_case,
    iter_call_results,
)
from jaxbench.worker.scripts.frames import find_user_site
from jaxbench.worker.scripts.jits import JitRecorder, unwrap_jit
from jaxbench.worker.scripts.signatures import (
    Signature,
    format_label,
    get_function_name,
)
from jaxbench.worker.scripts.source_statement import SourceStatement

_KEPT_PUNCTUATION = ".,;+-*@=()[]"


@contextmanager
def capture_statement(
    recorder: JitRecorder,
    timer_name: str,
    statement: SourceStatement | Callable[[], Any],
    setup: Callable[[], Any] = lambda: None,
) -> Iterator[None]:
    """Capture `statement` with its present variables. The script runs it inside this context."""
    with recorder.inspect_script():
        capture = _add_capture(recorder, timer_name, statement, setup)
    start_index = len(recorder.log.intervals)
    try:
        yield
    except BaseException as error:
        if capture:
            capture.skip_for_error(error)
        raise
    if capture:
        recorder.finish_capture(capture, [], start_index)


def format_statement_name(timer_name: str, source: str) -> str:
    text = source.replace(".block_until_ready()", "").strip().replace("\n", ";")
    return f"{timer_name}:{format_label(text, _KEPT_PUNCTUATION)}"


def _add_capture(
    recorder: JitRecorder,
    timer_name: str,
    statement: SourceStatement | Callable[[], Any],
    setup: Callable[[], Any],
) -> Capture | None:
    if isinstance(statement, SourceStatement):
        text, make_iterator = ast.unparse(ast.parse(statement.source)), statement.__iter__
        # The setup of `timeit` imports its variables from the script.
        is_imported = statement.namespace.get("__name__") == "timeit"
        namespace = vars(sys.modules["__main__"]) if is_imported else statement.namespace
        roots = {"setup": statement.setup or setup, **statement.local_values}
        bindings = Bindings(roots, namespace, statement.names)
    else:
        text, make_iterator = _describe_function(statement), partial(iter_call_results, statement)
        bindings = Bindings({"function": statement, "setup": setup})
    signature = Signature().add_bindings(bindings)
    name = format_statement_name(timer_name, text)
    family_key = name, find_user_site(sys._getframe())
    family = recorder.store.get_family(family_key, name, MAX_STATEMENT_ROWS)
    if (key := recorder.store.add_variant(family, signature)) is None:
        return None

    def make_case(capture: Capture) -> Case:
        bindings.values[:] = map(unwrap_jit, bindings.values)
        bindings.restore()
        setup()
        return build_statement_case(
            StatementCall(make_iterator, bindings),
            variables=capture.list_values(),
            scope=capture.scope,
            stage_seconds=capture.stage_seconds,
        )

    capture = Capture(signature, bindings, make_case, bindings.values, key)
    recorder.store.add_capture(family, capture)
    return capture


def _describe_function(fn: Any) -> str:
    """Return the name of `fn`, or the source of its body if it is a lambda."""
    name = get_function_name(fn)
    return (
        _find_lambda_body(fn.__code__) if name == "<lambda>" and hasattr(fn, "__code__") else name
    )


@cache
def _find_lambda_body(code: CodeType) -> str:
    bodies = (
        ast.unparse(node.body)
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    )
    return next(bodies, "lambda")
