"""Computes the SVG coordinates of charts and the colours of heat maps."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxbench.report.document import LineChart, RooflinePoint
from jaxbench.text import format_quantity

_PLOT_LEFT, _PLOT_RIGHT, _PLOT_TOP, _PLOT_BOTTOM = (
    54,
    282,
    10,
    140,
)  # the plot area, in SVG coordinates
# Blue and orange are distinguishable with every common type of colour blindness.
_NEUTRAL_RGB, _BETTER_RGB, _WORSE_RGB = (246, 246, 244), (74, 152, 214), (234, 134, 38)
SATURATION_FACTOR = 4  # the speed-up or slowdown at which the colour reaches full intensity

Tick = tuple[float, str]  # coordinate, label
Marker = tuple[float, float, str]  # x, y, tooltip


class Plot(NamedTuple):
    """A chart in SVG coordinates, which the HTML template renders."""

    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    series: dict[str, list[Marker]]


def compute_cell_colour(speedup: float) -> str:
    """Return the heat map colour of `speedup`, as "#RRGGBB"."""
    intensity = min(abs(math.log(speedup, SATURATION_FACTOR)), 1) ** 0.75
    saturated_rgb = _BETTER_RGB if speedup > 1 else _WORSE_RGB
    channels = (
        round(start + (end - start) * intensity)
        for start, end in zip(_NEUTRAL_RGB, saturated_rgb, strict=True)
    )
    return "#" + bytes(channels).hex()


def build_line_plot(chart: LineChart) -> Plot | None:
    """Lay out `chart`. Return None if it has no points, or if any |value| exceeds 1e60."""
    points = [point for series in chart.series.values() for point in series]
    if not points or any(abs(value) > 1e60 for point in points for value in point):
        return None
    scale_x, x_ticks = _make_scale([x for x, _ in points], _PLOT_LEFT, _PLOT_RIGHT)
    scale_y, y_ticks = _make_scale([y for _, y in points], _PLOT_BOTTOM, _PLOT_TOP)
    return Plot(
        chart.title,
        chart.axis,
        [(scale_x(x), f"{x:g}" if x < 1e4 else _format_tick(x, "")) for x in x_ticks],
        [(scale_y(y), _format_tick(y, chart.unit)) for y in y_ticks],
        {
            name: [
                (scale_x(x), scale_y(y), f"{x:g}: {format_quantity(y, chart.unit)}")
                for x, y in series
            ]
            for name, series in chart.series.items()
        },
    )


def build_roofline_plot(series: dict[str, list[RooflinePoint]]) -> Plot | None:
    """Lay out a roofline chart. Return None if `series` has no points.

    Each case's coordinates are normalized by the peak FLOP/s and peak bandwidth that apply to that
    case. A single roofline therefore fits cases with different dtypes and cache levels.
    """
    all_points = [point for points in series.values() for point in points]
    if not all_points:
        return None
    x_values = [
        0.1,
        10,
        *(point.compute_utilization / point.memory_utilization for point in all_points),
    ]
    min_x, max_x = min(x_values), max(x_values)
    scale_x, x_ticks = _make_scale(x_values, _PLOT_LEFT, _PLOT_RIGHT)
    scale_y, y_ticks = _make_scale(
        [min_x, 1.5, *(point.compute_utilization for point in all_points)], _PLOT_BOTTOM, _PLOT_TOP
    )

    def make_marker(point: RooflinePoint) -> Marker:
        memory_text, compute_text = (format_quantity(fraction, "share") for fraction in point[1:])
        tooltip = (
            f"{point.name}: {memory_text} of the memory ceiling, "
            f"{compute_text} of the compute ceiling"
        )
        return (
            scale_x(point.compute_utilization / point.memory_utilization),
            scale_y(point.compute_utilization),
            tooltip,
        )

    ceiling_markers = [(scale_x(x), scale_y(min(1, x)), "the ceiling") for x in (min_x, 1, max_x)]
    return Plot(
        "Share of peak FLOP/s",
        "FLOPs a byte, over the machine's balance",
        [(scale_x(x), f"{x:g}") for x in x_ticks],
        [(scale_y(y), f"{100 * y:g}%") for y in y_ticks],
        {"ceiling": ceiling_markers}
        | {name: list(map(make_marker, points)) for name, points in series.items() if points},
    )


def _format_tick(value: float, unit: str) -> str:
    return format_quantity(value, unit).replace(".00", "").replace(".0 ", " ").replace(".0k", "k")


def _make_scale(
    values: list[float], start: int, stop: int
) -> tuple[Callable[[float], float], list[float]]:
    """Return (scale function, tick values) for an axis that covers `values`.

    The function maps a value to a coordinate from `start` to `stop`. The scale is logarithmic if
    all `values` are positive, and linear otherwise.
    """
    low, high = min(values), max(values)
    transform: Callable[[float], float] = math.log10 if low > 0 else float
    ticks = [low, high]
    if low > 0:
        if high < 2 * low:  # widen the range, so that the chart does not magnify noise
            midpoint = math.sqrt(low * high)
            ticks = [low, high] = [midpoint / 1.42, midpoint * 1.42]
        exponents = range(math.floor(transform(low)), math.ceil(transform(high)) + 1)
        for mantissas in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 4, 5, 7)):
            candidate_ticks = (
                mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas
            )
            ticks_in_range = [tick for tick in candidate_ticks if low <= tick <= high]
            if len(ticks_in_range) > 1:
                ticks = ticks_in_range[:: math.ceil(len(ticks_in_range) / 5)]
                break
    extent = transform(high) - transform(low) or 1
    return (
        lambda value: round(
            start + (stop - start) * (transform(value) - transform(low)) / extent, 1
        ),
        ticks,
    )
