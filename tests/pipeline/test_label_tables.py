"""The lifetime of label tables: each split names its own, and none outlives its use."""

import pytest

from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.task_factory import create_task, iter_tasks
from tests.support.executions import run_inside_call

EVENTS_SQL = """
CREATE TABLE users AS SELECT i AS user_id, nullif(i % 4, 0) AS score FROM range(40) _(i);
CREATE TABLE clicks AS
SELECT i AS click_id, i % 40 AS user_id, TIMESTAMP '2024-01-01' + to_hours(12 * i) AS clicked_at FROM range(400) _(i);
"""
FORECAST = "'users', 'count(clicks.*)', ['2024-04-01', '2024-06-01'], horizon := '20 days'"
FILL_IN = "'users', 'score', rows := 'true'"


@pytest.fixture
def clicks(con):
    con.execute(EVENTS_SQL)
    return con


def list_tables(workspace):
    return {name for (name,) in workspace.fetch_rows("SHOW TABLES")}


def test_load_labels_leaves_the_labels_of_another_task_unchanged(clicks):
    def count_labels(execution):
        database = prepare_database(execution)
        tables = [task.load_labels().context_table for task in iter_tasks(database)]
        return [
            (len(table.available_times), *database.workspace.fetch_row(f"SELECT count(*) FROM {table.name}"))
            for table in tables
        ]

    earlier_counts, later_counts = run_inside_call(clicks, FORECAST, count_labels)
    assert earlier_counts == (4 * 40, 4 * 40)
    assert later_counts == (7 * 40, 7 * 40)


@pytest.mark.parametrize("arguments", [f"{FORECAST}, steps := 2, head := 'none'", FILL_IN], ids=["forecast", "fill-in"])
def test_query_groups_drop_each_label_table_after_use(clicks, arguments):
    def trace_tables(execution):
        database = prepare_database(execution)
        graph_tables = list_tables(database.workspace)
        split_tables = []
        for task in iter_tasks(database):
            for group in task.list_query_groups():
                with group as (labels, query_rows):
                    split = task.list_splits(labels, query_rows)[0]()
                    split_tables.append((split.visibility.label_table, list_tables(database.workspace)))
        return split_tables, list_tables(database.workspace) - graph_tables

    split_tables, remaining_tables = run_inside_call(clicks, arguments, trace_tables)
    names = {name for name, _ in split_tables}
    assert len(names) == len(split_tables) >= 4
    assert all(live_tables & names == {name} for name, live_tables in split_tables)
    assert remaining_tables == set()


def test_select_query_rows_applies_row_filter_to_one_call_only(clicks):
    def select_rows(execution):
        database = prepare_database(execution)
        task = create_task(database, database.query.anchors[0])
        labels = task.load_labels()
        return [len(task.select_query_rows(labels, row_filter)) for row_filter in ("id < 3", None)]

    assert run_inside_call(clicks, FORECAST, select_rows) == [3, 40]
