"""The demand databases as they are, cut to a short history, and with entities that are new at the origin."""

from enum import StrEnum
from pathlib import Path

import duckdb

from benchmarks.datasets.demand_series import DemandTask

SHORT_HISTORY_LENGTH = "18 months"
LAUNCHED_FRACTION = 3  # one entity in this many is launched within the data
MAX_NEW_WINDOWS = 3
MAX_STEP_COUNT = 6  # where the history is cut


class Situation(StrEnum):
    WHOLE_HISTORY = "whole-history"
    SHORT_HISTORY = "short-history"
    NEW_ENTITIES = "new-entities"


def _build_new_entity_sql(task: DemandTask) -> str:
    return f"hash({task.key}) % {2 * LAUNCHED_FRACTION} = 0"


def load_tables(
    connection: duckdb.DuckDBPyConnection, task: DemandTask, data: Path, origin: str, situation: Situation
) -> None:
    """Half of the launched entities start at random times, so that a fit has seen launches. The others are new."""
    for path in (data / task.name / "db").glob("*.parquet"):
        connection.read_parquet(str(path)).to_table(path.stem)
    delete_sql = f"DELETE FROM {task.event_table} WHERE date < DATE '{origin}' - "
    if situation is Situation.SHORT_HISTORY:
        connection.execute(f"{delete_sql} INTERVAL '{SHORT_HISTORY_LENGTH}'")
    if situation is Situation.NEW_ENTITIES:
        draw_sql = f"(hash({task.key}) // 1000 % 1000)::INTEGER"
        window_count_sql = f"1 + {draw_sql} % {MAX_NEW_WINDOWS}"
        connection.execute(
            f"{delete_sql} INTERVAL '{task.horizon}' * ({window_count_sql}) AND {_build_new_entity_sql(task)}"
        )
        connection.execute(
            f"{delete_sql} INTERVAL '{task.horizon}' * ({draw_sql} * {3 * task.season_length} // 1000) "
            f"AND hash({task.key}) % {2 * LAUNCHED_FRACTION} = 1"
        )


def count_steps(task: DemandTask, situation: Situation) -> int:
    return task.step_count if situation is Situation.WHOLE_HISTORY else min(task.step_count, MAX_STEP_COUNT)


def build_is_scored_sql(task: DemandTask, situation: Situation) -> str:
    return _build_new_entity_sql(task) if situation is Situation.NEW_ENTITIES else "true"
