"""Integer columns that are categories."""

import numpy as np
import pytest

from duckrt.features.integer_codes import _has_value_effects

ROW_COUNT = 6000
VALUE_COUNT = 300


@pytest.mark.parametrize("seed", range(3))
def test_only_effects_that_generalize_make_a_column_a_category(seed):
    rng = np.random.default_rng(seed)
    row_ids = np.arange(ROW_COUNT)
    codes = rng.integers(VALUE_COUNT, size=ROW_COUNT)
    days = np.sort(codes)
    effects = rng.normal(size=VALUE_COUNT)
    noise = rng.normal(size=ROW_COUNT)
    assert _has_value_effects(codes, row_ids, effects[codes] / 2 + noise)
    assert not _has_value_effects(codes, row_ids, np.sin(codes / 50) + noise)
    assert not _has_value_effects(days, row_ids, effects[days] + noise)
    assert not _has_value_effects(codes, codes, effects[codes] + noise)  # each value has one owner


@pytest.mark.slow
def test_a_store_number_is_stored_and_explained_as_a_category(con):
    con.execute(f"""
        CREATE TABLE sales AS SELECT *, CASE WHEN id >= 100 THEN hash(store, 1) % 50 + hash(id, 2) % 9 END AS amount
        FROM (SELECT id, (hash(id) % {VALUE_COUNT})::INTEGER AS store FROM range(3000) AS _(id));
        CREATE TABLE model AS FROM rt_fit('sales', 'amount')""")
    error, is_store_shown = con.execute("""
        SELECT avg(abs(prediction - hash(store, 1) % 50 - 4)), bool_and(value = store::VARCHAR)
        FROM rt_explain('sales', 'amount', fitted := 'model', top := 1) JOIN sales USING (id)
        WHERE source_column = 'store'""").fetchone()
    assert error < 4  # it is 12.5 for a constant
    assert is_store_shown
