"""The notice that names a column which alone gives a near-perfect backtest."""

import re

import pytest


def fetch_named_columns(con, target, arguments=""):
    con.execute(f"FROM rt_evaluate('deals', '{target}', folds := 1, head := 'none'{arguments})").fetchall()
    notices = " ".join(notice for (notice,) in con.execute("FROM rt_notices()").fetchall())
    return set(re.findall(r"'([\w.]+)' alone predicts", notices))


@pytest.fixture
def deals(con):
    con.execute("""
        CREATE TABLE deals AS SELECT id, TIMESTAMP '2024-01-01' + to_hours(id * 5) AS created_at,
            hash(id) % 1000 AS size, hash(id || 'won') % 1000 < size AS is_won, if(is_won, 1 + id % 90, NULL) AS payout,
            'region ' || hash(id || 'region') % 3 AS region, region || '!' AS office, ln(1 + size) AS fee
        FROM range(600) _(id);
        CREATE TABLE contracts AS SELECT id AS deal_id, if(is_won, 'signed', 'void') AS paper FROM deals""")
    return con


@pytest.mark.parametrize(
    ("target", "expected"),
    [("is_won", {"deals.payout"}), ("size", {"deals.fee"}), ("region", {"deals.office"})],
)
@pytest.mark.slow
def test_copy_of_label_is_named(deals, target, expected):
    assert fetch_named_columns(deals, target) == expected


@pytest.mark.slow
def test_column_of_child_table_is_named(deals):
    arguments = ", anchor := '2025-01-01', exclude := ['deals.payout']"
    assert fetch_named_columns(deals, "is_won", arguments) == {"contracts.paper"}


@pytest.mark.slow
def test_ordinary_predictor_is_not_named(deals):
    assert fetch_named_columns(deals, "is_won", ", exclude := ['deals.payout']") == set()
