"""A stored model accepts the given links of its fit, including those that an availability check excluded."""

import pytest

QUERY = "'tickets', 'cost'"


def create_tickets(con, distinct_count):
    """Create copies of `distinct_count` tickets, whose `agent` is NULL until `closed_at`."""
    con.execute(f"""
        CREATE TABLE agents AS SELECT id, id % 3 AS grade FROM range(4) t(id);
        CREATE TABLE tickets AS
        SELECT id, (hash(original) % 100)::DOUBLE AS cost,
            CASE WHEN original % 2 = 0 THEN original // 2 % 4 END AS agent,
            CASE WHEN original % 2 = 0 THEN DATE '2023-01-01' + original::INTEGER END AS closed_at
        FROM (SELECT id, id % {distinct_count} AS original FROM range(200) t(id));
        SET VARIABLE rt_infer = false;
        SET VARIABLE rt_keys = ['agents.id', 'tickets.id', 'calls.id'];
        CREATE TABLE calls AS SELECT id, id % 200 AS ticket, id % 4 AS agent FROM range(400) t(id);
        SET VARIABLE rt_links =
            ['tickets.agent -> agents.id', 'calls.ticket -> tickets.id', 'calls.agent -> agents.id'];
    """)


@pytest.mark.parametrize(("distinct_count", "is_link"), [(200, False), (10, True)])
def test_copied_rows_are_no_evidence_of_a_late_link(con, distinct_count, is_link):
    create_tickets(con, distinct_count)
    assert any(row[:3] == ("tickets", "agent", "link") for row in con.execute("FROM rt_schema()").fetchall()) == is_link


def test_fitted_call_accepts_a_given_link_that_the_fit_excluded(con):
    create_tickets(con, 200)
    con.execute(f"CREATE TEMP TABLE m AS FROM rt_fit({QUERY}, head := 'none')")
    assert len(con.execute(f"FROM rt_predict({QUERY}, rows := 'id < 3', fitted := 'm')").fetchall()) == 3
