"""Define the metrics that can be compared: wall time, CPU time and counters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxbench.errors import UsageError, suggest_choice
from jaxbench.protocol import CaseMetadata
from jaxbench.results.rows import COMPILE_METRICS, Row, RowDetails, Run

_RATE_PATTERN = re.compile(r"per_?sec(ond)?$|/s(ec)?$", re.I)
_HIGHER_IS_BETTER_PATTERN = re.compile(r"throughput|bandwidth|flops$|(^|_)rate$|Rate$|share", re.I)
TIME_TITLES = {"real_time": "wall time", "cpu_time": "CPU time"}


@dataclass(frozen=True)
class Metric:
    """A measured quantity, with its unit and the direction in which it improves."""

    name: str = "real_time"
    # "ns", "s", "/s", "B", "share" (a utilization), "error" (a numerical error), or "" if unknown.
    unit: str = "ns"
    higher_is_better: bool = False
    is_direction_inferred: bool = False  # `higher_is_better` is based only on a name heuristic.

    @property
    def title(self) -> str:
        return TIME_TITLES.get(self.name, self.name)

    def get_value(self, row: Row) -> float | None:
        if self.name == "real_time":
            return row.real_ns
        return row.cpu_ns if self.name == "cpu_time" else row.counters.get(self.name)

    def get_program(self, details: CaseMetadata | RowDetails) -> str | None:
        """Return the digest of the programs that this metric measures, if `details` has one."""
        return details.backward_program if self.name == BACKWARD_TIME.name else details.program

    @property
    def is_speed(self) -> bool:
        """Whether the metric is a time or a rate."""
        return self.unit in ("ns", "s", "/s")

    @property
    def change_labels(self) -> tuple[str, str]:
        """The report's labels for an improvement and for a regression."""
        return ("faster", "slower") if self.is_speed else ("better", "worse")

    @property
    def may_be_zero(self) -> bool:
        """Whether zero is a valid value, as opposed to an artifact of low clock resolution."""
        return self.name not in TIME_TITLES and self.unit != "/s"

    def to_cost(self, ratio: float) -> float:
        """Convert `ratio` (after / before) to a cost ratio, which is above 1 for a regression."""
        return 1 / ratio if self.higher_is_better else ratio


WALL_TIME = Metric()
BACKWARD_TIME = Metric("backward_ns")
COMPILE_TIME = Metric("compile_time", "s")
MAX_ERROR = Metric("max_error", "error")


def make_metric(name: str, unit: str = "", better: str | None = None) -> Metric:
    """Return the metric `name`, inferring its unit and direction from the name unless given.

    `unit` is "/s", "s" or empty, and `better` is "higher", "lower" or None.
    """
    if not unit:
        if name in TIME_TITLES or name.endswith("_ns"):
            unit = "ns"
        elif name in COMPILE_METRICS:
            unit = "s"
        elif name == MAX_ERROR.name:
            unit = MAX_ERROR.unit
        elif _RATE_PATTERN.search(name):
            unit = "/s"
        elif "share" in name.split("_"):
            unit = "share"
        elif "bytes" in name.split("_"):
            unit = "B"
    higher_is_better = unit in ("/s", "share") or (
        not unit and bool(_HIGHER_IS_BETTER_PATTERN.search(name))
    )
    return Metric(
        name, unit, better == "higher" if better else higher_is_better, not unit and not better
    )


def find_metric(name: str, runs: Sequence[Run], better: str | None = None) -> Metric:
    """Return the metric for the `--metric` value `name`, with the unit that `runs` record.

    Raise `UsageError` if no run has that metric.
    """
    counter_names_by_run = [
        dict.fromkeys(key for row in run.rows for key in row.counters) for run in runs
    ]
    available_names = [*TIME_TITLES, *(key for keys in counter_names_by_run for key in keys)]
    if name not in available_names:
        raise UsageError(
            f"the results have no counter {name!r}.{suggest_choice(name, available_names)}"
        )
    if name in TIME_TITLES:
        return make_metric(name, better=better)
    unit_maps = [run.context.get("counter_units") for run in runs]
    unit_maps += [row.details.counter_units for run in runs for row in run.rows if row.details]
    unit = next(
        (units[name] for units in unit_maps if isinstance(units, dict) and name in units), ""
    )
    return make_metric(name, unit, better)
