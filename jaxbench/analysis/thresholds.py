"""Regression thresholds, from `--fail-above` or from `[tool.jaxbench]` in pyproject.toml."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxbench.errors import UsageError, suggest_choice
from jaxbench.results.rows import BACKWARD_AXES, BACKWARD_SUFFIX
from jaxbench.sides.git import run_git
from jaxbench.text import format_percent

_SETTING_KEYS = ("fail-above", "thresholds")
_FAMILY_NAME_PATTERN = re.compile(
    r"""register\(.*name=["'](\w+)|@[\w.]*register\b(?s:.*?)\bdef (\w+)"""
)


@dataclass(frozen=True)
class Thresholds:
    """The maximum regression for each case, as a fraction. An infinite limit allows any ratio."""

    default_limit: float
    limits_by_pattern: dict[re.Pattern[str], float] = field(default_factory=dict)
    file: Path | None = None  # None if the limit comes from --fail-above.
    trust_ratio: bool = False  # Whether a ratio without an interval is compared with the limit.
    # Whether the user requested the gate. If False, results without intervals raise no error, and
    # an unmatched pattern raises one only if the run is known to be unfiltered.
    is_explicit: bool = True

    def get_limit(self, case_name: str) -> float:
        """Return the limit of the first pattern that matches `case_name`, or the default limit.

        A pattern that matches a case also matches the row of its backward pass.
        """
        names = case_name, case_name.removesuffix(BACKWARD_SUFFIX)
        matching_limits = (
            limit
            for pattern, limit in self.limits_by_pattern.items()
            if any(map(pattern.search, names))
        )
        return next(matching_limits, self.default_limit)

    def require_pattern_matches(
        self, case_names: Sequence[str], overridden_axes: Collection[str] = ()
    ) -> None:
        """Raise `UsageError` for a pattern that matches none of `case_names`.

        A pattern is exempt if it matches a family in another bench file, or if it mentions one of
        `overridden_axes`, the axes whose values were replaced for this run, or the axis of the
        backward pass, which a case has only once it is prepared.
        """
        families = dict.fromkeys(name.partition("/")[0] for name in case_names)
        for pattern in self.limits_by_pattern:
            regex = pattern.pattern
            if any(map(pattern.search, case_names)) or any(
                f"{axis}:" in regex for axis in (*overridden_axes, *BACKWARD_AXES)
            ):
                continue
            first_identifier = (re.findall(r"(?<!\\)[A-Za-z_]\w*", regex) or [""])[0]
            if not self._matches_other_family(regex, families):
                sampled_names = case_names[:: len(case_names) // 500 + 1]
                hint = (
                    suggest_choice(regex, sampled_names)
                    if first_identifier in families
                    else suggest_choice(first_identifier, families)
                )
                raise UsageError(f"the threshold {regex!r} in {self.file} matches no case.{hint}")

    def _matches_other_family(self, regex: str, current_families: Collection[str]) -> bool:
        """Return whether `regex` matches a family of the project outside `current_families`.

        One table in pyproject.toml applies to all of the project's bench files. Their families are
        found by searching the source text, and only the part of `regex` up to its first slash is
        tested.
        """
        assert self.file
        project_directory = self.file.parent
        files = [*project_directory.glob("*.py"), *project_directory.glob("*/*.py")]
        with suppress(UsageError):
            grep_output = run_git(
                project_directory, "grep", "-lz", "--untracked", "-F", "register", "--", "*.py"
            )
            files = [project_directory / name for name in grep_output.split("\0") if name]
        sources = (file.read_text(errors="replace") for file in files if file.is_file())
        bench_sources = (
            source for source in sources if re.search("jaxbench|google_benchmark", source)
        )
        project_families = {
            name
            for source in bench_sources
            for match_groups in _FAMILY_NAME_PATTERN.findall(source)
            for name in match_groups
            if name
        }
        with suppress(re.error):  # The prefix up to the first slash may not be a valid regex.
            regex = re.compile("".join(regex.partition("/")[:2])).pattern
        return any(
            re.search(regex, family + suffix)
            for family in project_families - {*current_families}
            for suffix in ("", "/")
        )

    @property
    def title(self) -> str:
        flag = f"--fail-above {format_percent(self.default_limit)}"
        return "The gate in pyproject.toml" if self.file else flag


def load_project_thresholds(*start_directories: Path) -> Thresholds | None:
    """Return the thresholds of the nearest pyproject.toml with a `[tool.jaxbench]` table, or None.

    Each of `start_directories` is searched in order, with its ancestors up to the repository root.
    An empty table is ignored. Raise `UsageError` if a file cannot be read or its table is invalid.
    """
    for start_directory in start_directories:
        for directory in (start_directory, *start_directory.parents):
            file = directory / "pyproject.toml"
            try:
                if table := _read_tool_table(file):
                    return _parse_thresholds(table, file)
            except (OSError, ValueError) as error:
                raise UsageError(f"cannot read [tool.jaxbench] in {file}: {error}") from None
            if (directory / ".git").exists():
                break
    return None


def _read_tool_table(file: Path) -> Any:
    """Return the `[tool.jaxbench]` table of `file`, or None if either does not exist."""
    # Skip a file that does not contain "jaxbench", so that its syntax errors are not reported.
    if not file.is_file() or b"jaxbench" not in file.read_bytes():
        return None
    import tomllib

    return tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("jaxbench")


def _parse_thresholds(table: Any, file: Path) -> Thresholds:
    if not isinstance(table, dict) or not isinstance(table.get("thresholds", {}), dict):
        raise ValueError(
            "tool.jaxbench and tool.jaxbench.thresholds must be tables, as in "
            'thresholds = {"^svd/" = 20}'
        )
    for key in table.keys() - _SETTING_KEYS:
        raise ValueError(f"the key {key!r} is not a setting.{suggest_choice(key, _SETTING_KEYS)}")
    limits_by_pattern = {}
    for regex, limit in table.get("thresholds", {}).items():
        if regex in _SETTING_KEYS:
            raise ValueError(f"{regex} belongs above the [tool.jaxbench.thresholds] line")
        try:
            limits_by_pattern[re.compile(regex)] = _parse_limit(regex, limit)
        except re.error as error:
            raise ValueError(f"{regex!r} is not a valid regex: {error}") from None
    return Thresholds(
        _parse_limit("fail-above", table.get("fail-above", math.inf)), limits_by_pattern, file
    )


def _parse_limit(key: str, value: Any) -> float:
    """Validate the percentage `value` of the setting `key`, and return it as a fraction."""
    if type(value) not in (int, float) or not value >= 0:
        raise ValueError(
            f"{key} = {value!r} is not a percentage; write a number such as 10, or inf"
        )
    return value / 100
