"""A small library database with learnable patterns, for multiclass, ranking and regression tests."""

import duckdb
import pytest

import duckrt
from duckrt.heads.candidates import fitting

# Each person is in a club. Every month they borrow their own book and their club's, and pay what their plan costs.
LIBRARY_SQL = """
CREATE TABLE clubs (id UUID PRIMARY KEY, town VARCHAR);
CREATE TABLE authors (id VARCHAR PRIMARY KEY, country VARCHAR);
CREATE TABLE books (id INTEGER PRIMARY KEY, author_id VARCHAR REFERENCES authors (id), printed_at TIMESTAMP);
CREATE TABLE people (
    id INTEGER PRIMARY KEY, club_id UUID REFERENCES clubs (id), joined_at TIMESTAMP, plan ENUM('basic', 'premium'),
    age INTEGER, stage VARCHAR, mentor_id INTEGER REFERENCES people (id)
);
CREATE TABLE loans (
    id INTEGER PRIMARY KEY, person_id INTEGER REFERENCES people (id), book_id INTEGER REFERENCES books (id),
    lent_at TIMESTAMP, fee DOUBLE
);
INSERT INTO clubs SELECT md5(i::VARCHAR)::UUID, 'town ' || i FROM range(3) _(i);
INSERT INTO authors SELECT '00' || i, ['Peru', 'Chad'][1 + i % 2] FROM range(6) _(i);
INSERT INTO books SELECT i, '00' || i % 6, '2022-01-01' FROM range(15) _(i);
INSERT INTO people
SELECT
    i, md5((i % 3)::VARCHAR)::UUID, DATE '2023-01-01' + to_hours(i), ['basic', 'premium'][1 + (hash(i) % 2)::INTEGER],
    10 + i * 37 % 75 AS age, CASE WHEN age < 35 THEN 'young' WHEN age < 60 THEN 'it''s "middle"' ELSE 'old' END, NULL
FROM range(120) _(i);
INSERT INTO loans
SELECT
    row_number() OVER (ORDER BY p.id, month, book), p.id, book,
    DATE '2023-02-01' + to_days(30 * month) + to_hours(p.id + book), CASE plan WHEN 'basic' THEN 1 ELSE 9 END
FROM people p, range(6) _(month), unnest([p.id % 12, 12 + p.id % 3]) AS b(book);
"""


@pytest.fixture
def brief_calibration(monkeypatch):
    """Fit the listwise head on fewer rows, for speed."""
    monkeypatch.setattr(fitting, "CALIBRATION_CELLS", 2**13)


@pytest.fixture
def db(brief_calibration):
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        con.execute(LIBRARY_SQL)
        yield con


@pytest.fixture
def rows(db):
    return lambda sql: db.execute(sql).fetchall()


@pytest.fixture(scope="session")
def rtj(tmp_path_factory):
    """SQL arguments that select a small RT-J checkpoint with random weights."""
    from benchmarks.rtj_task import TINY_CONFIG, write_random_checkpoint

    return f"model := '{write_random_checkpoint(tmp_path_factory.mktemp('tiny'), TINY_CONFIG)}', cells := 256"
