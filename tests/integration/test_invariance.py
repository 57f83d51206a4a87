"""Scores are invariant to hidden rows, row order, threads and batching, and respond to visible rows."""

import subprocess
import sys
from datetime import timedelta

import pytest

from tests.support.random_databases import ANCHOR, fetch_scores, generate_database

pytestmark = pytest.mark.slow

HORIZON = "horizon := '30 days'"
AS_OF = f"'{ANCHOR}'"
LATE_ROWS = "rows := 'made BETWEEN ''2023-09-20'' AND ''2023-09-30'''"
CLOSED_ROWS = f"rows := 'made BETWEEN ''2023-08-15'' AND ''2023-09-30'' AND ended < ''{ANCHOR}'''"
CALLS = {
    "churn": f"'people', 'count(events.*) = 0', {AS_OF}, {HORIZON}",
    "sum": f"'people', 'sum(events.size) FILTER (events.ended IS NULL)', {AS_OF}, {HORIZON}, active := '90 days'",
    "nullable": f"'people', 'avg(events.size * items.size)', {AS_OF}, {HORIZON}",
    "fill-in at an anchor": f"'people', 'size', {AS_OF}",
    # The NULLs of `size` are spread over old rows, so without `known_at` this is an imputation and reads later rows.
    "fill-in as created": f"'events', 'size > 0.5', known_at := 'made', {LATE_ROWS}",
    "label table": f"'events', 'size', {AS_OF}, horizon := '10 days', {LATE_ROWS}",
    "backfill": f"'people', 'count(events.*)', [DATE '2023-08-01', DATE '2023-09-01'], {HORIZON}",
    "own anchor": (
        f"'events', 'count(events.*) > 3', 'made', horizon := '7 days', via := ['events.person'], {LATE_ROWS}"
    ),
    "among": (
        f"'people', 'count(events.*) > 0', {AS_OF}, {HORIZON}, among := 'count(events.ended) < 9 AND ended IS NULL'"
    ),
    "happens": f"'people', 'happens(people.ended)', {AS_OF}, {HORIZON}",
    "steps": f"'people', 'count(events.*)', {AS_OF}, {HORIZON}, steps := 2",
    "no table": f"'events.(item, sort)', 'count(events.*)', {AS_OF}, {HORIZON}",
    # A row that is still open would be predicted as of the end of the data.
    "known_at": f"'events', 'size', known_at := 'ended', {CLOSED_ROWS}",
    "fill-in as created by default": f"'events', 'coalesce(size, 0) > 0.5', {LATE_ROWS}",
}


def assert_scores_equal(expected, actual):
    assert expected
    assert actual.keys() == expected.keys()
    for key, scores in expected.items():
        assert actual[key] == pytest.approx(scores, rel=1e-4, abs=1e-4), key


@pytest.mark.parametrize(("seed", "call_name"), list(enumerate(CALLS)))
def test_scores_ignore_rows_after_anchor(seed, call_name):
    database = generate_database(seed)
    call = f"rt_predict({CALLS[call_name]})"
    expected = fetch_scores(database.connect(), call)
    assert len({tuple(scores) for scores in expected.values()}) > 3
    assert_scores_equal(expected, fetch_scores(database.without_future().connect(), call))
    assert_scores_equal(expected, fetch_scores(database.with_future_outliers().connect(), call))


@pytest.mark.parametrize(("seed", "call_name"), list(enumerate(list(CALLS)[:6], 20)))
def test_scores_ignore_row_order_threads_and_time_zone(seed, call_name):
    database = generate_database(seed)
    call = f"rt_predict({CALLS[call_name]})"
    shuffled = database.connect(shuffle_seed=seed, threads=4)
    shuffled.execute("SET TimeZone = 'Pacific/Chatham'")
    assert_scores_equal(fetch_scores(database.connect(), call), fetch_scores(shuffled, call))


@pytest.mark.parametrize(
    "call",
    [CALLS["churn"], CALLS["fill-in at an anchor"], "'events', 'size'", "'events', 'size', horizon := '9 days'"],
)
def test_scores_ignore_other_query_rows(call):
    con = generate_database(30).connect()
    row_filter = "made > ''2023-09-01''" if call.startswith("'events'") else "true"
    all_scores = fetch_scores(con, f"rt_predict({call}, rows := '{row_filter}')")
    subset_scores = fetch_scores(con, f"rt_predict({call}, rows := '{row_filter} AND id % 37 = 3')")
    assert_scores_equal(subset_scores, {key: all_scores[key] for key in subset_scores})


def test_scores_ignore_labels_with_open_windows():
    database = generate_database(31)
    rows = "rows := 'made > ''2023-09-25'' AND made < ''2023-10-10'''"
    call = f"rt_predict('events', 'size', {AS_OF}, {HORIZON}, {rows})"
    expected = fetch_scores(database.connect(), call)
    for row in database.tables["events"]:
        if database.get_visible_at("events", row) + timedelta(days=30) > ANCHOR:
            row["size"] = 1000.0
    assert_scores_equal(expected, fetch_scores(database.connect(), call))


@pytest.mark.parametrize("call", [f"'people', 'size', {AS_OF}", "'events', 'size'", "'teams', 'size'"])
def test_score_of_labeled_row_ignores_its_own_label(call):
    database = generate_database(32, people=150)
    table = call.split("'")[1]
    row = next(row for row in database.tables[table] if row["size"] is not None and row.get("made", ANCHOR) <= ANCHOR)
    call = f"rt_predict({call}, rows := 'id = {row['id']}')"
    expected = fetch_scores(database.connect(), call)
    row["size"] = 1e6
    assert_scores_equal(expected, fetch_scores(database.connect(), call))


def test_score_reflects_uncommitted_rows_before_anchor(shop):
    call = "rt_predict('customers', 'count(orders.*) = 0', '2024-06-01', horizon := '30 days', rows := 'id = 1')"
    (before,) = fetch_scores(shop, call).values()
    shop.execute("BEGIN")
    shop.execute("INSERT INTO orders SELECT -i, 1, 1, DATE '2024-06-01' - 4 * i::INTEGER, 1, 9 FROM range(1, 40) _(i)")
    (during,) = fetch_scores(shop, call).values()
    shop.execute("ROLLBACK")
    assert before[0] > 0.8
    assert during[0] < 0.2
    assert list(fetch_scores(shop, call).values()) == [before]


def test_new_process_gives_same_scores_and_registers_without_torch(request):
    call = f"rt_predict({CALLS['sum']})"
    script = f"""
import sys
from tests.support.random_databases import fetch_scores, generate_database

con = generate_database(33).connect()
assert "torch" not in sys.modules
print(sorted(fetch_scores(con, {call!r}).values()))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=request.config.rootpath, text=True)
    expected = sorted(fetch_scores(generate_database(33).connect(), call).values())
    assert output.splitlines()[-1] == str(expected)
