"""The peer's SQL features read nothing later than the row that they describe."""

import duckdb
import pytest

from benchmarks.peers.launch import PEERS_DIRECTORY

# One table of events stands in for every dated table.
TABLES = """
    CREATE TABLE events AS
    SELECT i, i % 4 AS who, TIMESTAMP '2020-01-01' + to_hours(i * 5) AS moment, (hash(i) % 9)::INT AS n
    FROM range(600) r(i) WHERE moment <= '{last}';
    CREATE TABLE asked AS SELECT range AS id, range AS entity, TIMESTAMP '2020-03-01' AS time FROM range(4);
    CREATE VIEW results AS
    SELECT i AS resultId, i AS qualifyId, who AS driverId, (i // 100 + who) % 2 AS constructorId, moment AS date,
           n AS statusId, n AS positionOrder, n AS position, n AS grid, n AS points, n AS wins FROM events;
    CREATE VIEW qualifying AS FROM results;
    CREATE VIEW standings AS FROM results;
    CREATE VIEW constructor_standings AS FROM results;
    CREATE VIEW drivers AS SELECT range AS driverId, TIMESTAMP '1990-01-01' AS dob FROM range(4);
    CREATE VIEW invoice_lines AS
    SELECT who AS customer_id, who AS stock_code, moment AS ts, n - 2 AS quantity, n / 2 AS unit_price FROM events;
    CREATE VIEW customers AS SELECT range AS customer_id, 'France' AS country FROM range(4);
    CREATE VIEW products AS
    SELECT range AS stock_code, 'A mug' AS description, TIMESTAMP '2020-01-01' AS first_seen FROM range(4);
"""


def compute_features(query, last):
    with duckdb.connect(config={"threads": 1}) as con:
        con.execute(TABLES.format(last=last))
        return con.sql(query.read_text(encoding="utf-8")).order("1").fetchall()


@pytest.mark.parametrize("query", sorted(PEERS_DIRECTORY.glob("features/*.sql")), ids=lambda path: path.stem)
def test_only_the_past_changes_the_features(query):
    known = compute_features(query, "2020-03-01")
    assert [row[0] for row in known] == [0, 1, 2, 3]
    assert compute_features(query, "2021-01-01") == known
    assert compute_features(query, "2020-02-20") != known
