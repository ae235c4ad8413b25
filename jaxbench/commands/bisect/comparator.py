"""Runs paired comparisons of the points (commits or package versions) in a history.

The checkout, build or installation of a point is reused until `prune_checkouts` deletes it.
"""

import math
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxbench.analysis.suggestions import build_filter_regex
from jaxbench.commands.ab.policy import PairedPolicy
from jaxbench.commands.bisect.state import PointComparison
from jaxbench.commands.bisect.symptoms import get_cost_sign, has_intervals
from jaxbench.engine.budget import Budget
from jaxbench.engine.runner import Job, LoadError, Runner
from jaxbench.errors import UsageError
from jaxbench.results.record import Record
from jaxbench.sides.history import History
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.resolve import SideSources, resolve_side
from jaxbench.sides.side import parse_side
from jaxbench.sides.targets import NameFilter

# A row converges only after this many rounds. A crash may be intermittent, and `history` takes the
# degrees of freedom of a stored ratio from its round count.
MIN_ROUND_COUNT = 6


@dataclass(frozen=True)
class ComparisonRequest:
    """The cases to compare, and the stopping criteria.

    `is_conclusive` is called with the record before each round, and ends the comparison if it
    returns True.
    """

    # One name or several. None means all selected cases; "" only tests that the bench file loads.
    case_names: str | Sequence[str] | None
    is_conclusive: Callable[[Record], bool]
    seconds: float | None  # a soft time limit; None for the default time limit of `ab`
    log_threshold: float = math.inf  # a log ratio that the confidence interval must exclude


class PointComparator:
    """A comparator of the points of `history`.

    Each comparison derives its job from `job_template`, and its record from `record_template`.
    `job_template` holds one launch config, which is the base of each point's launch config.
    """

    def __init__(
        self,
        history: History,
        sources: SideSources,
        job_template: Job,
        record_template: Record,
        temporary_directory: Path,
    ) -> None:
        self._history = history
        self._sources = sources
        self._temporary_directory = temporary_directory
        self._job_template, self._record_template = job_template, record_template
        self._launch_configs: dict[str, LaunchConfig] = {}  # by point, least recently used first
        self.notes: list[str] = []
        self.cost_sign = get_cost_sign(record_template)  # -1 if higher is better, or else 1

    def prepare_point(self, point: str) -> LaunchConfig:
        """Return the launch config of `point`. Raise UsageError if it does not build or install."""
        if point not in self._launch_configs:
            side = parse_side([point, *self._history.shared_specs])
            side, [[base_config]] = (
                replace(side, label=self._history.shorten_point(point)),
                self._job_template.configs_by_file,
            )
            checkout = (
                Path(tempfile.mkdtemp(dir=self._temporary_directory), "checkout")
                if side.git
                else None
            )
            # Use the oldest release's CUDA version throughout, or its change could be the culprit.
            is_later_release = not side.git and point != self._history.good
            baseline_python = (
                self.prepare_point(self._history.good).python if is_later_release else None
            )
            self._launch_configs[point] = resolve_side(
                side, self._sources, base_config, checkout, self.notes, baseline_python
            )
        self._launch_configs[point] = self._launch_configs.pop(point)  # mark as most recently used
        return self._launch_configs[point]

    def prune_checkouts(self, keep_count: int) -> None:
        """Evict all but the `keep_count` most recently used points, and delete their checkouts."""
        for point in list(self._launch_configs)[:-keep_count]:
            if (config := self._launch_configs.pop(point)).overlay:
                config.overlay.copier.close()
                shutil.rmtree(config.root.parent, ignore_errors=True)

    def find_run_error(self, point: str) -> str:
        """Return the error message if `point` cannot run, or else "".

        A point cannot run if it does not build, its bench file does not load, no case is selected,
        or JAX does not start.
        """
        try:
            job = replace(
                self._job_template, configs_by_file=[[self.prepare_point(point)]], budget=Budget()
            )
            with Runner(job, Record([point])) as runner:
                runner.select_tasks()
                runner.start_backend()
        except UsageError as error:
            return re.sub(
                rf"{re.escape(str(self._temporary_directory))}/\w+/checkout/", "", str(error)
            )
        return ""

    def compare_points(
        self, before_point: str, after_point: str, request: ComparisonRequest
    ) -> PointComparison:
        """Measure `after_point` against `before_point`, and return the comparison.

        Raise UsageError if `before_point` does not load. If `after_point` does not load, the
        comparison holds the fault.
        """
        configs = [
            self.prepare_point(before_point),
            replace(self.prepare_point(after_point), variant_index=1),
        ]
        name_filter = (
            NameFilter(build_exact_filter(request.case_names))
            if request.case_names
            else self._job_template.name_filter
        )
        budget = Budget(request.seconds and math.inf)
        job = replace(
            self._job_template, configs_by_file=[configs], name_filter=name_filter, budget=budget
        )
        template, labels = self._record_template, [config.side.label for config in configs]
        record = Record(labels, [], template.metric, template.tolerance, template.better)

        def should_stop() -> bool:
            is_over_budget = job.budget.get_elapsed_seconds() > (request.seconds or math.inf)
            return request.is_conclusive(record) or (is_over_budget and has_intervals(record))

        try:
            with Runner(job, record) as runner:
                if request.case_names == "":
                    runner.load_bench_files()
                    runner.start_backend()
                else:
                    policy = PairedPolicy(runner, lambda _: request.log_threshold, MIN_ROUND_COUNT)
                    policy.measure_tasks(should_stop)
        except LoadError as error:
            if error.fault.variant_index == 0:
                raise UsageError(
                    f"the baseline {labels[0]} must run, but fails: {error.reason}"
                ) from None
            return PointComparison(record, error.fault)
        record.origin.is_finished = True
        return PointComparison(record)


def build_exact_filter(case_names: str | Sequence[str]) -> str:
    """Return a filter pattern that matches only `case_names`, which is one name or several."""
    return (
        f"^{re.escape(case_names)}$"
        if isinstance(case_names, str)
        else build_filter_regex(case_names)
    )
