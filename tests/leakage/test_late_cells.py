"""Declared and inferred availability, as rt_schema() and rt_context() show it."""

import duckdb
import pytest

from tests.support.sales_pipeline import create_connection, create_snapshot, fetch_availability

END = "TIMESTAMP '2024-01-01'"


@pytest.fixture(scope="module")
def tickets_connection():
    """`all_tickets` has 4,000 rows up to END, which take up to 20 days to close."""
    with create_connection() as con:
        con.execute(f"""CREATE TEMP MACRO all_tickets() AS TABLE
            SELECT range AS id, {END} - to_minutes(range * 120) AS opened_at,
                uniform(id, 'a') AS a, uniform(id, 'b') AS b,
                opened_at + to_minutes((uniform(id, 'delay') * 20 * 1440)::BIGINT) AS final_time,
                final_time > {END} AS is_open, if(is_open, NULL, final_time) AS finish
            FROM range(4000)""")
        yield con


def infer_availability(con, columns_sql, arguments=""):
    con.execute(f"CREATE OR REPLACE TABLE tickets AS SELECT id, opened_at, {columns_sql} FROM all_tickets()")
    return {name.removeprefix("tickets."): date for name, date in fetch_availability(con, arguments).items()}


@pytest.mark.parametrize(
    "value_sql",
    [
        "if(is_open, NULL, a < 0.5)",
        "if(is_open, 'Pending', if(a < 0.9, 'fixed', 'rejected'))",
        "if(is_open, if(b < 0.5, 'new', 'assigned'), if(a < 0.5, 'fixed', 'rejected'))",
        "if(is_open, 0, if(a < 0.3, round(100 * b), 0))",
        "if(is_open OR a < 0.5, NULL, 'note ' || id)",
        "if(is_open, -1, (a * 5)::INTEGER)",
        "date_diff('day', opened_at, least(final_time, TIMESTAMP '2024-01-01')) + b / 2",
    ],
)
def test_column_written_at_a_date_is_masked_until_it(tickets_connection, value_sql):
    assert infer_availability(tickets_connection, f"finish, {value_sql} AS x") == {"finish": "finish", "x": "finish"}


@pytest.mark.parametrize(
    "columns_sql",
    [
        "finish, a < 0.97 AS x",
        "finish, (a * 30)::INTEGER AS x",
        "finish, monthname(opened_at) AS x",
        "finish, if(id < 300, NULL, a) AS x",  # no longer collected
        "if(a < 0.5, opened_at + INTERVAL 1 MINUTE, finish) AS finish, a < 0.5 AS x",  # closes at once, like autopay
        "if(a < 0.5, NULL, finish) AS finish, if(a < 0.5, 'digital', 'physical') AS x",  # one kind never closes
    ],
)
def test_column_known_at_creation_is_not_masked(tickets_connection, columns_sql):
    assert "x" not in infer_availability(tickets_connection, columns_sql)


def test_status_with_several_dates_is_masked_until_the_last(tickets_connection):
    availability = infer_availability(
        tickets_connection,
        f"""finish, if(opened_at + (final_time - opened_at) / 3 <= {END},
            opened_at + (final_time - opened_at) / 3, NULL) AS replied,
        if(replied IS NULL, NULL, b) AS reply_score, if(replied IS NULL, 'new', if(is_open, 'replied', 'done')) AS x""",
    )
    assert (availability["reply_score"], availability["x"]) == ("replied", "finish")


@pytest.mark.parametrize(
    ("date_sql", "name", "is_planned"),
    [
        ("final_time", "pay_by", True),
        ("final_time::DATE", "arrival_date", True),
        ("if(a < 0.5, final_time, NULL)", "target_day", True),
        ("final_time", "delivered_at", False),
        ("finish", "due_date", False),
        (f"{END} + to_days((a * 30)::INTEGER)", "renewal", False),  # moved forward as time passes
    ],
)
def test_date_is_planned_if_new_rows_have_it_ahead(tickets_connection, date_sql, name, is_planned):
    availability = infer_availability(tickets_connection, f"{date_sql} AS {name}")
    assert (availability.get(name) == "opened_at") == is_planned


@pytest.mark.parametrize(
    ("stamp_sql", "arrives_late"),
    [
        ("final_time", True),
        ("greatest(final_time, TIMESTAMP '2023-10-01')", True),  # a backfill, then incremental loads
        (END, False),
        (f"{END} + to_days((id % 5)::INTEGER)", False),
        ("opened_at::DATE + INTERVAL 26 HOUR", False),
    ],
)
def test_rows_arrive_late_unless_loaded_in_bulk_or_nightly(tickets_connection, stamp_sql, arrives_late):
    availability = infer_availability(tickets_connection, f"a, {stamp_sql} AS _ingested_at")
    assert (availability.get("a") == "_ingested_at") == arrives_late


def test_backfilled_rows_stay_visible_before_the_first_load():
    con = create_snapshot("2024-01-01")
    con.execute("UPDATE calls SET loaded_at = greatest(loaded_at, '2023-10-01')")
    sql = "SELECT month(min(as_of)) FROM rt_labels('agents', 'count(calls.*)', horizon := '10 days')"
    assert con.execute(sql).fetchone() == (1,)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("available_at := ['TICKETS.(A, x) -> Finish']", {"a": "finish", "x": "finish", "finish": "finish"}),
        ("available_at := 'main.tickets.finish -> tickets.opened_at'", {"finish": "opened_at"}),
        ("available_at := ['not tickets.x']", {"finish": "finish"}),
        ("exclude := ['tickets.finish']", {"x": "finish"}),
        ("include := ['tickets.x']", {"finish": "finish"}),
        ("available_at := ['tickets.x -> finish'], exclude := ['tickets.finish']", {"x": "finish"}),
        (
            "available_at := ['main.tickets -> finish']",
            dict.fromkeys(["id", "opened_at", "finish", "a", "x"], "finish"),
        ),
    ],
)
def test_argument_overrides_inference(tickets_connection, arguments, expected):
    availability = infer_availability(tickets_connection, "finish, a, if(is_open, NULL, b) AS x", arguments)
    assert availability.items() >= expected.items()
    assert ("x" in availability) == ("x" in expected) or "finish ->" in arguments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("available_at := 'deals.stage'", "with no time"),
        ("available_at := 'deals.stage -> calls.loaded_at'", "one date of the same table"),
        ("available_at := 'deals.stag -> closed_at'", "Did you mean 'stage'"),
        ("available_at := 'deal -> closed_at'", "deals"),
        ("available_at := 'deals.stage -> quote'", "must be a date or a time"),
        ("available_at := 'deals.created_at -> closed_at', times := 'deals.created_at'", "the table's time column"),
        ("available_at := 'deals.id -> closed_at'", "which is a key"),
    ],
)
def test_invalid_declaration_names_its_cause(arguments, message):
    con = create_snapshot("2024-01-01", deal_count=100)
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"FROM rt_labels('agents', 'count(deals.*)', horizon := '20 days', {arguments})")


@pytest.mark.slow
@pytest.mark.parametrize("is_rtj", [False, True])
def test_context_holds_no_cell_before_it_is_available(request, is_rtj):
    con = create_snapshot("2024-05-01", deal_count=600)
    model = request.getfixturevalue("rtj") if is_rtj else "cells := 256"
    con.execute(f"""CREATE TEMP TABLE cells AS FROM rt_context('agents', 'count(deals.*)', '2024-01-01',
        horizon := '30 days', rows := 'id < 4', head := 'none', {model})""")
    late_count, early_count, planned_count = con.execute("""
        SELECT count(*) FILTER (source_column IN ('stage', 'close_value')),
            count(*) FILTER (source_column IN ('stage', 'close_value') AND closed_at > as_of),
            count(*) FILTER (source_column = 'demo_date' AND demo_date > as_of)
        FROM cells JOIN history.deals d ON source_table = 'deals' AND source_key = d.id::VARCHAR""").fetchone()
    assert late_count > 0
    assert early_count == 0
    assert planned_count > 0
    late_rows_sql = """SELECT count(*) FROM cells JOIN history.calls c ON source_table = 'calls'
        AND source_key = c.id::VARCHAR WHERE loaded_at > as_of"""
    assert con.execute(late_rows_sql).fetchone() == (0,)


def test_link_that_is_set_at_close_is_not_followed():
    con = create_snapshot("2024-01-01")
    con.execute("""CREATE TABLE reasons AS SELECT range AS id FROM range(6);
        CREATE OR REPLACE TABLE deals AS SELECT *, if(closed_at IS NULL, NULL, id % 6) AS reason_id FROM deals""")
    roles = dict(con.execute("SELECT column_name, role FROM rt_schema() WHERE table_name = 'deals'").fetchall())
    assert (roles["agent_id"], roles["reason_id"]) == ("link", "skipped")
