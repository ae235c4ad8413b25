"""Build the options with which `compare --confirm` times the code of two saved runs."""

from collections.abc import Sequence
from typing import Any

from jaxbench.analysis.cases import group_rows_by_case
from jaxbench.analysis.suggestions import build_filter_regex
from jaxbench.commands.ab.command import AbOptions
from jaxbench.errors import UsageError
from jaxbench.formats.read import read_run
from jaxbench.results.origin import describe_differences
from jaxbench.sides.snapshot import load_snapshot


def build_confirmation_options(paths: Sequence[str]) -> dict[str, Any]:
    """Return the `AbOptions` fields that compare the code snapshots of the two runs at `paths`.

    Raise UsageError unless `paths` are two files, each run has one bench file, their saved flags
    differ at most in the filter, no bench file argument is masked, and they have a case in common.
    """
    if len(paths) != 2 or "-" in paths:
        raise UsageError(
            f"--confirm takes the files of two runs, not standard input; got {' '.join(paths)}"
        )
    before, after = (load_snapshot(path)[0] for path in paths)
    if len(before.benches) > 1 or len(after.benches) > 1:
        raise UsageError(
            "--confirm takes runs of one bench file, but the runs have "
            f"{len(before.benches)} and {len(after.benches)}; omit --confirm to get a jaxbench ab "
            "command for each bench file"
        )
    conditions = [snapshot.options | {"benchmark_filter": ""} for snapshot in (before, after)]
    if differences := describe_differences(*conditions):
        raise UsageError(
            f"--confirm needs runs with the same flags, but {paths[0]} and {paths[1]} differ in "
            f"{differences[0]}"
        )
    if any("<hidden " in argument for argument in after.options["file_argv"]):
        raise UsageError(
            "--confirm cannot restore the bench file's arguments, because one is a secret and was "
            "not saved. Pass the arguments to "
            f"jaxbench ab --before saved:{paths[0]} --after saved:{paths[1]}"
        )
    before_cases, after_cases = (group_rows_by_case(read_run(path)) for path in paths)
    if not (common_names := [name for name in after_cases if name in before_cases]):
        raise UsageError(f"{paths[0]} and {paths[1]} have no case in common")
    # If both runs used the same filter, also report the cases that the change added or removed.
    case_filter = after.options["benchmark_filter"]
    if case_filter != before.options["benchmark_filter"] or len(common_names) < max(
        len(before_cases), len(after_cases)
    ):
        is_same_filter = case_filter == before.options["benchmark_filter"]
        case_filter = build_filter_regex(
            list(before_cases | after_cases) if is_same_filter else common_names
        )
    sides = {"before": [f"saved:{paths[0]}"], "after": [f"saved:{paths[1]}"]}
    options: dict[str, Any] = after.options | sides
    options |= {"target": after.benches[0], "benchmark_filter": case_filter}
    arguments = [
        "--before",
        *sides["before"],
        "--after",
        *sides["after"],
        *AbOptions(**options).flags,
    ]
    return options | {"command": ["jaxbench", "ab", after.benches[0], *arguments]}
