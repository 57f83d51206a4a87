"""A label is known only when all its rows have arrived and all its cells are written."""

import pytest

from tests.support.sales_pipeline import create_snapshot

DATE = "2024-01-01"


@pytest.fixture
def snapshot():
    with create_snapshot(DATE) as con:
        yield con


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "table", "own_time", "value_sql", "written_at"),
    [
        ("sum(deals.close_value)", "deals", "created_at", "sum(quote * is_won::INTEGER)", "closed_at"),
        ("count(deals.*) FILTER (stage = ''won'')", "deals", "created_at", "count(*) FILTER (is_won)", "closed_at"),
        ("count(calls.*)", "calls", "called_at", "count(*)", "loaded_at"),
    ],
)
def test_labels_are_final_and_known_after_their_cells(snapshot, target, table, own_time, value_sql, written_at):
    label_count, mismatch_count, window_sizes = snapshot.execute(f"""
        WITH labels AS (FROM rt_labels('agents', '{target}', '{DATE}', horizon := '20 days'))
        SELECT count(*),
            count(*) FILTER (label <> coalesce(expected, 0) OR known_at < last_write OR known_at > '{DATE}'),
            count(*) / count(DISTINCT as_of)
        FROM labels l, LATERAL (
            SELECT {value_sql} AS expected, max({written_at}) AS last_write FROM history.{table}
            WHERE agent_id = l.id AND {own_time} > as_of AND {own_time} <= as_of + INTERVAL 20 DAY
        )""").fetchone()
    assert label_count >= 14 * 25
    assert mismatch_count == 0
    assert window_sizes == 25  # no window keeps only the agents whose deals closed quickly


def test_rows_that_never_close_keep_their_placeholder(snapshot):
    snapshot.execute("""CREATE OR REPLACE TABLE deals AS SELECT id, agent_id, created_at,
        if(stage = 'lost', closed_at, NULL) AS cancelled_at,
        if(stage = 'lost', 'cancelled', 'live') AS state FROM deals""")
    label_count, mismatch_count = snapshot.execute(f"""
        SELECT count(*), count(*) FILTER (label <> (
            SELECT count(*) FROM history.deals
            WHERE is_won AND agent_id = l.id AND created_at > as_of AND created_at <= as_of + INTERVAL 20 DAY))
        FROM rt_labels('agents', 'count(deals.*) FILTER (state = ''live'')', '{DATE}', horizon := '20 days') l
    """).fetchone()
    assert (label_count >= 14 * 25, mismatch_count) == (True, 0)


def test_among_reads_cells_and_rows_as_they_stood_at_each_anchor(snapshot):
    among = "count(deals.*) FILTER (stage = ''open'') > count(calls.*) / 4"
    assert snapshot.execute(f"""
        WITH labels AS (
            SELECT id, as_of
            FROM rt_labels('agents', 'count(deals.*)', '{DATE}', horizon := '20 days', among := '{among}')
        )
        SELECT bool_and((a.id, w.as_of) IN (SELECT (id, as_of) FROM labels) = (
            (SELECT count(*) FROM history.deals WHERE agent_id = a.id AND created_at <= as_of AND closed_at > as_of)
            > (SELECT count(*) FROM history.calls WHERE agent_id = a.id AND loaded_at <= as_of) / 4))
        FROM agents a, (SELECT DISTINCT as_of FROM labels) w""").fetchone() == (True,)


def test_fill_in_label_is_known_when_its_row_closes(snapshot):
    labels = snapshot.sql("SELECT id, known_at FROM rt_labels('deals', 'stage = ''won''') ORDER BY id").fetchall()
    assert labels == snapshot.sql("SELECT id, closed_at FROM deals WHERE stage <> 'open' ORDER BY id").fetchall()


def test_fill_in_of_whether_a_row_has_closed_keeps_its_false_labels(snapshot):
    label_count_sql = "SELECT count(*) FROM rt_labels('deals', 'closed_at IS NOT NULL')"
    assert snapshot.sql(label_count_sql).fetchall() == snapshot.sql("SELECT count(*) FROM deals").fetchall()


@pytest.mark.slow
def test_backtest_scores_the_final_values_of_mature_windows(snapshot):
    row_count, mismatch_count = snapshot.execute("""
        SELECT count(*), count(*) FILTER (actual <> (
            SELECT coalesce(sum(quote * is_won::INTEGER), 0) FROM history.deals
            WHERE agent_id = b.id AND created_at > as_of AND created_at <= as_of + INTERVAL 20 DAY))
        FROM rt_backtest('agents', 'sum(deals.close_value)', horizon := '20 days', folds := 1) b""").fetchone()
    assert (row_count, mismatch_count) == (25, 0)


@pytest.mark.parametrize(
    ("value_sql", "target"),
    [("close_value", "sum(deals.amount)"), ("stage", "sum(deals.quote) FILTER (amount = ''won'')")],
)
def test_labels_wait_for_a_column_that_has_no_date(snapshot, value_sql, target):
    snapshot.execute(
        f"CREATE OR REPLACE TABLE deals AS SELECT id, agent_id, created_at, quote, {value_sql} AS amount FROM deals"
    )
    label_count, error = snapshot.execute(f"""
        SELECT count(*), sum(abs(label - (
            SELECT coalesce(sum(quote * is_won::INTEGER), 0) FROM history.deals
            WHERE agent_id = l.id AND created_at > as_of AND created_at <= as_of + INTERVAL 20 DAY))) / sum(label)
        FROM rt_labels('agents', '{target}', '{DATE}', horizon := '20 days') l""").fetchone()
    assert label_count >= 12 * 25
    assert error < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("value_sql", ["quote", "quote > 200", "if(created_at > '2023-12-01', NULL, quote)"])
def test_labels_do_not_wait_for_a_column_that_is_complete_or_stops_abruptly(snapshot, value_sql):
    snapshot.execute(
        f"CREATE OR REPLACE TABLE deals AS SELECT id, agent_id, created_at, quote, {value_sql} AS amount FROM deals"
    )
    sql = f"""SELECT max(known_at - as_of)
        FROM rt_labels('agents', 'sum(deals.amount::INTEGER)', '{DATE}', horizon := '20 days')"""
    assert snapshot.execute(sql).fetchone()[0].days == 20
