from contextlib import closing

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from duckrt.common.workspace import Workspace
from duckrt.heads.gbdt import GbdtModel, merge_repeated_columns


@pytest.mark.slow
def test_gbdt_fits_a_few_dense_rows_among_empty_rows():
    """With this seed, LightGBM's sample misses enough of the dense rows to overflow a feature bundle."""
    rng = np.random.default_rng(8)
    features = np.full((24_000, 166), np.nan, np.float32)
    labels = np.zeros(24_000)
    dense_rows = rng.permutation(24_000)[:400]
    features[dense_rows] = rng.random((400, 166))
    labels[dense_rows] = features[dense_rows, 0] > 0.5
    with closing(Workspace(1, "1GB")) as workspace:
        model = GbdtModel.fit(features, labels, "binary", workspace, 20, extra_trees=False)
        scores = model.predict(features, workspace)
    assert roc_auc_score(labels[dense_rows], scores[dense_rows]) > 0.95


def test_a_model_of_repeated_columns_gives_the_same_scores_on_the_original_columns():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 12))
    labels = features[:, 0] * features[:, 1] + features[:, 11]
    columns = [*range(12), 0, 1, 0, 1]
    with closing(Workspace(1, "1GB")) as workspace:
        model = GbdtModel.fit(features[:, columns], labels, "l2", workspace, 20)
        merged = GbdtModel(merge_repeated_columns(model.model_text, columns), model.round_count)
        assert (merged.predict(features, workspace) == model.predict(features[:, columns], workspace)).all()
