"""Tests of the `bisect` search, with simulated samples, on linear histories and Git histories."""

import math
import random
from dataclasses import replace

import pytest
from repositories import create_commit, run_git

from jaxbench.commands.bisect.layout import BisectionReport
from jaxbench.commands.bisect.search import BisectionSearch
from jaxbench.commands.bisect.state import BisectionState, BisectionStep, PointComparison, Symptom
from jaxbench.commands.bisect.symptoms import classify_point, estimate_cost_ratio, has_intervals
from jaxbench.errors import UsageError
from jaxbench.protocol import CaseMetadata, Fault
from jaxbench.results.origin import Origin
from jaxbench.results.record import CaseRecord, Record, Trial
from jaxbench.sides.history import History, build_history


class NumberedHistory(History):
    """A linear history whose points are consecutive integers, as strings."""

    def list_points(self, start, end):
        return [str(index) for index in range(int(start), int(end) + 1)]


def make_fault(error):
    return Fault("raised", error, 1, cause=error.partition(":")[0])


class SimulatedComparator:
    """A fake comparator of two points (commits) that simulates samples.

    `levels` maps each point to a time, an error message, or None if the point does not build. A
    message that starts with "load " is a failure to load the bench file. `overrides` maps a point
    to an incorrect level, which replaces the true level the first time that the point is the after
    side. `noise` is the standard deviation of the log of each after time. Each round counts as one
    second.
    """

    cost_sign = 1

    def __init__(self, levels, noise, seed, overrides):
        self.levels = levels
        self.noise = noise
        self.rng = random.Random(seed)
        self.overrides = overrides

    def prepare_point(self, point):
        if self.levels[point] is None:
            raise UsageError("does not build")

    def compare_points(self, before, after, request):
        before_level = self.levels[before]
        after_level = self.overrides.pop(after, self.levels[after])
        case = CaseRecord("f", "f", {}, [CaseMetadata(), CaseMetadata()], stopped_early=True)
        record = Record([before, after], cases=[case], origin=Origin({}, is_finished=True))
        if isinstance(after_level, str):
            if after_level.startswith("load "):
                return PointComparison(
                    Record([before, after], []), make_fault(after_level.removeprefix("load "))
                )
            case.metadata[1].fault = make_fault(after_level)
            return PointComparison(record)

        def is_over_budget():
            return record.round_count > request.seconds and has_intervals(record)

        while not record.round_count or not (request.is_conclusive(record) or is_over_budget()):
            noisy_time = after_level * math.exp(self.rng.gauss(0, self.noise))
            case.trials.append(Trial({"real_time": [[before_level], [noisy_time]]}))
            record.round_count += 1
        return PointComparison(record)


def run_search(levels, history=None, noise=0.01, seed=0, overrides=()):
    """Bisect the simulated `levels`, and return the result, the state and the report document.

    Without `history`, `levels` is a list with one level for each commit of a linear history.
    `SimulatedComparator` describes the levels and the other parameters.
    """
    if not history:
        history = NumberedHistory("0", str(len(levels) - 1), [])
        levels = {str(index): level for index, level in enumerate(levels)}
    state, comparator = BisectionState(), SimulatedComparator(levels, noise, seed, dict(overrides))
    result = BisectionSearch(history, comparator, state, 25, lambda _: None).find_first_bad_point()
    report = BisectionReport(state, result, "commit", str, lambda _: "", "")
    assert report.to_json()["culprit"] == result.culprit
    return result, state, report.to_document()


@pytest.mark.parametrize("noise", [0.01, 0.06])
def test_culprit_is_found_at_random_index_among_failing_commits(noise):
    for seed in range(60):
        rng = random.Random(seed)
        culprit = rng.randrange(1, 32)
        levels = [1.3 if index >= culprit else 1 for index in range(32)]
        for index in rng.sample(range(1, 31), 3):
            levels[index] = rng.choice([None, "load ImportError: x", "ValueError: y"])
        result, state, _ = run_search(levels, noise=noise, seed=seed)
        assert str(culprit) in [*result.skipped_points, result.culprit]
        # The status is "hidden" if the culprit or its parent cannot be measured.
        is_hidden = any(level not in (1, 1.3) for level in levels[culprit - 1 : culprit + 1])
        assert result.status == ("hidden" if is_hidden else "confirmed")
        assert len(state.steps) <= 11


def test_step_uses_more_sample_pairs_when_noise_is_higher():
    low_noise_state, high_noise_state = (
        run_search([1] * 9 + [1.3] * 23, noise=noise)[1] for noise in (0.01, 0.12)
    )
    assert max(step.pairs for step in list(low_noise_state.steps.values())[1:]) == 4
    assert max(step.pairs for step in list(high_noise_state.steps.values())[1:]) > 6


def test_time_limit_cannot_end_a_step_before_its_interval_can_exclude_one():
    def make_record(round_count):
        trials = [
            Trial({"real_time": [[1 + index / 100 for index in range(9)], [40 + offset / 10] * 9]})
            for offset in range(round_count)
        ]
        metadata = [CaseMetadata(), CaseMetadata()]
        return Record(
            [], [], cases=[CaseRecord("f", "f", {}, metadata, trials, process_variance=0)]
        )

    records = list(map(make_record, range(3, 6)))
    lower_bounds = [estimate_cost_ratio(record, record.cases[0]).bounds[0] for record in records]
    assert lower_bounds[0] == 1
    assert list(map(has_intervals, records)) == [bound > 1 for bound in lower_bounds]


def test_record_has_intervals_once_pending_row_has_five_pairs():
    def make_record(pair_count):
        trials = [
            Trial({"real_time": [[1], [1 + pair_index / 100]]}) for pair_index in range(pair_count)
        ]
        cases = [
            CaseRecord(
                name, name, {}, [CaseMetadata(), CaseMetadata()], trials[: pair_count * index]
            )
            for index, name in enumerate("ab")
        ]
        return Record([], [], cases=cases)

    assert [has_intervals(make_record(pair_count)) for pair_count in (1, 4, 5)] == [
        False,
        False,
        True,
    ]


def test_skipped_commits_adjacent_to_culprit_are_reported():
    result, _, document = run_search([1, 1, None, None, 1.3, 1.3])
    assert (result.last_good, result.skipped_points, result.culprit) == ("1", ["2", "3"], "4")
    assert "may contain the cause: 2, 3" in document.warnings[0]


@pytest.mark.parametrize(("misclassified_point", "level"), [("4", 1.3), ("8", 1)])
def test_misclassified_step_fails_confirmation_and_is_corrected(misclassified_point, level):
    result, state, _ = run_search([1] * 6 + [1.3] * 10, overrides={misclassified_point: level})
    assert (result.status, result.culprit) == ("confirmed", "6")
    assert state.steps[misclassified_point].is_strict


def test_two_step_slowdown_reports_one_culprit_with_note():
    result, _, document = run_search([1] * 5 + [1.3] * 6 + [1.69] * 5)
    assert result.culprit in ("5", "11")
    assert "a part of the ratio" in document.notes[0]


def test_largest_sure_slowdown_is_followed_and_every_ratio_is_reported():
    class TwoCaseComparator(SimulatedComparator):
        """Adds a noiseless case that is 1.5 times slower to the comparison of the ends."""

        def compare_points(self, before, after, request):
            def is_conclusive(record):
                trials = [Trial({"real_time": [[1], [1.5]]})] * record.round_count
                record.cases[1:] = [CaseRecord("small", "small", {}, [CaseMetadata()] * 2, trials)]
                return request.is_conclusive(record)

            is_ends = request.case_names is None
            return super().compare_points(
                before, after, replace(request, is_conclusive=is_conclusive) if is_ends else request
            )

    for seed in range(20):
        comparator = TwoCaseComparator({"0": 1, "1": 1, "2": 10}, 1, seed, {})
        state, history = BisectionState(), NumberedHistory("0", "2", [])
        result = BisectionSearch(
            history, comparator, state, 60, lambda _: None
        ).find_first_bad_point()
        report = BisectionReport(state, result, "commit", str, lambda _: "", "").to_json()
        assert (report["case"], report["other_cases"]) == ("f", ["small"])
        assert [row["ratio"] > 3 for row in report["ends"]] == [True, False]


def test_surely_slower_step_is_bad_even_if_its_size_is_uncertain():
    for seed in range(10):
        result, state, _ = run_search([1, 1, 3, 9, 9], noise=0.4, seed=seed)
        assert result.culprit in ("2", "3") and state.steps["2"].place != "skipped"


def test_resumed_report_keeps_skipped_steps():
    result, state, _ = run_search([1, 1, 1.3, 1.3])
    state.steps["9"] = BisectionStep("skipped", "inconclusive", may_change=True)
    for _ in range(2):
        state = BisectionState.from_json(state.to_json())
    report = BisectionReport(state, result, "commit", str, lambda _: "", "").to_json()
    assert "9" not in state.steps
    assert [step["side"] for step in report["steps"] if step["place"] == "skipped"] == ["9"]


def test_gradual_slowdown_has_no_culprit():
    result, _, document = run_search([1.004**index for index in range(64)])
    assert (result.status, result.culprit) == ("unconfirmed", None)
    assert "many small steps" in document.warnings[-1]


@pytest.mark.parametrize("final_level", [1, 0.5])
def test_search_is_skipped_when_bad_endpoint_is_not_slower(final_level):
    result, state, document = run_search([1, 2, 2, final_level])
    assert (result.status, result.culprit, state.steps) == ("no difference", None, {})
    assert document.title.startswith("Nothing to bisect")


@pytest.mark.parametrize("prefix", ["", "load "])
def test_commit_with_different_failure_is_skipped(prefix):
    target_error = f"{prefix}the process died of SIGSEGV"
    unrelated_error = f"{prefix}ImportError: x"
    result, state, _ = run_search([1, 1, 1, 1, unrelated_error, 1, target_error, target_error])
    assert (result.status, result.culprit) == ("confirmed", "6")
    assert state.steps["4"].place == "skipped"


@pytest.fixture(scope="module")
def merge_history(tmp_path_factory):
    """Create a history with a merge, and return its directory and each `git:HASH` by commit name.

    The main branch is a - b - c - m - d. The branch x - y - z starts at a, and m merges it.
    """
    root = tmp_path_factory.mktemp("merged")
    points = {name: create_commit(root, name, {}) for name in "abc"}
    run_git(root, "checkout", "-q", "-b", "topic", "HEAD~2")
    points |= {name: create_commit(root, name, {}) for name in "xyz"}
    run_git(root, "checkout", "-q", "main")
    run_git(root, "merge", "-q", "--no-ff", "-m", "merge", "topic")
    points["m"] = "git:" + run_git(root, "rev-parse", "HEAD")
    return root, points | {"d": create_commit(root, "d", {})}


@pytest.mark.parametrize(
    ("endpoints", "slow_names", "unbuildable_names", "expected_names"),
    [
        ("bd", "yzmd", "", "xy"),  # the culprit is on the merged branch
        ("bd", "xyzmd", "", "ax"),
        ("bd", "cmd", "", "bc"),
        ("bd", "md", "", "cm"),  # slow only when both branches are combined
        ("bd", "yzmd", "z", "xy"),
        ("bd", "md", "z", "yzm"),
        ("bd", "axyzmd", "", "cm"),  # b is faster than a, and the merge reverts that speedup
        ("yd", "cmd", "", "bc"),  # the good endpoint is on the merged branch
        ("cz", "yz", "", "xy"),  # the good endpoint is not an ancestor of the bad endpoint
    ],
)
def test_culprit_is_found_across_merges(
    merge_history, endpoints, slow_names, unbuildable_names, expected_names
):
    root, points = merge_history
    levels = {
        point: None if name in unbuildable_names else 1.3 if name in slow_names else 1
        for name, point in points.items()
    }
    result, _, _ = run_search(
        levels, build_history([points[endpoints[0]]], [points[endpoints[1]]], root)
    )
    assert [result.last_good, *result.skipped_points, result.culprit] == [
        points[name] for name in expected_names
    ]


def test_fix_on_good_branch_is_not_reported_as_regression(merge_history):
    root, points = merge_history
    levels = {point: 1 if name == "c" else 1.3 for name, point in points.items()}
    with pytest.raises(UsageError, match="has a fix that the bad one lacks"):
        run_search(levels, build_history([points["c"]], [points["z"]], root))


def test_commit_with_kernel_copied_from_working_tree_is_skipped():
    case = CaseRecord(
        "f", "f", {}, [CaseMetadata(), CaseMetadata()], [Trial({"real_time": [[1.0], [2.0]]})] * 8
    )
    record = Record(
        ["a", "b"], [], cases=[case], fingerprints=[{"kernel.py": "1"}, {"kernel.py": "2"}]
    )
    symptom = Symptom("slower", "f", gap=0.7)
    assert classify_point(PointComparison(record), symptom, False).ratio == pytest.approx(2)
    record.overlay_files[1].append("kernel.py")
    assert classify_point(PointComparison(record), symptom, False) == BisectionStep(
        "skipped", "has no kernel.py"
    )
