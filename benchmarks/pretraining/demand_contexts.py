"""Captures the contexts of the demand forecasts, with head := 'none'."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import duckdb
import numpy as np

import duckrt
from benchmarks.datasets.demand_series import DemandTask, load_series
from benchmarks.datasets.demand_situations import Situation, build_is_scored_sql, count_steps, load_tables
from benchmarks.harness.instrumentation import intercept_batches
from duckrt.pipeline.task_factory import iter_tasks

ORIGIN_COUNT = 2


def capture_task(
    task: DemandTask, data: Path, split: str, situation: Situation, inspect_batch: Callable[..., Any]
) -> tuple[list[Any], np.ndarray]:
    """Like `instrumentation.capture`, for the first, the middle and the last step at the latest origins.

    A row that is not scored has the label NaN.
    """
    step_count = count_steps(task, situation)
    steps = (1, (step_count + 1) // 2, step_count)
    origins = task.test_origins if split == "test" else task.validation_origins
    is_scored_sql = build_is_scored_sql(task, situation)
    batches = []
    labels = []
    for origin in origins[-ORIGIN_COUNT:]:
        with (
            duckdb.connect(config={"threads": 1}) as connection,
            intercept_batches(inspect_batch) as captured,
            mock.patch(
                "duckrt.pipeline.predict.map_tasks",
                lambda function, database: [function(each) for each in iter_tasks(database) if each.step in steps],
            ),
        ):
            duckrt.register(connection)
            load_tables(connection, task, data, origin, situation)
            connection.register("actual", load_series(task, data, origin))
            answers = connection.execute(
                f"SELECT CASE WHEN {is_scored_sql} THEN y END AS y FROM rt_predict('{task.entity_table}', "
                f"'sum({task.event_table}.{task.value})', '{origin}', horizon := '{task.horizon}', "
                f"steps := {step_count}, head := 'none') p "
                f"LEFT JOIN actual ON unique_id = {task.key} AND actual.step = p.step ORDER BY median",
            )
            labels.append(answers.df()["y"].to_numpy(np.float64))
        batches += captured
    return batches, np.concatenate(labels)
