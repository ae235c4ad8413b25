"""Defines the record of a measurement: for each case and variant, the samples from each process."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxbench.protocol import CaseMetadata
from jaxbench.results.origin import (
    PACKAGE_PREFIX,
    Origin,
    describe_code_differences,
    describe_differences,
)
from jaxbench.results.rows import COMPILE_METRICS, Row
from jaxbench.stats.paired import (
    ALPHA_FRACTION,
    PairedSamples,
    compute_median_log_ratio,
    estimate_ratio,
)
from jaxbench.stats.variance import MIN_PROCESS_COUNT
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE, Interval

SIDES = ("before", "after")
# The bench file's key in `Record.fingerprints`. It is not the file's name, because each side may
# have a different bench file.
BENCH_FILE_KEY = "bench file"
# The value that replaces a counter of 0 when a ratio or a logarithm is computed. It is far below
# any real value, so noise cannot hide a change to or from 0.
ZERO_SUBSTITUTE = 1e-40


@dataclass
class CandidateMetadata:
    """The properties of a tuning candidate that are known after its first call."""

    axis_values: dict[str, Any]  # in their JSON form
    is_checked: bool  # the case's check covers the candidate's whole output
    identity: str | None  # a key that is equal for candidates that make an identical call
    # The name of an earlier candidate with the same `identity`. Only that candidate is timed.
    duplicate_of: str = ""
    # The name of a candidate with a matching output, or this candidate's name if none matches.
    equivalence_class: str = ""


@dataclass(eq=False)
class Batch:
    """The conditions of some trials of tuning candidates, which were interleaved in one process."""

    group_name: str
    index: int = 0  # among the batches of its group
    is_screening: bool = False  # the batch is the first measurement of its candidates
    incumbent: str = ""  # the best candidate before this batch, if the batch confirms it
    elapsed_seconds: float = 0
    disturbed_names: list[str] = field(default_factory=list)  # their samples include outliers
    unused_fields: dict[str, Any] = field(default_factory=dict)  # that version 0.4 saved


@dataclass
class Trial:
    """The samples of one case in one round. Every command stores its measurements as trials."""

    # The values, indexed by metric, variant and sample. Empty if only `rows` were saved.
    samples: dict[str, list[list[float]]] = field(default_factory=dict)
    batch: Batch | None = None  # set by `tune`
    rows: list[Row] = field(default_factory=list)  # set by `run`: the trial in its output format

    def add_samples(self, other: "Trial") -> None:
        for name, values_by_variant in other.samples.items():
            all_values = self.samples.setdefault(name, [[] for _ in values_by_variant])
            for values, new_values in zip(all_values, values_by_variant, strict=True):
                values += new_values


@dataclass
class CaseRecord:
    """The metadata and measurements of one case, for all variants."""

    name: str
    family: str
    axes: dict[str, str]
    metadata: list[CaseMetadata | None]  # per variant; None if the variant does not define the case
    trials: list[Trial] = field(default_factory=list)  # each from different processes
    output_status: str = ""  # "equal" or "differ", after the outputs are compared
    note: str = ""
    is_shared: bool = False  # the variants are timed in one process
    separation_reason: str = ""  # why the variants are timed in separate processes
    is_identical: bool = False  # the variants make an identical call
    stopped_early: bool = False  # the case met the stopping criterion, and needs no more rounds
    # The fraction of this case's allowed error rate (alpha) that its confidence interval uses.
    alpha_fraction: float = ALPHA_FRACTION
    # The between-process variance of the log ratio that the other rows showed. None if the interval
    # uses one value per round, as in files of format version 2 and earlier.
    process_variance: float | None = None
    hlo_texts: list[str] = field(default_factory=list)  # one per variant; not saved
    candidate_metadata: CandidateMetadata | None = None
    # The ratio, after / before, of the wall times stored in two saved runs. It is set only if both
    # sides are `saved:` sides with a stored time, and the case is unverified on at least one side:
    # no digest shows that the restored case equals the saved case.
    saved_ratio: float | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for trial in self.trials for row in trial.rows]

    @property
    def has_backward_pass(self) -> bool:
        """Whether every variant has been prepared, and declares a backward pass."""
        return all(metadata and metadata.backward_program for metadata in self.metadata)

    def is_pending(self, metric: str) -> bool:
        """Return whether another round could improve the estimate of `metric`."""
        defined_metadata = [metadata for metadata in self.metadata if metadata]
        if self.stopped_early or any(metadata.error is not None for metadata in defined_metadata):
            return False
        if not self.trials:
            return not all(metadata.fault for metadata in defined_metadata)
        return any(self._pair_samples(metric, samples) for samples in self.get_samples(metric))

    def is_same_call(self, metric: str) -> bool:
        """Return whether the variants make an identical call, so that `metric` must be equal.

        Return False unless `metric` is the wall, CPU or device time, or a rate for which the
        variants declare equal amounts of work.
        """
        work_amounts = {metadata.work.get(metric) for metadata in self.metadata if metadata}
        is_time = metric in ("real_time", "cpu_time", "device_ns")
        return self.is_identical and (
            is_time or (len(work_amounts) == 1 and None not in work_amounts)
        )

    def estimate_ratio(self, metric: str, row_count: int, alpha_fraction: float) -> Interval:
        """Estimate the ratio of the second variant's `metric` to the first variant's.

        `row_count` is the number of comparisons in the multiple-comparison correction. The
        confidence interval uses `alpha_fraction` of the corrected error rate (alpha).

        The ratio is exactly 1 if the case stopped early and `is_same_call(metric)` is true. It is 1
        with no confidence interval if there are no paired samples.
        """
        if not (rounds := self.get_paired_samples(metric)):
            return Interval(0, None, 0)
        if self.stopped_early and self.is_same_call(metric):
            return Interval(0, 0, len(rounds))
        # Sampling may have stopped on another metric, with too few rounds for a varying counter.
        pairs = {pair for samples in rounds for pair in zip(*samples, strict=True)}
        if self.stopped_early and len(pairs) == 1 and len(rounds) >= MIN_PROCESS_COUNT:
            return Interval(compute_median_log_ratio(pairs), 0, len(rounds))
        return estimate_ratio(rounds, row_count, alpha_fraction, self.process_variance)

    def get_samples(self, metric: str) -> list[list[list[float]]]:
        """Return the values of `metric`, indexed by trial, variant and sample."""
        return list(filter(None, (self.get_trial_samples(trial, metric) for trial in self.trials)))

    def get_trial_samples(self, trial: Trial, metric: str) -> list[list[float]]:
        """Return the values of `metric` in `trial` by variant, or an empty list if it has none.

        A rate, such as bytes per second, is computed from the declared work and the wall time.
        """
        if metric in trial.samples:
            return trial.samples[metric]
        if metric == "max_error":
            return [
                [] if not metadata or metadata.max_error is None else [metadata.max_error]
                for metadata in self.metadata
            ]
        work_amounts = [metadata.work.get(metric) if metadata else 0 for metadata in self.metadata]
        return [
            [work * 1e9 / time_ns for time_ns in times_ns if time_ns] if work else []
            for work, times_ns in zip(work_amounts, trial.samples["real_time"], strict=True)
            if any(work_amounts)
        ]

    def get_paired_samples(self, metric: str, variant_index: int = 1) -> list[PairedSamples]:
        """Return, per round, the paired samples of variant 0 and of `variant_index`.

        Omit each pair that `_pair_samples` rejects, and each round that then has no pairs.
        """
        rounds: list[PairedSamples] = []
        for samples in self.get_samples(metric):
            if pairs := self._pair_samples(metric, samples, variant_index):
                rounds.append(([before for before, _ in pairs], [after for _, after in pairs]))
        return rounds

    @staticmethod
    def _pair_samples(
        metric: str, samples: list[list[float]], variant_index: int = 1
    ) -> list[tuple[float, float]]:
        """Pair one round's `samples` of variant 0 with the samples of `variant_index`.

        Apply `make_positive` to each value. Omit a wall time or CPU time that is not positive.
        """
        pairs = zip(samples[0], samples[variant_index], strict=False)
        if metric in ("real_time", "cpu_time"):
            return [(before, after) for before, after in pairs if before > 0 < after]
        return [(make_positive(before), make_positive(after)) for before, after in pairs]


def make_positive(value: float) -> float:
    """Map `value` to a positive number, so that it has a logarithm. The mapping preserves order."""
    return value if value > 0 else ZERO_SUBSTITUTE**2 / -value if value else ZERO_SUBSTITUTE


def is_unbounded_ratio(ratio: float) -> bool:
    """Return whether `ratio` is so extreme that `make_positive` must have replaced one term."""
    return max(ratio, 1 / ratio) > ZERO_SUBSTITUTE**-0.5


def group_trials_by_batch(cases: Iterable[CaseRecord]) -> dict[Batch, dict[str, Trial]]:
    """Return the trials of each batch by candidate name, with the batches in index order."""
    trials_by_batch: dict[Batch, dict[str, Trial]] = {}
    for case in cases:
        for trial in case.trials:
            assert trial.batch
            trials_by_batch.setdefault(trial.batch, {})[case.name] = trial
    return dict(sorted(trials_by_batch.items(), key=lambda item: item[0].index))


@dataclass
class Record:
    """The cases of one `run`, `ab` or `tune` command, and the conditions of their measurement."""

    labels: list[str]  # one per variant
    command: list[str] = field(default_factory=list)
    metric: str = "real_time"
    tolerance: float = DEFAULT_TOLERANCE
    better: str | None = None  # "higher", "lower", or None for the metric's default direction
    cases: list[CaseRecord] = field(default_factory=list)
    # Per variant: google_benchmark's context, which describes the machine and the software.
    contexts: list[dict[str, Any]] = field(default_factory=list)
    # Per variant: the digest of each loaded file, and the version of each loaded package.
    fingerprints: list[dict[str, str]] = field(default_factory=list)
    # Per variant: the files that were copied from the working tree into the variant's checkout.
    overlay_files: list[list[str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    round_count: int = 0
    elapsed_seconds: float = 0
    origin: Origin = field(default_factory=lambda: Origin({}))
    grid_row_count: int = 0  # the number of rows that both sides define, summed over all shards
    tuned_axes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.contexts = self.contexts or [{} for _ in self.labels]
        self.fingerprints = self.fingerprints or [{} for _ in self.labels]
        self.overlay_files = self.overlay_files or [[] for _ in self.labels]

    @property
    def is_paired(self) -> bool:
        return len(self.labels) > 1

    @property
    def has_rounds(self) -> bool:
        """Whether the cases are set up repeatedly, each time in new processes."""
        return self.is_paired or bool(self.tuned_axes)

    @property
    def measures_compilation(self) -> bool:
        return self.metric in COMPILE_METRICS

    @property
    def command_name(self) -> str:
        return "tune" if self.tuned_axes else "ab" if self.is_paired else "run"

    @property
    def is_shard(self) -> bool:
        return self.origin.shard[1] > 1

    @property
    def tested_row_count(self) -> int:
        """The number of comparisons in the multiple-comparison correction, fixed before timing."""
        return self.grid_row_count or max(1, sum(all(case.metadata) for case in self.cases))

    @property
    def bench_directory(self) -> Path:
        """The directory of the last variant's first target, or else the current directory.

        It is searched for the project's thresholds.
        """
        targets = self.contexts[-1].get("jaxbench", {}).get("targets") or ["bench.py"]
        return Path(targets[0]).absolute().parent

    def qualify_name(self, variant_index: int, name: str) -> str:
        """Return `name` for a message, prefixed with the variant's side if the record is paired."""
        return f"{SIDES[variant_index]}'s {name}" if self.is_paired else name

    def get_stable_fingerprints(self, variant_index: int) -> dict[str, str]:
        """Return the variant's fingerprints that must match in a resumed run or another shard.

        Exclude the bench file, whose digest is in `origin.conditions`. With --build, also exclude
        non-Python files, because two builds of the same source may differ.
        """
        is_built = self.origin.conditions.get("--build")
        return {
            key: fingerprint
            for key, fingerprint in self.fingerprints[variant_index].items()
            if key != BENCH_FILE_KEY
            and (not is_built or key.startswith(PACKAGE_PREFIX) or key.endswith(".py"))
        }


def find_mismatches(first: Record, second: Record) -> list[str]:
    """Describe each difference that prevents combining two records into one measurement."""
    mismatches = describe_differences(first.origin.conditions, second.origin.conditions)
    if first.origin.selection != second.origin.selection:
        mismatches.append(
            f"the selected cases ({first.origin.total} against {second.origin.total})"
        )
    for variant_index in range(min(len(first.fingerprints), len(second.fingerprints))):
        code_differences = describe_code_differences(
            first.get_stable_fingerprints(variant_index),
            second.get_stable_fingerprints(variant_index),
        )
        mismatches += [first.qualify_name(variant_index, text) for text in code_differences]
    return list(dict.fromkeys(mismatches))
