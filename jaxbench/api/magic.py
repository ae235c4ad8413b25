"""Implements `%jaxbench`, which times one statement or compares two."""

import ast
import re
from typing import Any

from IPython.core.error import UsageError as MagicUsageError
from IPython.core.magic import needs_local_scope, no_var_expand

from jaxbench.api.functions import compare, measure
from jaxbench.api.results import Measurement, Outcome
from jaxbench.errors import CaseError, UsageError
from jaxbench.worker.scripts.cases import (
    CapturedCase,
    StatementCall,
    build_statement_case,
)
from jaxbench.worker.scripts.source_statement import SourceStatement

_USAGE = "write `%jaxbench f(x)`, `%jaxbench f(x) vs g(x)`, or `%%jaxbench` above the code"


def register_magic(shell: Any) -> None:
    @no_var_expand
    @needs_local_scope
    def jaxbench(
        line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> Measurement | Outcome:
        """Time a statement, without its compilation and with the work that it dispatches.

        %jaxbench f(x)
        %jaxbench f(x) vs g(x)

        As a cell magic, it times its cell, or compares the two expressions that the cell holds.
        """
        variables = shell.user_ns | (local_ns or {})
        sources = split_statements(line, cell)
        cases = [_build_case(source, variables) for source in sources]
        try:
            if len(cases) == 1:
                return measure(cases[0], repetitions=1)
            return compare(*cases)
        except (CaseError, UsageError) as error:
            raise MagicUsageError(str(error)) from None

    shell.register_magic_function(jaxbench, "line_cell")


def split_statements(line: str, cell: str | None) -> list[str]:
    """Return the one or two statements of a magic. Python has no operator `vs`, so none is cut."""
    text = f"{line}\n{cell or ''}".strip()
    splits = [
        [text],
        *([text[: gap.start()], text[gap.end() :]] for gap in re.finditer(r"\s+vs\.?\s+", text)),
    ]
    errors = []
    for sources in splits:
        try:
            bodies = [ast.parse(source).body for source in sources]
        except SyntaxError as error:
            errors.append(error.msg)
            continue
        if not all(bodies):
            raise MagicUsageError(f"the statement is empty; {_USAGE}")
        if cell and [type(node) for node in bodies[0]] == [ast.Expr] * 2 and len(sources) == 1:
            return list(map(ast.unparse, bodies[0]))
        return sources
    raise MagicUsageError(f"{errors[0]} in {text!r}; {_USAGE}")


def _build_case(source: str, variables: dict[str, Any]) -> CapturedCase:
    """Return a case for `source` that holds only the variables it names, which are pickled."""
    statement = SourceStatement(source, {})
    statement.namespace.update(
        {name: variables[name] for name in statement.names if name in variables}
    )
    call: Any = StatementCall(statement.__iter__)
    call.__name__ = " ".join(source.split())
    return build_statement_case(
        call, variables=[value for _, value in sorted(statement.namespace.items())]
    )
