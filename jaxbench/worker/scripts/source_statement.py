"""Compiles the source of a statement to a loop that yields the values which it computes."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any


class SourceStatement:
    """An iterable that runs `setup`, and then runs `source` and yields its values, repeatedly.

    The values are those of its expressions and of the variables that it assigns. As in `timeit`,
    an assignment is local. `local_values` are visible in addition to `namespace`.
    """

    def __init__(
        self,
        source: str,
        namespace: dict[str, Any],
        setup: str = "",
        local_values: Mapping[str, Any] = {},
    ) -> None:
        self.source, self.namespace, self.setup = source, namespace, setup
        nodes = [*ast.walk(ast.parse(source)), *ast.walk(ast.parse(setup))]
        self.names = list(
            dict.fromkeys(
                node.id if isinstance(node, ast.Name) else node.name
                for node in nodes
                if isinstance(node, ast.Name | ast.alias)
            )
        )
        self.local_values = {
            name: local_values[name] for name in self.names if name in local_values
        }

    def __iter__(self) -> Iterator[Any]:
        body, values = ast.parse(self.source).body, list[ast.expr]()
        last_values = [body.pop().value] if body and isinstance(body[-1], ast.Expr) else []  # type: ignore[attr-defined]
        for index, node in enumerate(body):
            if isinstance(node, ast.Expr):
                body[index] = node = ast.Assign(
                    [ast.Name(f"_value{index}", ast.Store())], node.value
                )
            if isinstance(node, ast.Assign | ast.AugAssign):
                values += [ast.Name(name, ast.Load()) for name in _list_assigned_names(node)]
        values += last_values
        body.append(
            ast.Expr(ast.Yield(values[0] if len(values) == 1 else ast.Tuple(values, ast.Load())))
        )
        assigned_names = {name for node in body for name in _list_assigned_names(node, True)}
        arguments = {name: self.namespace[name] for name in assigned_names & self.namespace.keys()}
        arguments |= self.local_values
        module: Any = ast.parse(f"def repeat({', '.join(arguments)}):\n while True: pass")
        module.body[0].body[0].body = body
        module.body[0].body[:0] = ast.parse(self.setup).body
        definitions: dict[str, Any] = {}
        code = compile(ast.fix_missing_locations(module), "<statement>", "exec")
        exec(code, self.namespace, definitions)
        return definitions["repeat"](**arguments)


def _list_assigned_names(node: Any, is_nested: bool = False) -> list[str]:
    """Return the variables that `node` assigns: in its targets, or with `is_nested` anywhere."""
    roots = [node] if is_nested else getattr(node, "targets", None) or [node.target]
    return [
        child.id
        for root in roots
        for child in ast.walk(root)
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
    ]
