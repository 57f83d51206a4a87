"""Interactions between arguments: variables, `new_rows`, `steps` and entities derived from columns."""

import duckdb
import pytest

import duckrt

HELPDESK_SQL = """
CREATE TABLE accounts AS
SELECT i AS account_id, i % 7 AS seats, TIMESTAMP '2024-01-01' AS created_at,
    TIMESTAMP '2024-01-05' + to_days(i * 9) AS closed_at FROM range(20) AS _(i);
CREATE TABLE agents AS SELECT i AS agent_id, i % 2 AS team FROM range(4) AS _(i);
CREATE TABLE tickets AS
SELECT i AS ticket_id, (hash(i) % 20)::BIGINT AS account_id, i % 4 AS agent_id, i % 3 = 0 AS urgent,
    TIMESTAMP '2024-01-02' + to_hours(i * 12) AS opened_at FROM range(400) AS _(i);
CREATE TABLE inbox AS SELECT * REPLACE (ticket_id + 1000 AS ticket_id) FROM tickets WHERE ticket_id >= 360;
"""
TICKET_COUNT = "'agents', 'count(tickets.*)', horizon := '30 days'"


@pytest.fixture
def helpdesk():
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(HELPDESK_SQL)
        yield con


def fetch_sorted_rows(con, call):
    return con.sql(f"FROM {call} ORDER BY ALL").fetchall()


@pytest.mark.slow
def test_new_rows_table_is_not_read_as_context(helpdesk):
    call = "rt_context('tickets', 'urgent', new_rows := 'inbox', cells := 256{})"
    assert fetch_sorted_rows(helpdesk, call.format("")) == fetch_sorted_rows(
        helpdesk, call.format(", exclude := ['inbox']")
    )


@pytest.mark.parametrize(
    "default", ["anchor = 'created_at'", "rows = 'seats > 3'", "via = ['tickets.account_id']", "new_rows = 'inbox'"]
)
@pytest.mark.slow
def test_variable_for_another_table_is_ignored(helpdesk, default):
    call = f"rt_context({TICKET_COUNT}, exclude := ['inbox'])"
    expected = fetch_sorted_rows(helpdesk, call)
    helpdesk.execute(f"SET VARIABLE rt_{default}")
    assert fetch_sorted_rows(helpdesk, call) == expected


@pytest.mark.slow
def test_known_at_variable_applies_only_to_its_table(helpdesk):
    expected = {
        table: fetch_sorted_rows(helpdesk, f"rt_labels({table})")
        for table in ("'tickets', 'urgent'", "'accounts', 'seats'")
    }
    helpdesk.execute("SET VARIABLE rt_known_at = 'closed_at'")
    assert [fetch_sorted_rows(helpdesk, f"rt_labels({table})") == labels for table, labels in expected.items()] == [
        True,
        False,
    ]
    helpdesk.execute("SET VARIABLE rt_known_at = 'closd_at'")
    with pytest.raises(duckdb.Error, match="closd_at"):
        fetch_sorted_rows(helpdesk, "rt_labels('accounts', 'seats')")


def test_happens_accepts_an_unqualified_entity_column(helpdesk):
    call = "rt_labels('accounts', 'happens({})', horizon := '30 days')"
    assert fetch_sorted_rows(helpdesk, call.format("closed_at")) == fetch_sorted_rows(
        helpdesk, call.format("accounts.closed_at")
    )


@pytest.mark.slow
def test_date_baselines_shift_with_the_step(helpdesk):
    scores = helpdesk.sql("""
        SELECT value FROM rt_evaluate('agents', 'min(tickets.opened_at)', horizon := '14 days', steps := 2, folds := 1)
        WHERE metric = 'mae' AND step = 2 AND method IN ('constant', 'own_past')""").fetchall()
    assert len(scores) == 2
    assert max(scores) < (2,)


def test_missing_link_error_names_the_derived_entity(helpdesk):
    with pytest.raises(duckdb.Error, match=r"to 'tickets.urgent'. Make a view"):
        fetch_sorted_rows(
            helpdesk,
            "rt_labels('tickets.(urgent)', 'count(inbox.*)', horizon := '30 days', exclude := ['inbox.ticket_id'])",
        )


def test_aggregate_in_rows_error_suggests_among(helpdesk):
    with pytest.raises(duckdb.Error, match="among :="):
        fetch_sorted_rows(helpdesk, f"rt_predict({TICKET_COUNT}, rows := 'count(tickets.*) > 3')")


@pytest.mark.slow
def test_new_row_with_anchor_column_is_predicted_like_a_stored_row(con):
    con.execute("""
        CREATE TABLE accounts AS SELECT i AS id FROM range(30) _(i);
        CREATE TABLE tickets AS
        SELECT i AS id, (hash(i) % 30)::BIGINT AS account_id, if(hash(i || 't') % 3 = 0, 'outage', 'other') AS topic,
            TIMESTAMP '2024-01-01' + to_hours(5 * i) AS opened_at,
            opened_at + to_hours(if(topic = 'outage', 2, 200)) AS resolved_at
        FROM range(600) _(i);
        CREATE TEMP TABLE incoming AS
        SELECT id + 1000 AS id, account_id, topic, TIMESTAMP '2024-05-05' AS opened_at, NULL::TIMESTAMP AS resolved_at
        FROM tickets LIMIT 40""")
    call = "rt_predict('tickets', 'happens(resolved_at)', 'opened_at', horizon := '3 days', new_rows := 'incoming')"
    error = "max(abs(probability - (topic = 'outage')::INTEGER))"
    assert con.sql(f"SELECT {error} FROM {call} JOIN incoming USING (id)").fetchall()[0][0] < 0.1


@pytest.mark.slow
def test_stored_model_does_not_read_the_new_rows_table_as_context(helpdesk):
    helpdesk.execute("CREATE TEMP TABLE m AS FROM rt_fit('tickets', 'urgent', '2024-08-01')")
    call = "rt_context('tickets', 'urgent', '2024-08-01', fitted := 'm', new_rows := '{}')"
    helpdesk.execute("CREATE TEMP TABLE copied AS FROM inbox")
    context_cells = fetch_sorted_rows(helpdesk, call.format("inbox"))
    assert context_cells != fetch_sorted_rows(helpdesk, call.format("copied"))
    helpdesk.execute("DELETE FROM inbox")
    assert context_cells == fetch_sorted_rows(helpdesk, call.format("copied"))


@pytest.mark.slow
def test_new_rows_are_predicted_despite_among_and_active(helpdesk):
    helpdesk.execute("CREATE TEMP TABLE hired AS SELECT 9 AS agent_id, 1 AS team")
    call = f"rt_predict({TICKET_COUNT}, new_rows := 'hired', among := 'count(tickets.*) > 3', active := '30 days')"
    assert [row[0] for row in fetch_sorted_rows(helpdesk, call)] == [9]
    assert any("have no history for `among`" in notice for (notice,) in fetch_sorted_rows(helpdesk, "rt_notices()"))


@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        ("teem = 1", "reads 'teem', which is not a column of 'agents'. Did you mean 'team'"),
        ("agents.teem = 1", "reads 'teem'"),
        ("tickets.urgent", "reads 'tickets'"),
    ],
)
def test_rows_rejects_an_unknown_name(helpdesk, predicate, message):
    with pytest.raises(duckdb.Error, match=f"duckrt: rows {message}"):
        helpdesk.execute(f"DESCRIBE FROM rt_predict({TICKET_COUNT}, rows := '{predicate}')")


def test_rows_accepts_session_macros_variables_and_subqueries(helpdesk):
    helpdesk.execute("CREATE TEMP MACRO is_odd(n) AS n % 2 = 1; SET VARIABLE agent_ids = [1, 2]")
    for predicate in (
        "is_odd(team) AND current_date > DATE ''2020-01-01''",
        "agent_id IN (SELECT agent_id FROM tickets WHERE urgent)",
        "len(list_filter(getvariable(''agent_ids''), lambda n: n = agents.agent_id)) > 0",
    ):
        assert helpdesk.sql(f"FROM rt_predict({TICKET_COUNT}, rows := '{predicate}')").columns[0] == "agent_id"


def test_key_column_is_prefixed_when_it_collides_with_a_result_column(con):
    con.execute(
        "CREATE TABLE flat AS SELECT i % 3 AS Prediction, i % 5 AS value, nullif(i % 4, 0) AS y FROM range(40) _(i)"
    )
    assert con.sql("FROM rt_predict('flat', 'y')").columns[:4] == ["flat_Prediction", "value", "as_of", "prediction"]
    assert con.sql("FROM rt_explain('flat', 'y')").columns[:2] == ["flat_Prediction", "flat_value"]


@pytest.mark.slow
def test_composite_link_column_is_predicted_as_a_class(con):
    con.execute("""
        CREATE TABLE shelves (shop INTEGER, id INTEGER, PRIMARY KEY (shop, id));
        CREATE TABLE items (id INTEGER PRIMARY KEY, shop INTEGER, shelf INTEGER, size INTEGER,
            FOREIGN KEY (shop, shelf) REFERENCES shelves);
        INSERT INTO shelves SELECT i // 3, 10 * (i % 3) FROM range(6) _(i);
        INSERT INTO items SELECT i, i % 2, if(i < 6, NULL, 10 * (i % 3)), i % 3 FROM range(120) _(i)""")
    predictions = con.sql(
        "SELECT id, prediction, len(map_keys(probabilities)) FROM rt_predict('items', 'shelf')"
    ).fetchall()
    assert predictions == [(i, 10 * (i % 3), 3) for i in range(6)]
