"""Build the shell commands that a report suggests."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence

from jaxbench.analysis.metrics import WALL_TIME, Metric, make_metric
from jaxbench.redaction import MASKED_VARIABLE
from jaxbench.results.rows import BACKWARD_SUFFIX
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.text import MAX_LISTED_ITEMS

ANALYSIS_FLAGS = ("--metric", "--better", "--tolerance")


def rewrite_command(
    command: Sequence[str],
    added_arguments: Sequence[str],
    removed_flags: Collection[str],
    removed_switch: str,
) -> str:
    """Return `command` as a shell command line, with `added_arguments` inserted before any `--`.

    Each of `removed_flags` is removed with its value. `removed_switch`, a flag that takes no value,
    is also removed.
    """
    separator_index = command.index("--") if "--" in command else len(command)
    kept_arguments = [
        argument
        for previous_argument, argument in zip(
            ["", *command], command[:separator_index], strict=False
        )
        if previous_argument not in removed_flags
        and argument.partition("=")[0] not in (*removed_flags, removed_switch)
    ]
    return _quote_arguments([*kept_arguments, *added_arguments, *command[separator_index:]])


def _quote_arguments(arguments: list[str]) -> str:
    """Join `arguments` into a quoted shell command line.

    A redacted environment value becomes `${NAME:?}`, which the shell expands, or reports as an
    error if the variable is unset. If one variable has several redacted values, each gets a
    distinct suffix on `NAME`.
    """
    matches = [MASKED_VARIABLE.fullmatch(argument) for argument in arguments]
    quoted_arguments = []
    for argument, match in zip(arguments, matches, strict=True):
        if not match:
            quoted_arguments.append(shlex.quote(argument))
            continue
        has_multiple_values = any(
            other_match
            and other_match["name"] == match["name"]
            and other_match["digest"] != match["digest"]
            for other_match in matches
        )
        variable_name = (
            f"{match['name']}_{match['digest']}" if has_multiple_values else match["name"]
        )
        quoted_arguments.append(f'{shlex.quote(match["prefix"])}"${{{variable_name}:?}}"')
    return " ".join(quoted_arguments)


def build_analysis_flags(metric: Metric, tolerance: float) -> dict[str, str]:
    """Return the values of `ANALYSIS_FLAGS` for `metric` and `tolerance`, omitting defaults."""
    flags = {} if metric.name == WALL_TIME.name else {"--metric": metric.name}
    if metric.higher_is_better != make_metric(metric.name).higher_is_better:
        flags["--better"] = "higher" if metric.higher_is_better else "lower"
    if tolerance != DEFAULT_TOLERANCE:
        flags["--tolerance"] = f"{100 * tolerance:g}"
    return flags


def get_flag_value(command: Sequence[str], flag: str, default: str) -> str:
    """Return the last value of `flag` before any `--` in `command`, or else `default`.

    Both `--flag value` and `--flag=value` are recognized.
    """
    separator_index = command.index("--") if "--" in command else len(command)
    flag_value = default
    for previous_argument, argument in zip(["", *command], command[:separator_index], strict=False):
        if previous_argument == flag or argument.startswith(f"{flag}="):
            flag_value = argument.removeprefix(f"{flag}=")
    return flag_value


def list_case_names(row_names: Iterable[str]) -> list[str]:
    """Return the names that a filter must match to select the rows `row_names`."""
    return list(dict.fromkeys(name.removesuffix(BACKWARD_SUFFIX) for name in row_names))


def build_filter_regex(names: Sequence[str], suffix_regex: str = "") -> str:
    """Return a regex that matches exactly the case `names`, each followed by `suffix_regex`.

    With more than `MAX_LISTED_ITEMS` names, those that differ in only one slash-separated
    component are merged into one alternative.
    """
    patterns = [[re.escape(component) for component in name.split("/")] for name in names]
    for index in reversed(range(max(map(len, patterns)))) if len(names) > MAX_LISTED_ITEMS else ():
        groups: dict[tuple[str, ...], list[str]] = {}
        for pattern in patterns:
            key = (
                (*pattern[:index], "\0", *pattern[index + 1 :])
                if index < len(pattern)
                else (*pattern,)
            )
            groups.setdefault(key, []).extend(pattern[index : index + 1])
        patterns = [
            [
                _join_alternatives(alternatives) if component == "\0" else component
                for component in key
            ]
            for key, alternatives in groups.items()
        ]
    return f"^({'|'.join(map('/'.join, patterns))}){suffix_regex}$"


def _join_alternatives(alternatives: list[str]) -> str:
    """Return a regex that matches any of `alternatives`, factoring out a common `axis:` prefix."""
    prefix = alternatives[0][: alternatives[0].find(":") + 1]
    prefix = prefix if all(alternative.startswith(prefix) for alternative in alternatives) else ""
    labels = "|".join(alternative.removeprefix(prefix) for alternative in alternatives)
    return f"{prefix}({labels})" if len(alternatives) > 1 else alternatives[0]
