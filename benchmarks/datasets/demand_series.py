"""Multi-step demand forecasts on real databases, and their series computed by independent SQL."""

from dataclasses import dataclass
from pathlib import Path

import duckdb
import pandas as pd

MIN_HISTORY_WINDOWS = 13


@dataclass(frozen=True)
class DemandTask:
    name: str
    entity_table: str
    key: str
    event_table: str
    value: str
    horizon: str
    step_count: int
    season_length: int
    test_origins: tuple[str, ...]  # the first day of each forecast
    validation_origins: tuple[str, ...]  # their windows end before the first test window
    promotion: str | None = None  # a column of `event_table` that is known ahead


TASKS = (
    DemandTask(
        "australia-tourism",
        "markets",
        "market_id",
        "monthly_trips",
        "trips_thousands",
        "1 month",
        12,
        12,
        ("2017-01-01", "2018-01-01", "2019-01-01"),
        ("2014-01-01", "2015-01-01", "2016-01-01"),
    ),
    DemandTask(
        "car-parts",
        "parts",
        "part_id",
        "monthly_sales",
        "quantity",
        "1 month",
        6,
        12,
        ("2000-10-01", "2001-04-01", "2001-10-01"),
        ("2000-01-01", "2000-04-01"),
    ),
    DemandTask(
        "pasta-sales",
        "products",
        "product_id",
        "daily_sales",
        "quantity",
        "7 days",
        8,
        52,
        ("2018-01-01", "2018-03-05", "2018-05-07", "2018-07-02", "2018-09-03"),
        ("2017-01-02", "2017-03-06", "2017-05-08", "2017-07-03", "2017-09-04"),
        "on_promotion",
    ),
)


def load_series(task: DemandTask, data_directory: Path, origin: str) -> pd.DataFrame:
    """Return (unique_id, step, y, promotion). `step` is 1 for the window that starts at `origin`, and 0 before it."""
    if "month" in task.horizon:
        step_sql = "datediff('month', $origin::DATE, date) + 1"
    else:
        step_sql = "floor((date - $origin::DATE) / 7)::INTEGER + 1"
    promotion_sql = f"avg({task.promotion}::INTEGER)" if task.promotion else "0"
    sql = f"""
        WITH totals AS (
            SELECT {task.key} AS unique_id, {step_sql} AS step, sum({task.value})::DOUBLE AS y,
                   {promotion_sql}::DOUBLE AS promotion
            FROM read_parquet($path) GROUP BY ALL
        ), windows AS (
            SELECT unique_id, unnest(range(min(step), {task.step_count + 1})) AS step
            FROM totals GROUP BY unique_id HAVING min(step) <= {1 - MIN_HISTORY_WINDOWS}
        )
        SELECT unique_id, step, coalesce(y, 0) AS y, coalesce(promotion, 0) AS promotion
        FROM windows LEFT JOIN totals USING (unique_id, step) ORDER BY unique_id, step"""
    path = data_directory / task.name / "db" / f"{task.event_table}.parquet"
    with duckdb.connect(config={"threads": 1}) as connection:
        return connection.execute(sql, {"origin": origin, "path": str(path)}).df()
