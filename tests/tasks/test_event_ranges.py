"""Aggregates over overlapping ranges equal those of the direct join, with work that is linear in the rows."""

import pytest

from duckrt.tasks.event_ranges import OwnedEvents
from tests.support.work_counts import count_produced_rows

pytestmark = pytest.mark.slow

ROW_ANCHOR = "anchor := 'created_at', horizon := '7 days'"
SHARED_ANCHOR = "anchor := '2023-03-20', horizon := '10 days'"
POSITIONAL = (
    "last(orders.size) + 10 * first(orders.size ORDER BY orders.weight DESC) FILTER (orders.size <> 2) "
    "+ 100 * arg_max(orders.weight, orders.size) + 1e5 * min_by(orders.size, orders.size % 2) + any_value(orders.size)"
)
CASES = [
    ("sum(orders.weight) FILTER (orders.size > 1) + count(orders.*)", f"{ROW_ANCHOR}, steps := 2"),
    (
        "count(DISTINCT orders.size) + median(orders.weight) + stddev(orders.weight)",
        "anchor := 'created_at', horizon := '1 month'",
    ),
    ("avg(orders.weight)", f"{ROW_ANCHOR}, active := '1 day', among := 'max(orders.size) > 3'"),
    (POSITIONAL, f"{ROW_ANCHOR}, steps := 2"),
    ("count(orders.*) FILTER (orders.shipped_at IS NOT NULL)", f"{ROW_ANCHOR}, active := '1 day'"),
    ("min(orders.weight)", f"{SHARED_ANCHOR}, steps := 2, among := 'count(orders.shipped_at) > 9'"),
    ("mode(orders.size) + count(orders.shipped_at)", f"{SHARED_ANCHOR}, active := '2 days'"),
    ("list(orders.size) FILTER (orders.weight > 30)", ROW_ANCHOR),
    ("time_until(orders.*) FILTER (orders.size = 1)", f"{ROW_ANCHOR}, steps := 3"),
]
GROWTH_CASES = [
    ("sum(orders.weight) + last(orders.size)", f"{ROW_ANCHOR}, active := '20 days', among := 'max(orders.size) > 3'"),
    ("list(orders.size)", ROW_ANCHOR),
    ("mode(orders.size) + count(orders.shipped_at)", f"{SHARED_ANCHOR}, active := '9 days'"),
    ("time_until(orders.*)", f"{ROW_ANCHOR}, steps := 3"),
]
GROWTH_FACTOR = 4
MAX_WORK_GROWTH = 1.5 * GROWTH_FACTOR  # some schema checks run only on larger tables


def create_orders(con, row_count):
    con.execute(f"""CREATE OR REPLACE TABLE shops AS SELECT i AS id FROM range(3) _(i);
        CREATE OR REPLACE TABLE orders AS SELECT i AS id, nullif(i % 4, 3) AS shop_id, hash(i, 1) % 1000 / 7 AS weight,
            nullif(hash(i, 2) % 6, 5)::INT AS size,
            TIMESTAMP '2023-01-01' + to_hours((hash(i, 3) % {2 * row_count} * 1200 // {row_count})::INT) AS created_at,
            created_at + to_days(i % 9) AS shipped_at
        FROM range({row_count}) _(i)""")


def build_labels_sql(target, arguments):
    return f"FROM rt_labels('orders', '{target}', {arguments}, via := ['orders.shop_id']) ORDER BY ALL"


def fetch_labels(con, target, arguments):
    return con.sql(build_labels_sql(target, arguments)).to_arrow_table().to_pylist()


def round_label(row):
    """The two plans round a mean of floats at different points."""
    return row | {"label": pytest.approx(row["label"], rel=1e-14, abs=0)} if isinstance(row["label"], float) else row


@pytest.mark.parametrize(("target", "arguments"), CASES)
def test_shared_events_give_labels_of_direct_join(con, monkeypatch, target, arguments):
    create_orders(con, 200)
    labels = fetch_labels(con, target, arguments)
    monkeypatch.setattr(OwnedEvents, "_owner_hop_count", 0)
    monkeypatch.setattr("duckrt.tasks.event_ranges.build_window_sql", lambda aggregate, frame_sql: None)
    assert len(labels) > 20
    assert labels == list(map(round_label, fetch_labels(con, target, arguments)))


@pytest.mark.parametrize(("target", "arguments"), GROWTH_CASES)
def test_work_is_linear_in_rows_of_shared_parent(con, target, arguments):
    row_counts = []
    for row_count in (600, 600 * GROWTH_FACTOR):
        create_orders(con, row_count)
        row_counts.append(count_produced_rows(con, build_labels_sql(target, arguments)))
    assert row_counts[1] < MAX_WORK_GROWTH * row_counts[0]


def test_among_does_not_copy_events_for_each_anchor(con):
    create_orders(con, 4000)
    row_counts = [
        count_produced_rows(
            con,
            f"FROM rt_labels('shops', 'count(orders.*)', horizon := '{days} days', among := 'max(orders.size) > 3')",
        )
        for days in (10, 1)
    ]
    assert row_counts[1] < 1.2 * row_counts[0]
