"""Determines whether an edit to a bench file changed the definition of a benchmark family."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxbench.results.origin import hash_json

_WHOLE_FILE_KEY = ""


def hash_definitions(file: Path) -> dict[str, str]:
    """Return a digest for each decorated top-level function in `file`, keyed by family name.

    A digest covers the function and the top-level definitions that it uses. The key "" has the
    digest of the whole file. Return {} if `file` cannot be read or parsed.
    """
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # the side's interpreter may accept newer syntax
        return {}
    bindings: dict[str, list[ast.AST]] = {}
    for name, node in (
        name_and_node for statement in body for name_and_node in _iter_bindings(statement)
    ):
        bindings.setdefault(name, []).append(node)
    digests_by_family = {_WHOLE_FILE_KEY: hash_json(list(map(ast.dump, body)))}
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            digests_by_family[_get_family_name(node)] = hash_json(
                sorted(map(ast.dump, _collect_dependencies(node, bindings)))
            )
    return digests_by_family


def is_redefined(family: str, before: Mapping[str, str], after: Mapping[str, str]) -> bool:
    """Return whether the digest of `family` differs between `before` and `after`.

    `before` and `after` are results of `hash_definitions`. A family that is not a decorated
    function uses the digest of the whole file. Return False if either digest is missing.
    """
    before_digest, after_digest = (
        digests.get(family, digests.get(_WHOLE_FILE_KEY)) for digests in (before, after)
    )
    return bool(before_digest and after_digest and before_digest != after_digest)


def _iter_bindings(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """Yield (name, node) for each name that `statement` may define or modify."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name, statement
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        yield from ((alias.asname or alias.name, alias) for alias in statement.names)
    else:  # an assignment affects its targets; other statements may modify any name they use
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement]
        yield from ((name, statement) for target in targets for name in _collect_names(target))


def _collect_names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _collect_dependencies(root: ast.AST, bindings: Mapping[str, list[ast.AST]]) -> set[ast.AST]:
    """Return `root` and the nodes in `bindings` that it depends on, transitively."""
    visited, pending_nodes = {root}, [root]
    while pending_nodes:
        unvisited = {
            node for name in _collect_names(pending_nodes.pop()) for node in bindings.get(name, ())
        } - visited
        visited |= unvisited
        pending_nodes += unvisited
    return visited


def _get_family_name(function: ast.FunctionDef) -> str:
    """Return the literal `name=` argument of a decorator, or else the name of `function`."""
    calls = (decorator for decorator in function.decorator_list if isinstance(decorator, ast.Call))
    name_nodes = (
        keyword.value for call in calls for keyword in call.keywords if keyword.arg == "name"
    )
    return next(
        (str(node.value) for node in name_nodes if isinstance(node, ast.Constant)), function.name
    )
