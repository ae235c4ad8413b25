"""Convert a parsed text report back to a comparison, without recomputing its verdicts."""

from jaxbench.analysis.comparison import Comparison, ComparisonRow
from jaxbench.analysis.metrics import TIME_TITLES, make_metric
from jaxbench.errors import UsageError
from jaxbench.formats.read_commit import PastedReport
from jaxbench.results.rows import NS_PER_UNIT


def convert_pasted_report(
    report: PastedReport, label: str, requested_metric: str | None
) -> Comparison:
    """Return the comparison that `report` shows. `label` names the report's source.

    Raise `UsageError` if `requested_metric` is given and is not the report's metric.
    """
    names_by_title = {title: name for name, title in TIME_TITLES.items()}
    metric = make_metric(
        names_by_title.get(report.metric_title, report.metric_title), better=report.better
    )
    if requested_metric not in (None, metric.name):
        raise UsageError(
            f"--metric is {requested_metric}, but {label} is a report of {metric.title} only; "
            "omit --metric"
        )
    rows = []
    for name, verdict, before, after, cost_ratio, interval_factor in report.rows:
        ratio = cost_ratio and metric.to_cost(cost_ratio)
        bounds = (
            (ratio / interval_factor, ratio * interval_factor)
            if ratio and interval_factor
            else (None, None)
        )
        values = (value and value / NS_PER_UNIT.get(metric.unit, 1) for value in (before, after))
        rows.append(ComparisonRow(name, verdict, next(values), next(values), ratio, *bounds))
    notes = ["The values are taken from the report, to three significant digits."]
    return Comparison(
        rows, f"{label}: before", "after", metric, notes=notes, environment=report.environment
    )
