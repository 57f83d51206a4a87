"""`probability_defined` is fitted only if the statement reads it."""

import numpy as np
import pytest

from duckrt.common.protocol import SOURCE_ROW
from duckrt.pipeline import predict
from tests.support.small_shop import SCHEMA_ARGUMENTS

CALL = f"rt_predict('customers', 'max(orders.id)', '2024-05-01', horizon := '10 days', {SCHEMA_ARGUMENTS})"


@pytest.mark.parametrize(
    ("sql", "expected_value", "expected_task_count"),
    [
        (f"SELECT prediction FROM {CALL}", 7, 1),
        (f"WITH p AS MATERIALIZED (FROM {CALL}) SELECT max(median) FROM p", 7, 1),
        (f"SELECT probability_defined FROM {CALL}", 0.25, 2),
        (f"SELECT prediction FROM {CALL} WHERE probability_defined = 0.25", 7, 2),
        (f"SELECT p::JSON ->> 'probability_defined' FROM {CALL} p", "0.25", 2),
    ],
)
def test_second_task_runs_only_if_its_column_is_read(small_shop, monkeypatch, sql, expected_value, expected_task_count):
    tasks = []

    def predict_constants(database, task, backbone):
        tasks.append(task)
        integers = {name: np.ones(1, np.int64) for name in (SOURCE_ROW, "as_of", "step")}
        numbers = dict.fromkeys(("prediction", "median", "lower", "upper"), np.array([7.0]))
        return integers | numbers | {"probability": np.array([0.25])}

    monkeypatch.setattr(predict, "predict_task", predict_constants)
    assert small_shop.execute(sql).fetchall() == [(expected_value,)]
    assert len(tasks) == expected_task_count
