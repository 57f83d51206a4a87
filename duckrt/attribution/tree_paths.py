"""Tree path attribution: a feature is credited with the change in the node mean at each of its splits.

LightGBM's SHAP values cost many times as much as the rest of a ranking prediction. These cost about the same as it.
"""

from typing import Any

import numpy as np
from scipy import sparse

from duckrt.common.workspace import Workspace
from duckrt.heads.gbdt import GbdtModel
from duckrt.heads.lightgbm_binding import Booster

BATCH_ROWS = 4096

_TreeNode = dict[str, Any]  # as in LightGBM's JSON dump


def _annotate_means(node: _TreeNode) -> tuple[float, int]:
    """Set "mean" on every node, and return the mean and row count of `node`.

    The means come from the leaves, since LightGBM does not update inner values when it refits leaves to medians.
    """
    if "leaf_value" in node:
        node["mean"] = node["leaf_value"]
        return node["mean"], max(node.get("leaf_count", 1), 1)
    left_mean, left_count = _annotate_means(node["left_child"])
    right_mean, right_count = _annotate_means(node["right_child"])
    node["mean"] = (left_mean * left_count + right_mean * right_count) / (left_count + right_count)
    return node["mean"], left_count + right_count


def _fill_leaf_contributions(node: _TreeNode, path_contributions: np.ndarray, leaf_contributions: np.ndarray) -> None:
    if "leaf_value" in node:
        leaf_contributions[node.get("leaf_index", 0)] = path_contributions
        return
    for child in (node["left_child"], node["right_child"]):
        child_contributions = path_contributions.copy()
        child_contributions[node["split_feature"]] += child["mean"] - node["mean"]
        _fill_leaf_contributions(child, child_contributions, leaf_contributions)


class TreePathExplainer:
    def __init__(self, model: GbdtModel, workspace: Workspace) -> None:
        self._workspace = workspace
        self._booster = Booster(model.model_text)
        trees = self._booster.dump_trees()
        feature_count = self._booster.feature_count
        self.baseline = sum(_annotate_means(tree["tree_structure"])[0] for tree in trees) - model.logit_offset
        offsets = np.cumsum([0, *(tree["num_leaves"] for tree in trees)])
        self._leaf_offsets = offsets[:-1]  # [trees]
        self._leaf_contributions = np.zeros((offsets[-1], feature_count))  # [leaves of all trees, features]
        for tree, offset in zip(trees, self._leaf_offsets, strict=True):
            _fill_leaf_contributions(tree["tree_structure"], np.zeros(feature_count), self._leaf_contributions[offset:])

    def compute_contributions(self, features: np.ndarray) -> np.ndarray:
        """[rows, features]. Each row sums to its score minus `baseline`."""
        contributions = np.zeros(features.shape)
        for start in range(0, len(features), BATCH_ROWS):
            self._workspace.check_cancelled()
            batch = slice(start, start + BATCH_ROWS)
            leaves = self._booster.predict_leaves(features[batch]) + self._leaf_offsets  # [rows, trees]
            row_offsets = np.arange(len(leaves) + 1) * leaves.shape[1]
            shape = (len(leaves), len(self._leaf_contributions))
            leaf_indicators = sparse.csr_array((np.ones(leaves.size), leaves.ravel(), row_offsets), shape)
            contributions[batch] = leaf_indicators @ self._leaf_contributions
        return contributions
