"""The fields of STRUCT, MAP, JSON and LIST columns are read like columns of their own."""

import duckdb
import pytest

from duckrt.pushdown import requests

TICKETS_SQL = """
CREATE TABLE tickets AS
SELECT id, {} AS details, CASE WHEN id >= 40 THEN is_urgent END AS is_escalated
FROM (SELECT id, hash(id) % 2 = 0 AS is_urgent, if(is_urgent, 'high', 'low') AS priority FROM range(300) AS _(id))
"""
EVENTS_SQL = """
CREATE TABLE users AS SELECT id, TIMESTAMP '2024-01-01' AS created_at FROM range(60) AS _(id);
CREATE TABLE events AS
SELECT n % 60 AS user_id, TIMESTAMP '2024-01-02' + to_hours(n) AS occurred_at,
       {'amount': n % 60 % 7, 'tags': [n % 3]} AS properties
FROM range(3000) AS _(n);
"""
FORECAST = "'users', 'sum(events.properties.amount)', '2024-04-01', horizon := '7 days'"


def fetch_field_roles(con, arguments=""):
    sql = f"SELECT column_name, role FROM rt_schema({arguments}) WHERE contains(column_name, '.')"
    return dict(con.execute(sql).fetchall())


@pytest.mark.slow
@pytest.mark.parametrize(
    "details_sql",
    [
        "{'meta': {'priority': priority}, 'size': id % 5}",
        "json_object(if(id % 3 = 0, 'Urgent', 'urgent'), is_urgent)",
        "CASE WHEN id <> 77 THEN json_object('it''s.odd', priority)::VARCHAR ELSE 'not json' END",
        "MAP {'score': is_urgent::INTEGER}",
        "['tag' || id % 7, priority, 'tag' || id % 11]",
        "[{'price': 1.5}, {'price': 2.5 + is_urgent::INTEGER}]",
    ],
)
def test_signal_in_a_field_is_learnt(con, details_sql):
    con.execute(TICKETS_SQL.format(details_sql))
    sql = "SELECT count(*) FILTER (prediction = (hash(id) % 2 = 0)) FROM rt_predict('tickets', 'is_escalated')"
    assert con.execute(sql).fetchone() == (40,)


def test_fields_get_the_roles_of_their_values(con):
    document_sql = """json_object(
        'count', id::VARCHAR, 'zip', '0' || id, 'is_new', id % 2 = 0, 'due', DATE '2024-01-01' + id::INTEGER,
        'closed', '31/05/2024', 'ended_at', 1700000000 + id, 'log', [{'at': '2024-05-31', 'state': 'won'}],
        'scores', [0.5, id])"""
    con.execute(TICKETS_SQL.format(document_sql))
    assert fetch_field_roles(con) == {
        "details.count": "number",
        "details.zip": "text",
        "details.is_new": "boolean",
        "details.due": "datetime",
        "details.closed": "skipped",
        "details.ended_at": "skipped",
        "details.scores.count": "number",
        "details.scores.mean": "number",
        "details.scores.max": "number",
    }


def test_arguments_name_a_field_or_its_column(con):
    con.execute(EVENTS_SQL + "ALTER TABLE events ADD settled_at TIMESTAMP DEFAULT '2025-01-01'")
    roles = fetch_field_roles(con, "exclude := ['events.properties.TAGS']")
    assert [name for name, role in roles.items() if role != "skipped"] == ["properties.amount"]
    assert fetch_field_roles(con, "exclude := ['events.properties']") == {}
    for subject, expected_count in (("properties", 5), ("properties.amount", 1)):
        sql = f"FROM rt_schema(available_at := ['events.{subject} -> settled_at']) WHERE column_name LIKE '%.%'"
        assert len(con.execute(f"{sql} AND available_at = 'settled_at'").fetchall()) == expected_count
    with pytest.raises(duckdb.Error, match="Make that field a column in a view"):
        fetch_field_roles(con, "times := ['events.properties.amount']")


def test_list_that_grows_with_later_events_is_left_out(con):
    con.execute("""
        CREATE TABLE orders AS SELECT id, hash(id) % 300 AS customer_id,
            TIMESTAMP '2024-01-01' + to_hours(id) AS ordered_at FROM range(3000) AS _(id);
        CREATE TABLE customers AS SELECT customer_id AS id, TIMESTAMP '2023-01-01' AS created_at,
            list(id % 9) AS shelves FROM orders GROUP BY ALL""")
    assert set(fetch_field_roles(con).values()) == {"skipped"}


@pytest.mark.slow
def test_later_rows_add_no_field(con):
    con.execute(
        EVENTS_SQL + "CREATE TABLE notes AS SELECT user_id, occurred_at, to_json(properties) AS body FROM events"
    )
    sql = f"FROM rt_predict({FORECAST}, head := 'none')"
    expected = con.execute(sql).fetchall()
    con.execute(
        "UPDATE notes SET body = json_object('amount', 'n' || user_id, 'x', 1) WHERE occurred_at > '2024-04-02'"
    )
    assert con.execute(sql).fetchall() == expected


@pytest.mark.slow
def test_stored_model_reads_the_same_fields(con, monkeypatch):
    con.execute(EVENTS_SQL + f"CREATE TEMP TABLE model AS FROM rt_fit({FORECAST})")
    expected = con.execute(f"SELECT prediction FROM rt_predict({FORECAST}) WHERE id = 5").fetchone()
    sql = f"SELECT prediction FROM rt_predict({FORECAST}, fitted := 'model', rows := 'id = 5'{{}})"
    assert con.execute(sql.format("")).fetchone() == pytest.approx(expected, rel=1e-4)
    monkeypatch.setattr(requests, "LARGE_TABLE_ROW_COUNT", 0)
    assert con.execute(sql.format("")).fetchone() == pytest.approx(expected, rel=1e-4)
    with pytest.raises(duckdb.Error, match="events.properties.tags is left out"):
        con.execute(sql.format(", exclude := ['events.properties.tags']"))
