"""Computes the statistics behind a report's tables and plots."""

from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from duckrt.common.sql_text import join_with_commas

MIN_BIN_COUNT = 2
MAX_BIN_COUNT = 10
MIN_ROWS_PER_BIN = 10
MAX_DRIVER_COUNT = 8
SECONDS_PER_DAY = 86400
LOWER_IS_BETTER_METRICS = ("log_loss", "calibration_error", "mae", "rmse", "wape", "brier")

Record = dict[str, Any]


def query_table(sql: str, table: pa.Table, **other_tables: pa.Table) -> list[Record]:
    """Run `sql`, which reads `table` as input_rows, and `other_tables` by their names."""
    with duckdb.connect() as con:
        for name, rows in {"input_rows": table, **other_tables}.items():
            con.register(name, rows)
        return con.sql(sql).to_arrow_table().to_pylist()


def _compute_weighted_mean(folds: list[Record]) -> float | None:
    scored = [fold for fold in folds if fold["value"] is not None]
    if not scored:
        return None
    return sum(fold["value"] * fold["rows"] for fold in scored) / sum(fold["rows"] for fold in scored)


def compute_mean_scores(scores: pa.Table) -> dict[str, dict[str, float | None]]:
    """Average the folds, weighted by their row counts. Keyed by method and metric, in rt_evaluate's order."""
    folds_by_method: dict[str, dict[str, list[Record]]] = {}
    for row in scores.to_pylist():
        folds_by_method.setdefault(row["method"], {}).setdefault(row["metric"], []).append(row)
    return {
        method: {metric: _compute_weighted_mean(folds) for metric, folds in folds_by_metric.items()}
        for method, folds_by_metric in folds_by_method.items()
    }


def select_best_score(metric: str, values: list[float | None], level: float) -> float | None:
    """For coverage, the best score is the closest to the requested `level`, and for bias, to 0."""
    scores = [value for value in values if value is not None]
    if metric in ("coverage", "bias"):
        ideal = level if metric == "coverage" else 0
        return min(scores, key=lambda value: abs(value - ideal), default=None)
    if metric in LOWER_IS_BETTER_METRICS:
        return min(scores, default=None)
    return max(scores, default=None)


def group_scores_by_fold(scores: pa.Table, metric: str) -> list[Record]:
    """Return one row of rt_evaluate for each anchor and step, with every method's `metric` under "scores"."""
    folds: dict[tuple, Record] = {}
    for row in scores.to_pylist():
        if row["metric"] == metric:
            fold = folds.setdefault((row["anchor"], row.get("step")), row | {"scores": {}})
            fold["scores"][row["method"]] = row["value"]
    return list(folds.values())


def _build_plotted_value_sqls(column_names: list[str], predicts_time: bool) -> tuple[str, str]:
    """Return numeric expressions for the predicted and the actual value of a backtest row."""
    if predicts_time:
        origin = "coalesce(epoch(as_of), min(epoch(actual)) OVER ())"
        return (
            f"(epoch(prediction) - {origin}) / {SECONDS_PER_DAY}",
            f"(epoch(actual) - {origin}) / {SECONDS_PER_DAY}",
        )
    if "probabilities" in column_names:
        return "coalesce(probability, 0)", "prediction IS NOT DISTINCT FROM actual"
    return next(name for name in ("score", "probability", "prediction") if name in column_names), "actual"


@dataclass
class CalibrationBins:
    """The backtest's rows in quantile bins, from the highest prediction down."""

    predicted: np.ndarray  # (bin_count,) means
    actual: np.ndarray  # (bin_count,) means
    row_counts: np.ndarray  # (bin_count,)
    has_lift: bool  # whether a ratio to the overall mean is meaningful

    @property
    def overall_mean(self) -> float:
        return float(np.average(self.actual, weights=self.row_counts))

    @classmethod
    def from_backtest(cls, backtest_rows: pa.Table) -> "CalibrationBins":
        column_names = backtest_rows.column_names
        predicts_time = "lower" in column_names and pa.types.is_temporal(backtest_rows["median"].type)
        predicted_sql, actual_sql = _build_plotted_value_sqls(column_names, predicts_time)
        bin_count = int(np.clip(len(backtest_rows) // MIN_ROWS_PER_BIN, MIN_BIN_COUNT, MAX_BIN_COUNT))
        # Tied predictions share a bin, so that the row order cannot produce a spurious lift.
        bins = query_table(
            f"""WITH points AS (
                SELECT ({predicted_sql})::DOUBLE AS x, ({actual_sql})::DOUBLE AS y FROM input_rows
            ), binned AS (
                SELECT *, (rank() OVER (ORDER BY x DESC) - 1) * {bin_count} // count(*) OVER () AS bin_index FROM points
            )
            SELECT avg(x) AS predicted, avg(y) AS actual, count(*) AS row_count, min(y) AS min_actual
            FROM binned GROUP BY bin_index ORDER BY bin_index""",
            backtest_rows,
        )
        columns = {name: np.array([row[name] for row in bins]) for name in bins[0]}
        has_lift = not predicts_time and columns["min_actual"].min() >= 0 and columns["actual"].max() > 0
        return cls(columns["predicted"], columns["actual"], columns["row_count"], bool(has_lift))


def count_explained_predictions(attributions: pa.Table) -> int:
    names = [name for name in attributions.column_names if name.startswith("key_") or name in ("as_of", "step", "rank")]
    sql = f"SELECT count(*) AS row_count FROM (SELECT DISTINCT {join_with_commas(names)} FROM input_rows)"
    return query_table(sql, attributions)[0]["row_count"]


def _build_typical_value_sql(condition: str) -> str:
    """Aggregate `value` over the rows that satisfy `condition`: the median if most are numbers, else the mode."""
    is_numeric = f"avg((TRY_CAST(value AS DOUBLE) IS NOT NULL)::INTEGER) FILTER ({condition}) >= 0.5"
    median = f"quantile_disc(TRY_CAST(value AS DOUBLE), 0.5) FILTER ({condition})"
    mode = f"mode(coalesce(value, 'none')) FILTER ({condition})"
    return f"{{'number': CASE WHEN {is_numeric} THEN {median} END, 'text': {mode}}}"


def compute_drivers(attributions: pa.Table, prediction_count: int) -> list[Record]:
    """Return the source columns with the largest mean absolute effect, each with its most influential feature."""
    return query_table(
        f"""WITH features AS (
            SELECT source_table, source_column, description,
                sum(greatest(effect, 0)) AS increase, sum(greatest(-effect, 0)) AS decrease,
                {_build_typical_value_sql("effect > 0")} AS increasing_value,
                {_build_typical_value_sql("effect < 0")} AS decreasing_value
            FROM input_rows GROUP BY ALL
        )
        SELECT source_table, source_column,
            sum(increase) / {prediction_count} AS mean_increase, sum(decrease) / {prediction_count} AS mean_decrease,
            arg_max(struct_pack(description, increasing_value, decreasing_value), increase + decrease) AS top_feature
        FROM features GROUP BY ALL
        ORDER BY sum(increase + decrease) DESC, source_table, source_column LIMIT {MAX_DRIVER_COUNT}""",
        attributions,
    )
