import duckdb
import numpy as np
import pytest

from duckrt.graph import node_builder, nodes, parent_joins
from duckrt.pipeline.database import prepare_database
from tests.support.executions import run_inside_call

CALL = "'people', 'count(visits.*)', horizon := '7 days'"


@pytest.fixture
def visits(con):
    """Every third visit has no person, and the visits are stored newest first."""
    con.execute("""
        CREATE TABLE people AS SELECT range AS id FROM range(20);
        CREATE TABLE visits AS
        SELECT i AS id, CASE WHEN i % 3 > 0 THEN i % 20 END AS person_id, i * 10 AS minutes,
            DATE '2024-06-01' - i::INTEGER AS visited_at
        FROM range(100) _(i)""")
    return con


@pytest.mark.parametrize("max_cached_rows", [0, 1000])
def test_gather_rows_returns_rows_by_id(visits, monkeypatch, max_cached_rows):
    monkeypatch.setattr(nodes, "ALWAYS_CACHED_TABLE_ROWS", 0)
    monkeypatch.setattr(nodes, "MAX_CACHED_TABLE_ROWS", max_cached_rows)
    ids = np.random.default_rng(0).integers(-3, 103, 300)

    def gather_minutes(execution):
        graph = prepare_database(execution).graph
        table = graph.schema.get_table("visits")
        columns = {"minutes": f"r.{table.get_column('minutes').field}"}
        return graph.gather_rows(nodes.get_node_table_name(table), ids, columns)["minutes"].to_pylist()

    expected = [(99 - row_id) * 10 if 0 <= row_id < 100 else None for row_id in ids]
    assert run_inside_call(visits, CALL, gather_minutes) == expected


@pytest.mark.parametrize("repeated_id", [3, 19])
def test_repeat_in_ascending_key_is_an_error(visits, repeated_id):
    visits.execute(f"INSERT INTO people VALUES (NULL), ({repeated_id})")
    with pytest.raises(duckdb.Error, match=f"not unique: more than one row has {repeated_id}"):
        visits.execute(f"FROM rt_labels({CALL}, keys := ['people.id'])").fetchall()


def fetch_visit_nodes(con, arguments):
    """Return (id, minutes, the parent's id) of each stored visit, and the call's statements."""

    def fetch_nodes(execution):
        graph = prepare_database(execution).graph
        table = graph.schema.get_table("visits")
        columns = f"id, {table.get_column('minutes').field}, {graph.schema.get_links_from(table)[0].field}"
        rows = graph.workspace.fetch_rows(f"SELECT {columns} FROM {nodes.get_node_table_name(table)} ORDER BY id")
        return rows, "".join(graph.workspace.statements)

    return run_inside_call(con, arguments, fetch_nodes)


@pytest.mark.parametrize("inherits_time", [False, True])
def test_lookup_table_finds_the_same_parents_as_an_outer_join(visits, monkeypatch, inherits_time):
    visits.execute("""
        CREATE OR REPLACE TABLE people AS
        SELECT id - 5 AS id, id * 3 % 7 AS age, DATE '2024-01-01' + (id * 7 % 20)::INTEGER AS joined_at
        FROM people WHERE id <> 8;
        UPDATE visits SET person_id = CASE id WHEN 1 THEN -9223372036854775808 ELSE person_id - 6 + id % 4 END""")
    if inherits_time:
        visits.execute("ALTER TABLE visits DROP visited_at")
    arguments = "'people', 'age', links := ['visits.person_id -> people.id']"
    expected, statements = fetch_visit_nodes(visits, arguments)
    assert "parent_lookup" not in statements
    monkeypatch.setattr(parent_joins, "MIN_CHILD_ROWS", 0)
    actual, statements = fetch_visit_nodes(visits, arguments)
    assert "parent_lookup" in statements
    assert actual == expected
    assert {parent_id is None for _, _, parent_id in actual} == {False, True}


@pytest.mark.parametrize("distinct_day_count", [100, 2])
def test_sorting_by_period_gives_the_same_ids(visits, monkeypatch, distinct_day_count):
    visits.execute(f"UPDATE visits SET visited_at = DATE '2024-06-01' - (id % {distinct_day_count})::INTEGER")
    expected, _ = fetch_visit_nodes(visits, CALL)
    monkeypatch.setattr(node_builder, "MIN_PERIOD_ROWS", 10)
    monkeypatch.setattr(node_builder, "PERIOD_ROWS_PER_PARENT", 0)
    actual, statements = fetch_visit_nodes(visits, CALL)
    assert "INSERT INTO" in statements
    assert actual == expected


def test_events_after_the_last_anchor_are_not_stored(visits):
    all_rows, _ = fetch_visit_nodes(visits, CALL)
    rows, _ = fetch_visit_nodes(visits, f"{CALL}, anchor := ['2024-04-01', '2024-05-03']")
    assert len(all_rows) == 100
    assert rows == all_rows[:70]


def test_given_link_may_match_only_after_the_anchor(visits):
    visits.execute("UPDATE visits SET person_id = -1 WHERE visited_at < '2024-05-03'")
    visits.execute("CREATE TABLE calls AS SELECT id, id % 20 AS person_id, visited_at AS called_at FROM visits")
    arguments = "'people', 'count(calls.*)', '2024-05-03', horizon := '7 days'"
    assert visits.execute(f"FROM rt_labels({arguments}, links := ['visits.person_id -> people.id'])").fetchall()
