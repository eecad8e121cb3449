"""Where the parts of a chart go, in percent of its area, so that it fits any width."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

import msgspec

Number = Decimal | int | float
COLOURS = 6
_MOST_LABELS = 8
_WIDEST_BAR = 7.0
# So that a bar of next to nothing can be seen and clicked.
_LOWEST_BAR = 0.5


class Point(msgspec.Struct, frozen=True):
    value: Number
    tip: str
    link: str | None = None


class Series(msgspec.Struct, frozen=True):
    # A class in figures.css.
    ink: str
    # One for each label.
    points: list[Point | None]
    is_dashed: bool = False


class Mark(msgspec.Struct, frozen=True):
    """A bar, or with no width a dot."""

    point: Point
    ink: str
    column: int
    x: float
    y: float
    width: float = 0
    height: float = 0


class Plot(msgspec.Struct, frozen=True):
    ticks: list[tuple[float, str]]
    labels: list[tuple[float, str]]
    marks: list[Mark]
    lines: list[tuple[Series, str]] = []


def ink(index: int, is_rest: bool = False) -> str:
    return "rest" if is_rest else f"c{index % COLOURS}"


def percent(part: Number | None, whole: Number | None) -> float:
    return round(min(max(100 * float(part or 0) / float(whole), 0), 100), 3) if whole else 0


class Axis(msgspec.Struct, frozen=True):
    """Writes the ticks. `scale` turns a value into the unit in which they are round."""

    write: Callable[[float], str]
    scale: float = 1
    least_step: float = 1e-9

    def fit(self, greatest: Number) -> tuple[float, list[tuple[float, str]]]:
        """The value at the top of the chart, and the ticks."""
        most = float(greatest) * self.scale or 1
        size = 10.0 ** math.floor(math.log10(most / 5))
        step = max(
            next(size * n for n in (1, 2, 5, 10, 20) if size * n * 5 >= most), self.least_step
        )
        steps = math.ceil(most / step)
        ticks = [(100 - percent(n, steps), self.write(n * step)) for n in range(steps + 1)]
        return steps * step / self.scale, ticks


def _labels(labels: Sequence[str]) -> list[tuple[float, str]]:
    every = math.ceil(len(labels) / _MOST_LABELS) or 1
    return [(percent(n + 0.5, len(labels)), labels[n]) for n in range(0, len(labels), every)]


def _heights(series: Sequence[Series]) -> list[list[float]]:
    columns = zip(*(each.points for each in series), strict=True)
    return [[max(float(point.value), 0) if point else 0 for point in column] for column in columns]


def bars(labels: Sequence[str], series: Sequence[Series], axis: Axis, stack: bool = True) -> Plot:
    heights = _heights(series)
    top, ticks = axis.fit(max(map(sum if stack else max, heights), default=0))
    abreast = 1 if stack else len(series)
    width = min(76 / max(len(labels), 1) / abreast, _WIDEST_BAR)
    marks = []
    for column, values in enumerate(heights):
        x, floor = percent(column + 0.5, len(labels)) - width * abreast / 2, 100.0
        for each, value in zip(series, values, strict=True):
            height = percent(value, top)
            if (point := each.points[column]) and value:
                seen = max(height, _LOWEST_BAR)
                marks.append(Mark(point, each.ink, column, x, floor - seen, width, seen))
            x, floor = (x, floor - height) if stack else (x + width, floor)
    return Plot(ticks, _labels(labels), marks)


def lines(labels: Sequence[str], series: Sequence[Series], axis: Axis) -> Plot:
    top, ticks = axis.fit(max(map(max, _heights(series)), default=0))
    marks, paths = [], []
    for each in series:
        dots = [
            Mark(point, each.ink, n, percent(n + 0.5, len(labels)), 100 - percent(point.value, top))
            for n, point in enumerate(each.points)
            if point
        ]
        paths.append((each, " ".join(f"{dot.x:.2f},{dot.y:.2f}" for dot in dots)))
        marks += [] if each.is_dashed else dots
    return Plot(ticks, _labels(labels), sorted(marks, key=lambda m: (m.column, -m.y)), paths)


def waterfall(steps: Sequence[Number]) -> tuple[float, list[tuple[float, float]]]:
    """Where zero is, and the left edge and width of each step and then of their sum."""
    ends = [0.0]
    for step in steps:
        ends.append(ends[-1] + float(step))
    low, span = min(ends), max(ends) - min(ends)
    edges = [*zip(ends, ends[1:], strict=False), (0.0, ends[-1])]  # noqa: RUF007
    places = [(percent(min(a, b) - low, span), percent(abs(a - b), span)) for a, b in edges]
    return percent(-low, span), places
