"""Generated tasks whose signal no feature holds, so that only raw cells can show it."""

from collections.abc import Callable, Iterator
from typing import Any

import duckdb
import numpy as np

import duckrt
from benchmarks.harness.instrumentation import intercept_batches

DATABASE = """
CREATE MACRO chance(id, purpose) AS (hash(id || purpose) % 1000000 + 0.5) / 1000000;
CREATE MACRO day(n) AS TIMESTAMP '2022-01-01' + to_minutes((n * 1440)::INTEGER);
CREATE TABLE members AS SELECT id, round(18 + 60 * chance(id, 'age')) AS age FROM range(1500) AS _(id);
CREATE TABLE shops AS SELECT id, round(40 * chance(id, 'staff')) AS staff FROM range(200) AS _(id);

-- Each member pays at a steady gap, and takes a new gap every 150 days.
CREATE TABLE payments AS
WITH RECURSIVE due(member_id, n) AS (
    SELECT id, 40 * chance(id, 'start') FROM members
    UNION ALL
    SELECT member_id, n + 10 + 40 * chance(member_id || '/' || floor(n / 150 + chance(member_id, 'turn')), 'gap')
    FROM due WHERE n < 730
)
SELECT member_id, day(n) AS paid_at FROM due;

-- A member stays a time of their own in each room, and spends an amount of their own in each of their shops.
CREATE TABLE visits AS
SELECT *, round(90 * chance(member_id || room, 'stay') + 20 * chance(id, 'more')) AS minutes FROM (
    SELECT id, id % 1500 AS member_id, day(730 * chance(id, 'when')) AS visited_at,
        ['gym', 'pool', 'sauna'][1 + floor(3 * chance(id, 'room'))::INTEGER] AS room
    FROM range(30000) AS _(id)
);
CREATE TABLE orders AS
SELECT *, round(90 * chance(member_id || '/' || shop_id, 'usual') + 20 * chance(id, 'extra')) AS amount FROM (
    SELECT id, id % 1500 AS member_id, day(730 * chance(id, 'time')) AS ordered_at,
        floor(200 * chance(id % 1500 || '/' || floor(3 * chance(id, 'which')), 'shop'))::BIGINT AS shop_id
    FROM range(30000) AS _(id)
);
"""
ANCHOR = "TIMESTAMP '2023-11-01'"
PAYS = f"id IN (SELECT member_id FROM payments WHERE paid_at > {ANCHOR} AND paid_at <= {ANCHOR} + INTERVAL 10 DAY)"
# The table, the rest of the call, and the true answer.
TASKS = [
    ("members", f"'count(payments.*) > 0', {ANCHOR}, horizon := '10 days', tables := ['payments']", PAYS),
    ("visits", "'minutes', rows := 'visited_at > ''2023-12-01''', tables := ['members']", "minutes"),
    ("orders", "'amount', rows := 'ordered_at > ''2023-12-01''', tables := ['members', 'shops']", "amount"),
]


def capture_all(inspect_batch: Callable[..., Any]) -> Iterator[tuple[list[Any], np.ndarray]]:
    """As `captured.capture` does, for each task."""
    with duckdb.connect() as con:
        con.execute(DATABASE)
        duckrt.register(con)
        for table, call, truth in TASKS:
            index = "probability" if table == "members" else "median"
            predictions = f"rt_predict('{table}', {call}, head := 'none')"
            with intercept_batches(inspect_batch) as seen:
                rows = con.execute(
                    f"SELECT ({truth})::DOUBLE FROM {predictions} JOIN {table} USING (id) ORDER BY {index}"
                )
                labels = np.array(rows.fetchall())[:, 0]
            yield seen, labels
