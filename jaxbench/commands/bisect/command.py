"""The `bisect` command finds the commit or release at which a case regressed."""

import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path

from jaxbench import __version__
from jaxbench.analysis.compare_paired import require_metric
from jaxbench.analysis.suggestions import rewrite_command
from jaxbench.commands.ab.policy import SCRIPT_RUNS_MESSAGE
from jaxbench.commands.bisect.comparator import PointComparator, build_exact_filter
from jaxbench.commands.bisect.layout import BisectionReport, format_ratio_with_interval
from jaxbench.commands.bisect.search import BisectionSearch
from jaxbench.commands.bisect.state import BisectionResult, BisectionState
from jaxbench.commands.options import ComparisonOptions
from jaxbench.engine.process import ForkServer
from jaxbench.engine.runner import Job
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination
from jaxbench.redaction import redact_arguments
from jaxbench.results.origin import hash_file, hash_json
from jaxbench.results.record import Record
from jaxbench.sides.git import run_git
from jaxbench.sides.history import History, build_history
from jaxbench.sides.resolve import SideSources
from jaxbench.sides.scripts import read_script
from jaxbench.sides.side import parse_side
from jaxbench.sides.targets import NameFilter, get_target_directory
from jaxbench.system.directories import create_temporary_directory, get_cache_directory, prune_cache
from jaxbench.text import print_message

# These flags take a value, and affect neither the measurements nor the verdicts.
_SEARCH_FLAGS = ("--good", "--bad", "--step-budget", "--hlo-diff")
_NON_MEASUREMENT_FLAGS = (*_SEARCH_FLAGS, "--format", "--out", "--color", "--max-bytes")


@dataclass(frozen=True, kw_only=True)
class BisectOptions(ComparisonOptions):
    good: Sequence[str]  # the values of --good, which specify the version without the regression
    bad: Sequence[str] = ()  # the values of --bad, which specify the version with the regression
    step_budget: float = 60  # the time limit for an inconclusive comparison, in seconds
    restart: bool = False


def run_bisection(options: BisectOptions) -> BisectionReport:
    """Run or resume the bisection, and return its report."""
    history = build_history(options.good, options.bad, get_target_directory(options.target))
    state_path = _get_state_path(options, history)
    if read_script(Path(options.target)):
        print_message(f"in each step, {SCRIPT_RUNS_MESSAGE}")
    state = BisectionState() if options.restart else _load_state(state_path)
    try:
        result = _search_history(options, history, state, state_path)
    except KeyboardInterrupt:
        if state.steps:
            print_message("the same command continues this bisection")
        raise
    require_metric(result.comparison.record, options.metric)
    if not any(state.steps[point].may_change for point in result.skipped_points):
        state_path.unlink(missing_ok=True)
    command = _build_reproduction_command(options.command, history, state, result)
    return BisectionReport(
        state, result, history.noun, history.shorten_point, history.describe_point, command
    )


@contextmanager
def create_point_comparator(
    history: History, options: ComparisonOptions
) -> Iterator[PointComparator]:
    """Yield a `PointComparator`, which compares the commits or releases of `history`.

    Its fork server and temporary directory are released on exit.
    """
    base_config = options.build_base_config()
    sources = SideSources(options.target, options.same_bench, options.build)
    sources.require_git_side(_uses_git(history))
    record_template = Record([], [], options.metric, options.tolerance, options.better)
    good_side = parse_side([history.good, *history.shared_specs])
    name_filter = NameFilter(options.benchmark_filter)
    with (
        closing(ForkServer(base_config, [good_side], bool(options.build))) as fork_server,
        create_temporary_directory() as temporary_directory,
    ):
        job = Job(
            [[base_config]], name_filter, options.check, options.timeout, fork_server=fork_server
        )
        prune_cache()
        yield PointComparator(
            history,
            sources,
            replace(job, output_files=options.outputs),
            record_template,
            temporary_directory,
        )


def _search_history(
    options: BisectOptions, history: History, state: BisectionState, state_path: Path
) -> BisectionResult:
    with create_point_comparator(history, options) as comparator:
        on_step = partial(_record_step, history, state, state_path)
        result = BisectionSearch(
            history, comparator, state, options.step_budget, on_step
        ).find_first_bad_point()
    endpoint_labels = (
        history.shorten_point(result.last_good),
        history.shorten_point(result.first_bad),
    )
    result.comparison.record.notes += [
        note for note in comparator.notes if note.startswith(endpoint_labels)
    ]
    return result


def _record_step(history: History, state: BisectionState, state_path: Path, point: str) -> None:
    """Save `state` to `state_path`, and print the result for the commit or release `point`."""
    try:
        state_path.parent.mkdir(parents=True, exist_ok=True)
        Destination(state_path).write(state.to_json())
    except (OSError, UsageError) as error:
        print_message(f"this bisection cannot be resumed: {error}")
    step, symptom = state.steps[point], state.symptom
    details = [f"ratio {format_ratio_with_interval(step)}" if step.ratio else "", step.reason]
    if point == history.bad and symptom and symptom.case:
        details.insert(0, symptom.case)
    print_message(
        ": ".join(filter(None, [f"{history.shorten_point(point)} is {step.place}", *details]))
    )


def _uses_git(history: History) -> bool:
    return any(spec.startswith("git:") for spec in (history.good, *history.shared_specs))


def _get_state_path(options: BisectOptions, history: History) -> Path:
    """Return the path of the file in which this bisection's progress is saved.

    The file name is a digest of the bisection's inputs, so a change to them starts a new bisection.
    """
    target = Path(options.target).absolute()
    cache_key = [
        [history.good, history.bad, history.shared_specs, str(Path.cwd()), hash_file(target)],
        [platform.node(), sys.executable, __version__, *map(metadata.version, ("jax", "jaxlib"))],
        rewrite_command(options.command, [], _NON_MEASUREMENT_FLAGS, "--restart"),
    ]
    # With --same-bench or without git, the working tree's code runs, so the key must include it.
    if options.same_bench or not _uses_git(history):
        cache_key.append(
            [hash_file(path) for path in sorted(get_target_directory(target).glob("*.py"))]
        )
        with suppress(UsageError):
            cache_key.append(
                [
                    run_git(get_target_directory(target), subcommand, "HEAD")
                    for subcommand in ("rev-parse", "diff")
                ]
            )
    return get_cache_directory() / "bisections" / f"{hash_json(cache_key)}.json"


def _load_state(state_path: Path) -> BisectionState:
    if not state_path.is_file():
        return BisectionState()
    try:
        state = BisectionState.from_json(state_path.read_text())
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"the saved steps in {state_path} are corrupt; add --restart") from None
    print_message(f"resuming after step {len(state.steps)} (--restart starts again)")
    return state


def _build_reproduction_command(
    command: Sequence[str], history: History, state: BisectionState, result: BisectionResult
) -> str:
    """Return the `ab` command line that compares `result.last_good` with `result.first_bad`."""
    added_arguments, dropped_flags = [], list(_NON_MEASUREMENT_FLAGS)
    for flag, point in (("--before", result.last_good), ("--after", result.first_bad)):
        added_arguments += [
            argument
            for spec in (history.shorten_point(point), *history.shared_specs)
            for argument in (flag, spec)
        ]
    if state.symptom and state.symptom.case:
        added_arguments.append(f"--benchmark_filter={build_exact_filter(state.symptom.case)}")
        dropped_flags.append("--benchmark_filter")
    return rewrite_command(
        redact_arguments(command), redact_arguments(added_arguments), dropped_flags, "--restart"
    )
