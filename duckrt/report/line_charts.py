"""Charts over time: forecasts, survival curves and monitoring. The template draws them as SVG."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pyarrow as pa

from duckrt.common.number_text import format_percentage, format_quantity
from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import SECONDS_PER_DAY
from duckrt.report import axes
from duckrt.report.data import ReportData
from duckrt.report.formats import format_date, format_tick
from duckrt.report.statistics import Record, query_table

MAX_DATE_TICKS = 3
MAX_STEP_TICKS = 7
MIN_TICK_SPACING = 0.8  # as a fraction of the spacing of evenly placed ticks
CHARTED_ENTITY_COUNT = 3
RISK_GROUP_NAMES = ("Highest risk", "Middle", "Lowest risk")

Position = datetime | int


@dataclass
class Line:
    label: str  # lines with an empty label are left out of the legend
    style: str  # CSS classes
    points: list[tuple[Position, float]]


@dataclass
class LineChart:
    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    intervals: list[tuple[Position, float, float]] = field(default_factory=list)
    is_fraction: bool = False

    def __post_init__(self) -> None:
        self.lines = [line for line in self.lines if line.points]
        self._positions = sorted({position for line in self.lines for position, _ in line.points})
        values = [value for line in self.lines for _, value in line.points]
        values += [bound for _, *bounds in self.intervals for bound in bounds]
        self.y_axis = axes.build_y_axis(np.array([0, *values]))
        self.format_tick: Callable[[float], str] = format_percentage if self.is_fraction else format_tick
        self.format_value: Callable[[float], str] = format_percentage if self.is_fraction else format_quantity

    @property
    def interval_width(self) -> float:
        """The smallest distance between two positions, in SVG units."""
        coordinates = [self.to_coordinate(position) for position in self._positions]
        return round(float(np.diff(coordinates).min(initial=2 * axes.LINE_MARGIN)), 1)

    def format_position(self, position: Position) -> str:
        if not isinstance(position, datetime):
            return str(position)
        needs_time = np.diff([*map(_to_number, self._positions)]).min(initial=SECONDS_PER_DAY) < SECONDS_PER_DAY
        return format_date(position if needs_time else position.date())

    def to_coordinate(self, position: Position) -> float:
        first, current, last = map(_to_number, (self._positions[0], position, self._positions[-1]))
        fraction = (current - first) / (last - first) if last > first else 0.5
        return round(axes.LEFT + axes.LINE_MARGIN + fraction * (axes.RIGHT - axes.LEFT - 2 * axes.LINE_MARGIN), 1)

    def list_ticks(self) -> list[Position]:
        """Positions whose labels do not overlap, counted back from the last."""
        tick_count = MAX_DATE_TICKS if isinstance(self._positions[0], datetime) else MAX_STEP_TICKS
        min_spacing = MIN_TICK_SPACING * (axes.RIGHT - axes.LEFT) / (tick_count - 1)
        ticks = [self._positions[-1]]
        for position in reversed(self._positions):
            if self.to_coordinate(ticks[-1]) - self.to_coordinate(position) >= min_spacing:
                ticks.append(position)
        return ticks


def _to_number(position: Position) -> float:
    return (position - datetime.min).total_seconds() if isinstance(position, datetime) else position


def _list_points(rows: list[Record], name: str) -> list[tuple[Position, float]]:
    return [(row["position"], row[name]) for row in rows if row[name] is not None]


def _build_forecast_chart(title: str, rows: list[Record], has_intervals: bool) -> LineChart:
    lines = [
        Line("Actual", "neutral", _list_points(rows, "actual")),
        Line("Forecast at the time", "primary dashed", _list_points(rows, "backtest")),
        Line("Forecast", "primary", _list_points(rows, "forecast")),
    ]
    intervals = [(row["position"], row["lower"], row["upper"]) for row in rows if row["lower"] is not None]
    return LineChart(title, "Start of the period", "", lines, intervals if has_intervals else [])


def build_forecast_charts(data: ReportData, format_key: Callable[[Record], str]) -> list[LineChart]:
    """All entities together, then the largest ones. Intervals do not add up, so only single entities have them."""
    assert data.forecast_rows is not None and data.labels is not None
    keys = join_with_commas(data.key_aliases)
    start = "window_start" if data.query.steps else "as_of"
    # Folds may overlap, and then each window shows the latest forecast that was made for it.
    points_sql = f"""WITH predicted AS (
        FROM (
            SELECT {keys}, as_of, {start} AS position, actual, prediction AS backtest, lower, upper FROM input_rows
            UNION ALL BY NAME
            SELECT {keys}, as_of, {start} AS position, prediction AS forecast, lower, upper FROM forecast_rows
        ) QUALIFY as_of = max(as_of) OVER (PARTITION BY position)
    ), points AS (
        FROM predicted UNION ALL BY NAME
        SELECT DISTINCT {keys}, as_of AS position, label AS actual FROM labels
        WHERE as_of < (SELECT min(position) FROM predicted)
            {f"AND ({keys}) IN (SELECT ({keys}) FROM predicted)" if data.query.row_filter else ""}
    )"""
    tables = {"forecast_rows": data.forecast_rows, "labels": data.labels}
    function = "avg" if data.query.may_be_null else "sum"
    sums = join_with_commas(
        f"{function}({name}) AS {name}" for name in ("actual", "backtest", "forecast", "lower", "upper")
    )
    total_sql = f"{points_sql} SELECT position, {sums} FROM points GROUP BY ALL ORDER BY position"
    entity_sql = f"""{points_sql}, largest AS (
        SELECT {keys}, row_number() OVER (ORDER BY sum(forecast) DESC, sum(backtest) DESC, {keys}) AS entity_index
        FROM predicted GROUP BY {keys} QUALIFY entity_index <= {CHARTED_ENTITY_COUNT}
    ) FROM points JOIN largest USING ({keys}) ORDER BY entity_index, position"""
    rows_by_entity: dict[int, list[Record]] = {}
    for row in query_table(entity_sql, data.backtest_rows, **tables):
        rows_by_entity.setdefault(row["entity_index"], []).append(row)
    charts = [_build_forecast_chart(format_key(rows[0]), rows, has_intervals=True) for rows in rows_by_entity.values()]
    if len(charts) == 1:
        return charts
    title = "Average of all" if data.query.may_be_null else "Total"
    totals = query_table(total_sql, data.backtest_rows, **tables)
    return [_build_forecast_chart(title, totals, has_intervals=False), *charts]


def _query_survival_groups(rows: pa.Table, key_aliases: list[str], has_actual: bool) -> list[list[Record]]:
    """For each third of the entities by their last step's probability, the fraction with no event at each step."""
    keys = join_with_commas([*key_aliases, "as_of"])
    actual = ", actual" if has_actual else ""
    points = query_table(
        f"""WITH risks AS (
            SELECT *, max(probability) OVER (PARTITION BY {keys}) AS risk
            FROM (SELECT DISTINCT {keys}, step, probability{actual} FROM input_rows)
        ), grouped AS (
            SELECT *, (rank() OVER (ORDER BY risk DESC) - 1) * {len(RISK_GROUP_NAMES)} // count(*) OVER () AS risk_group
            FROM risks
        )
        SELECT risk_group, step AS position, 1 - avg(probability) AS predicted,
            {"1 - avg(actual::INTEGER)" if has_actual else "NULL"} AS actual
        FROM grouped GROUP BY ALL ORDER BY position""",
        rows,
    )
    return [[point for point in points if point["risk_group"] == index] for index in range(len(RISK_GROUP_NAMES))]


def build_survival_charts(data: ReportData) -> list[LineChart]:
    assert data.query.horizon
    charts = []
    for title, rows in (("In the backtest", data.backtest_rows), ("Predicted now", data.attributions)):
        lines = []
        groups = _query_survival_groups(rows, data.key_aliases, has_actual=rows is data.backtest_rows)
        for name, style, points in zip(RISK_GROUP_NAMES, ("secondary", "neutral", "primary"), groups, strict=True):
            for column, line_style, label in (("predicted", f"{style} dashed", name), ("actual", style, "")):
                if curve := _list_points(points, column):
                    lines.append(Line(label, line_style, [(0, 1.0), *curve]))
        if lines:
            x_label = f"Periods of {data.query.horizon.text}"
            charts.append(LineChart(title, x_label, "Share with no event yet", lines, is_fraction=True))
    return charts


def build_monitoring_chart(scores: pa.Table, metric: str, y_label: str, labels: dict[str, str]) -> LineChart | None:
    """`metric` at each as_of, for each method in `labels`, with the steps averaged."""
    points = query_table(
        """SELECT method, metric, anchor AS position, sum(value * rows) / sum(rows) AS value FROM input_rows
        WHERE anchor IS NOT NULL AND value IS NOT NULL GROUP BY ALL ORDER BY position""",
        scores,
    )
    lines = []
    for (method, label), style in zip(labels.items(), ("primary", "secondary dashed"), strict=False):
        rows = [point for point in points if (point["method"], point["metric"]) == (method, metric)]
        lines.append(Line(label, style, _list_points(rows, "value")))
    return LineChart("", "Date of the predictions", y_label, lines) if any(line.points for line in lines) else None
