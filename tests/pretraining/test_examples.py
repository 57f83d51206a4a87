"""The fits of one mined call share features, and never read the labels that they are tested on."""

from datetime import datetime

import numpy as np
import pytest

from duckrt.encoding.context import EncodingContext
from duckrt.pretraining import examples
from duckrt.pretraining.examples_function import fetch_examples, open_connection
from duckrt.pretraining.feature_cache import CachingContext
from duckrt.pretraining.mining import MinedQuery
from duckrt.pretraining.sources import SourceDatabase

pytestmark = pytest.mark.slow

DEALS_SQL = """
CREATE TABLE accounts AS SELECT id, ['north', 'south', 'east'][1 + id % 3] AS region FROM range(60) AS _(id);
CREATE TABLE deals AS
SELECT id, (hash(id) % 60)::BIGINT AS account_id, id % 17 AS amount, DATE '2020-01-01' + (id // 3)::INTEGER AS opened,
    CASE WHEN id < 800 THEN opened + (hash(id, 1) % 90)::INTEGER END AS closed,
    CASE WHEN closed IS NOT NULL THEN id % 2 = 0 END AS won
FROM range(1100) AS _(id)"""
SOURCE = SourceDatabase(
    "deals", ["accounts.id", "deals.id"], ["deals.account_id -> accounts.id"], ["deals.opened"], ["deals.won -> closed"]
)
ANCHOR = datetime(2020, 10, 1)


@pytest.mark.parametrize(
    ("query", "expected_binary_flags"),
    [
        (MinedQuery("accounts", "hash(count(deals.*) > 1, sum(deals.amount))", ANCHOR, {"horizon": "14 days"}), {0, 1}),
        (MinedQuery("deals", "time_until(deals.closed)", ANCHOR, {"horizon": "14 days", "steps": 4}), {1}),
        (MinedQuery("deals", "amount", None, {}), {0}),
    ],
)
def test_fetch_examples_shares_exact_features_and_hides_test_labels(query, expected_binary_flags, monkeypatch):
    compute_cached_features = CachingContext.compute_features
    encode_examples = examples._encode_examples
    binary_flags = set()

    def compare_features(context, *arguments):
        actual = compute_cached_features(context, *arguments)
        expected = EncodingContext.compute_features(context, *arguments)
        np.testing.assert_array_equal(actual.numbers, expected.numbers)
        assert actual.texts == expected.texts
        for links, ids in expected.ancestors.items():
            np.testing.assert_array_equal(actual.ancestors[links], ids)
        return actual

    def check_split(context, split, test_labels, is_binary):
        rows = split.query_rows
        assert split.last_label_time <= split.cutoff_time <= rows.cutoff_time.min()
        assert not context.graph.workspace.fetch_rows(
            f"FROM {split.visibility.label_table} JOIN test_rows USING (row, time) WHERE id < visible_label_count",
            test_rows={"row": rows.row_id, "time": rows.time, "visible_label_count": rows.visible_label_count},
        )
        binary_flags.add(is_binary)
        return encode_examples(context, split, test_labels, is_binary)

    monkeypatch.setattr(CachingContext, "compute_features", compare_features)
    monkeypatch.setattr(examples, "_encode_examples", check_split)
    with open_connection(thread_count=1) as con:
        con.execute(DEALS_SQL)
        parts = fetch_examples(con, SOURCE, query, "base")
    assert len(parts) >= 3
    assert binary_flags == expected_binary_flags
