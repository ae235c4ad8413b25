"""Define the return types of the Python API: frozen dataclasses that display as a table."""

import json
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

from jaxbench.commands.tune.winners import WinnersFile
from jaxbench.formats.destination import Destination, check_output_paths
from jaxbench.redaction import redact_secrets
from jaxbench.report.document import Document
from jaxbench.report.render_console import render_console
from jaxbench.report.render_markdown import render_markdown
from jaxbench.stats.verdicts import Verdict


@dataclass(frozen=True, repr=False)
class _Displayable:
    """A result that can be rendered as a report and saved as JSON."""

    _document: Document = field(compare=False)
    _json: str = field(compare=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write this result to `path`, in the JSON format of the corresponding command."""
        check_output_paths({"save": fspath(path)})
        Destination(fspath(path)).write(self._json)

    def __repr__(self) -> str:
        return redact_secrets(render_console(self._document).rstrip())

    def markdown(self) -> str:
        return redact_secrets(render_markdown(self._document))

    def _repr_html_(self) -> str:
        from markdown_it import MarkdownIt

        return MarkdownIt().enable("table").render(self.markdown())


@dataclass(frozen=True, repr=False)
class Measurement(_Displayable):
    """The measurement of one case. Times are per call, and are medians over the processes."""

    name: str
    real_ns: float
    cpu_ns: float
    process_ns: list[float]  # the wall time per call in each process
    counters: dict[str, float]
    is_checked: bool  # whether the output was checked and passed
    notes: list[str]


@dataclass(frozen=True, repr=False)
class Outcome(_Displayable):
    """The result of `jb.compare`.

    `ratio` is the metric of `after` divided by that of `before`. It is None if the two are not
    comparable, for example because a function failed, was skipped or returned a wrong output, or
    because the two outputs differ.
    """

    name: str
    verdict: Verdict
    before_ns: float | None
    after_ns: float | None
    ratio: float | None
    # The bounds of the confidence interval of `ratio`.
    ratio_low: float | None
    ratio_high: float | None
    note: str
    # The numerical error of `after` against its `expect` reference, or else against `before`.
    max_error: float | None
    counters: dict[str, tuple[float | None, float | None]]  # (before, after)
    backward: "Outcome | None" = None  # of the backward pass, if both cases declare `grad`


@dataclass(frozen=True, repr=False)
class Results(_Displayable):
    """The result of `jb.run`. Each dict is keyed by case name."""

    cases: dict[str, Measurement]
    errors: dict[str, str]  # the error message of each failed case
    skipped: dict[str, str]  # the reason for each skipped case

    def __getitem__(self, name: str) -> Measurement:
        return self.cases[name]


@dataclass(frozen=True, repr=False)
class Explanation(_Displayable):
    """The result of `jb.explain`."""

    figures: dict[str, Any]  # the case's entry in the JSON report of `jaxbench explain`


@dataclass(frozen=True, repr=False)
class Tuned(_Displayable):
    """The result of `jb.tune`. Each setting is a dict from axis to value."""

    best: dict[str, Any]
    ties: list[dict[str, Any]]  # the settings that tie with `best`
    rejected: list[tuple[dict[str, Any], str]]  # (setting, cause)
    figures: dict[str, Any]  # the entry of `groups` in the JSON report of `jaxbench tune`

    def save(self, path: str | PathLike[str]) -> None:
        """Write the JSON for `jb.tuned` to `path`, and keep the file's other tuning results."""
        check_output_paths({"save": fspath(path)})
        WinnersFile(Destination(fspath(path))).save_search(json.loads(self._json))
