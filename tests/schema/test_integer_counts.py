import duckdb
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckrt.schema.integer_counts import count_integer_values
from duckrt.schema.model import Column

MIN_BIGINT = -(2**63)
MAX_BIGINT = 2**63 - 1


def count_values(values):
    with duckdb.default_connection().cursor() as con:
        con.register("keys", pa.table({"c0": pa.array(values, pa.int64())}))
        return count_integer_values(lambda sql: con.execute(sql).fetchone(), (Column("id", "BIGINT", 0),), "FROM keys")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([MIN_BIGINT, -7, 0, MAX_BIGINT - 30]), st.lists(st.integers(0, 30), max_size=20))
def test_dense_values_are_counted_in_any_order(start, offsets):
    assert count_values([start + offset for offset in offsets]) == (len(offsets), len(set(offsets)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([MIN_BIGINT, 0, MAX_BIGINT], (3, 3)), ([0, 10**9, 10**9], None), ([10**9, 0], None)],
)
def test_sparse_values_are_counted_only_if_they_ascend(values, expected):
    assert count_values(values) == expected
