"""The report's verdict and its table of thresholds."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from duckrt.report.decisions import compute_thresholds
from duckrt.report.verdict import build_verdict


def build_scores(metric, values_by_method):
    return pa.Table.from_pylist(
        [
            {"anchor": datetime(2024, month, 1), "method": method, "metric": metric, "value": value, "rows": 100}
            for method, values in values_by_method.items()
            for month, value in enumerate(values, 1)
        ]
    )


@pytest.mark.parametrize(
    ("metric", "values_by_method", "expected"),
    [
        ("auroc", {"duckrt": [0.9], "trees": [0.95], "own_past": [0.8], "constant": [0.5]}, ("better", "own_past")),
        ("auroc", {"duckrt": [0.805], "own_past": [0.8]}, ("tied", "own_past")),
        ("auroc", {"duckrt": [None], "constant": [None]}, ("unknown", None)),
        ("mae", {"duckrt": [0.0], "constant": [0.0]}, ("tied", "constant")),
        # The baseline's mean is the higher one, but it is better in the only fold in which it has a score.
        ("mae", {"duckrt": [1, 9], "constant": [4, 12], "seasonal_naive": [None, 8]}, ("worse", "seasonal_naive")),
    ],
)
def test_verdict_compares_with_best_baseline_on_shared_folds(metric, values_by_method, expected):
    verdict = build_verdict(build_scores(metric, values_by_method), predicts_time=False)
    assert (verdict.outcome, verdict.baseline) == expected


@pytest.mark.parametrize("exponent", [0, 0.02, 1, 300])
def test_thresholds_agree_with_scikit_learn(exponent):
    random = np.random.default_rng(0)
    probabilities = random.random(2000) ** exponent
    actual = random.random(2000) < probabilities
    rows = compute_thresholds(pa.table({"probability": probabilities, "actual": actual}))
    assert len(rows) >= (4 if exponent else 1)
    for row in rows:
        is_flagged = probabilities >= row["threshold"]
        assert row["flagged_count"] == is_flagged.sum()
        assert row["precision"] == pytest.approx(metrics.precision_score(actual, is_flagged))
        assert row["recall"] == pytest.approx(metrics.recall_score(actual, is_flagged))
