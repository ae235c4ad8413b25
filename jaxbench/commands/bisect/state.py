"""Defines the state and the result of a bisection.

A point is one commit or release in the searched history. It is written like the value of --good or
--bad, such as `git:HASH` or `pip:jax==0.4.31`.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from jaxbench.protocol import Fault
from jaxbench.results.record import Record

StepVerdict = Literal["good", "bad", "skipped"]


@dataclass
class Symptom:
    """The regression that a bisection searches for. The field names are JSON keys."""

    kind: Literal["slower", "wrong", "differs", "failed", "unloadable"]
    case: str = ""  # empty if the bench file does not load
    error: str = ""
    cause: str = ""  # the `Fault.cause` of `error`, such as an exception class name
    # The logarithm of the slowdown ratio to search for. Each step with `is_partial` halves it.
    gap: float = 0


@dataclass
class BisectionStep:
    """The result of comparing one point with the good endpoint. The field names are JSON keys."""

    place: StepVerdict  # the point's verdict; "place" is a released JSON key
    reason: str = ""
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    pairs: int = 0  # the number of rounds
    is_strict: bool = False  # the point was measured again, with a stricter criterion
    is_partial: bool = False  # the point shows only part of the slowdown
    # The point was skipped for a transient reason, such as a time limit or a failed download.
    may_change: bool = False


@dataclass
class BisectionState:
    """The saved progress of a bisection. The field names are JSON keys."""

    symptom: Symptom | None = None
    other_cases: list[str] = field(default_factory=list)  # cases that also regressed
    # The step of each measured point. The first item is the bad endpoint's step.
    steps: dict[str, BisectionStep] = field(default_factory=dict)
    # The steps with `may_change` from earlier invocations. They are reported, but not relied on.
    expired_steps: dict[str, BisectionStep] = field(default_factory=dict)
    # For each case: its ratio between the endpoints, the ratio's bounds, and the verdict.
    end_ratios: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def reported_steps(self) -> dict[str, BisectionStep]:
        return self.steps | self.expired_steps | self.steps

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "BisectionState":
        """Parse `text`, and expire the steps with `may_change` so that they are measured again."""
        fields = json.loads(text)
        step_fields = fields["expired_steps"] | fields["steps"]
        steps = {point: BisectionStep(**step) for point, step in step_fields.items()}
        return BisectionState(
            Symptom(**fields["symptom"]),
            fields["other_cases"],
            {point: step for point, step in steps.items() if not step.may_change},
            {point: step for point, step in steps.items() if step.may_change},
            fields["end_ratios"],
        )


@dataclass
class PointComparison:
    """One paired comparison of two points."""

    record: Record
    load_fault: Fault | None = None  # set if the later point does not load

    @property
    def hlo_texts(self) -> list[str]:
        """The HLO text of the first case's programs, one item per point."""
        return self.record.cases[0].hlo_texts if self.record.cases else []


@dataclass
class BisectionResult:
    """The outcome of a bisection.

    `comparison` compares `last_good` with `first_bad`. `status` is one of:

    - "confirmed": `comparison` shows the regression.
    - "hidden": `comparison` shows the regression, but one of `skipped_points` may be its cause.
    - "unconfirmed": `comparison` does not show the regression.
    - "no difference": the endpoints show no regression. `last_good` and `first_bad` are the
      endpoints.
    """

    status: Literal["confirmed", "hidden", "unconfirmed", "no difference"]
    comparison: PointComparison
    last_good: str
    first_bad: str
    skipped_points: list[str] = field(default_factory=list)  # between `last_good` and `first_bad`

    @property
    def culprit(self) -> str | None:
        """`first_bad`, or None if the comparison does not confirm the regression."""
        return self.first_bad if self.status in ("confirmed", "hidden") else None
