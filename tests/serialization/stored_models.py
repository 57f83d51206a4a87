"""The database and the queries behind the stored-model fixtures.

Each directory in `fixtures` was written by the release that introduced its format, and is never regenerated. Write
the directory of a new format with `python -m tests.serialization.stored_models NAME...`.
"""

import json
import sys
from pathlib import Path

import duckdb

import duckrt
from duckrt.serialization.format_v3 import STORED_CLASSES
from duckrt.serialization.model_table import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"

# Plain arithmetic, so that no release of DuckDB can change the rows.
DATABASE = """
CREATE TABLE people (id INTEGER PRIMARY KEY, joined_at TIMESTAMP, age INTEGER, plan VARCHAR);
CREATE TABLE books (id INTEGER PRIMARY KEY, pages INTEGER);
CREATE TABLE loans (
    id INTEGER PRIMARY KEY, person_id INTEGER REFERENCES people (id), book_id INTEGER REFERENCES books (id),
    lent_at TIMESTAMP, fee DOUBLE
);
INSERT INTO people
SELECT i, DATE '2023-01-01' + to_hours(i), 18 + i * 37 % 60,
    CASE WHEN i >= 10 THEN ['student', 'family', 'senior'][1 + (i * 37 % 60 + i % 7) // 23] END
FROM range(110) _(i);
INSERT INTO books SELECT i, 100 + i * 53 % 400 FROM range(12) _(i);
INSERT INTO loans
SELECT i, i * i % 997 % 110 AS person, (person + i % 3 * (i % 2)) % 12, DATE '2023-02-01' + to_hours(5 * i),
    1 + person % 5 + i % 4 / 2
FROM range(700) _(i);

CREATE TABLE reviews AS
SELECT
    i AS id,
    ['I loved every page of this ', 'A dull and tedious slog of a '][1 + i % 2]
        || ['novel', 'memoir', 'guide'][1 + i % 3]
        || ', and I finished it in ' || i || ' hours on the train' AS body,
    CASE WHEN i >= 10 THEN i % 2 = 0 END AS bought_again,
    NULL::BOOLEAN AS is_positive
FROM range(120) _(i);
CREATE TABLE leases AS
SELECT
    i AS id, DATE '2022-01-01' + i::INTEGER AS started_on, 500 + i * 31 % 400 AS rent,
    CASE WHEN i % 3 = 1 AND i + 30 + i * 7 % 200 < 540 THEN started_on + (30 + i * 7 % 200)::INTEGER END AS ended_on,
    CASE WHEN i % 3 = 2 AND i + 40 + i * 11 % 150 < 540 THEN started_on + (40 + i * 11 % 150)::INTEGER END AS evicted_on
FROM range(500) _(i);
CREATE TABLE tickets AS
SELECT
    i AS id, json_object('priority', i * 7 % 5, 'tags', ['tag' || i % 3, 'tag' || i % 4]) AS details,
    CASE WHEN i >= 10 THEN i * 7 % 5 + i % 3 > 3 END AS is_escalated
FROM range(150) _(i);
"""
MONTH = "anchor := '2023-06-20', horizon := '30 days'"
QUERIES = {
    "binary": f"'people', 'count(loans.*) = 0', {MONTH}",
    "regression": f"'people', 'sum(loans.fee)', {MONTH}",
    "multiclass": "'people', 'plan', anchor := '2023-06-20'",
    "ranking": f"'people', 'list(loans.book_id)', {MONTH}, k := 3",
    "probe": "'people', 'count(loans.*) = 0', anchor := '2023-06-20', horizon := '10 days'",
    "steps": f"'people', 'sum(loans.fee)', {MONTH}, steps := 2",
    "nullable": f"'people', 'max(loans.fee)', {MONTH}",
    "happens": f"'leases', 'happens(leases.ended_on)', {MONTH}",
    "text": "'reviews', 'bought_again', anchor := '2023-06-20'",
    "zero-shot": "'reviews', 'is_positive', anchor := '2023-06-20', head := 'none'",
    # The model table refers to its weights by a path, which is relative to the fixture directory.
    "rtj": f"'people', 'sum(loans.fee)', {MONTH}, model := 'rtj-checkpoint', cells := 256",
    # Format 2 and later
    "series": "'books', 'sum(loans.fee)', anchor := '2023-06-20', horizon := '7 days', steps := 3",
    "survival": f"'leases', 'time_until(leases.ended_on)', {MONTH}, steps := 3",
    # Format 3 and later
    "nested": "'tickets', 'is_escalated'",
}


def connect():
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    con.execute(DATABASE)
    return con


def build_predictions_sql(name):
    return f"FROM rt_predict({QUERIES[name]}, fitted := 'model') WHERE id < 10"


def write_fixtures(directory, names):
    directory.mkdir()
    stored_names = {name: list(attributes) for name, (_, attributes) in STORED_CLASSES.items()}
    (directory / "stored-names.json").write_text(json.dumps(stored_names, indent=1) + "\n")
    with connect() as con:

        def write_parquet(sql, name):
            con.sql(sql).write_parquet(str(directory / f"{name}.parquet"), compression="zstd")

        for name in names:
            con.execute(f"CREATE OR REPLACE TEMP TABLE model AS FROM rt_fit({QUERIES[name]})")
            write_parquet("FROM model WHERE part <> 'weights'", name)
            write_parquet(build_predictions_sql(name), f"{name}-answers")
        write_parquet("FROM model WHERE part = 'weights'", "weights")


if __name__ == "__main__":
    write_fixtures(FIXTURES / f"format-{FORMAT_VERSION}", sys.argv[1:])
