"""The tables that support a decision: thresholds, classes, and the highest predictions with their reasons."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckrt.common.sql_text import join_with_commas
from duckrt.report.data import ReportData
from duckrt.report.statistics import Record, query_table
from duckrt.tasks.query import TaskType

FLAGGED_FRACTIONS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5)
THRESHOLD_DIGITS = 2
TOP_ROW_COUNT = 10
REASONS_PER_ROW = 3
MAX_CLASS_COUNT = 12


def select_last_step(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.equal(rows["step"], pc.max(rows["step"])))


def _round_threshold(probability: float) -> float:
    """Round down, keeping THRESHOLD_DIGITS digits of the distance from 0, or one of the distance from 1."""
    distance = min(probability, 10 * (1 - probability))
    if distance <= 0:
        return probability
    scale = 10 ** max(THRESHOLD_DIGITS - 1 - np.floor(np.log10(distance)), THRESHOLD_DIGITS)
    return float(np.floor(probability * scale) / scale)


def compute_thresholds(backtest_rows: pa.Table) -> list[Record]:
    """For round thresholds that flag about FLAGGED_FRACTIONS of the rows, from the highest down."""
    probabilities = backtest_rows["probability"].to_numpy()
    actual = backtest_rows["actual"].to_numpy()
    quantiles = np.quantile(probabilities, 1 - np.array(FLAGGED_FRACTIONS), method="lower")
    rows_by_count: dict[int, Record] = {}
    for threshold in map(_round_threshold, quantiles.tolist()):
        flagged = actual[probabilities >= threshold]
        row = {
            "threshold": threshold,
            "flagged_count": len(flagged),
            "flagged_fraction": len(flagged) / len(actual),
            "precision": float(flagged.mean()),
            "recall": float(flagged.sum() / actual.sum()) if actual.any() else None,
        }
        rows_by_count.setdefault(len(flagged), row)
    return list(rows_by_count.values())


def compute_class_scores(backtest_rows: pa.Table) -> list[Record]:
    """The precision and recall of the commonest classes."""
    return query_table(
        f"""WITH predicted AS (SELECT prediction AS class, count(*) AS predicted_count FROM input_rows GROUP BY ALL),
        actual AS (
            SELECT actual AS class, count(*) AS row_count, count(*) FILTER (prediction = actual) AS correct_count
            FROM input_rows GROUP BY ALL
        )
        SELECT class, row_count, correct_count / predicted_count AS precision, correct_count / row_count AS recall
        FROM actual LEFT JOIN predicted USING (class) ORDER BY row_count DESC, class LIMIT {MAX_CLASS_COUNT}""",
        backtest_rows,
    )


def select_top_rows(data: ReportData) -> list[Record]:
    """The highest predictions, or the earliest dates, each with the reasons that point that way."""
    query = data.query
    names = data.attributions.column_names
    score = next(name for name in ("score", "probability", "prediction") if name in names)
    conditions = ["true"]
    if query.steps:
        conditions.append(f"step = {query.steps if query.task_type is TaskType.SURVIVAL else 1}")
    if len(query.anchors) > 1:
        conditions.append("as_of = (SELECT max(as_of) FROM input_rows)")
    if query.task_type is TaskType.RANKING:
        conditions.append("rank = 1")
    sign = -1 if query.predicts_time else 1
    has_class = query.task_type in (TaskType.MULTICLASS, TaskType.RANKING)
    keys = join_with_commas([*data.key_aliases, "as_of"])
    return query_table(
        f"""SELECT {keys}, max({score}) AS score, {"any_value(prediction)" if has_class else "NULL"} AS class,
            list_sort(list(DISTINCT {{'order': -abs(effect), 'text': reason}}) FILTER ({sign} * effect > 0))
                [:{REASONS_PER_ROW}] AS reasons
        FROM input_rows WHERE {" AND ".join(conditions)} GROUP BY {keys}
        ORDER BY max({score}) {"ASC" if query.predicts_time else "DESC"}, {keys} LIMIT {TOP_ROW_COUNT}""",
        data.attributions,
    )
