"""Implements `jb.main()` for a notebook or a REPL, which has no script to re-execute."""

from typing import Any

from jaxbench.api.bench_export import EXPORTED_BENCH_PATH, export_cases, list_latest_families
from jaxbench.cli.parser import Parser
from jaxbench.commands.run.cli import run


def run_registered_cases(argv: list[str], script_globals: dict[str, Any] | None) -> None:
    """Time the registered families with the flags in `argv`, and print the table.

    `script_globals` is the namespace of a file that is run with `%run`. If that file defines
    families, those from other files and cells are excluded.
    """
    families = list_latest_families()
    if script_globals:
        script_families = [
            family
            for family in families
            if getattr(family.factory, "__globals__", script_globals) is script_globals
        ]
        families = script_families or families
    with export_cases("", {}, None, families) as command_options:
        del command_options["device"]
        run(Parser("run", ""), [EXPORTED_BENCH_PATH, *argv], **command_options)
