"""Tests of the dependencies between the package's modules."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def build_import_graph():
    """Map each module's name to the modules of the package that it imports, lazily or not."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "jaxbench").rglob("[!_]*.py")
    }
    return {
        name: paths.keys()
        & {
            imported_name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
            for imported_name in (node.module, f"{node.module}.{alias.name}")
        }
        for name, path in paths.items()
    }


def test_modules_have_no_import_cycle():
    graph = build_import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 100


def test_only_api_and_other_commands_import_commands():
    importing_packages = {
        name.split(".")[1]
        for name, imported_names in build_import_graph().items()
        if any(imported_name.startswith("jaxbench.commands.") for imported_name in imported_names)
    }
    assert importing_packages == {"api", "commands"}
