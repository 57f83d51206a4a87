"""Result columns for multiclass and ranking predictions."""

import json
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from duckrt.common.sorted_keys import find_sorted, rank_within_runs, select_top_k, unpack_keys

# Result columns by name. `query_index` maps each result row to its query row.
Predictions: TypeAlias = dict[str, np.ndarray]
# A class or an item, in its wire type.
LabelValue: TypeAlias = int | float | str

PROBABILITY_DECIMALS = 12


def concatenate_predictions(batches: list[Predictions]) -> Predictions:
    return {name: np.ma.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def build_class_predictions(classes: list[LabelValue], probabilities: np.ndarray) -> Predictions:
    """`probabilities` is [rows, classes]. The `probabilities` map is transferred as JSON."""
    rows = np.arange(len(probabilities))
    if not classes:
        nulls = np.full(len(rows), None)
        return {"query_index": rows, "prediction": nulls, "probability": nulls, "probabilities": nulls}
    probabilities = np.round(probabilities, PROBABILITY_DECIMALS)
    keys_json = json.dumps(classes)
    maps = [f'{{"keys":{keys_json},"values":{json.dumps(row)}}}' for row in probabilities.tolist()]
    top_classes = probabilities.argmax(1)
    return {
        "query_index": rows,
        "prediction": np.array(classes, object)[top_classes],
        "probability": probabilities[rows, top_classes],
        "probabilities": np.array(maps, object),
    }


def build_ranking_predictions(
    items: pa.Array, keys: np.ndarray, scores: np.ndarray, padding_keys: np.ndarray, k: int
) -> Predictions:
    """The top `k` items of each row.

    `keys` are sorted, packed (row, index into `items`) pairs, one for each of `scores`. `padding_keys` complete the
    lists of rows with fewer than `k` candidates, with score 0.
    """
    padding_keys = padding_keys[find_sorted(keys, padding_keys) < 0]
    rows, item_indices = unpack_keys(np.concatenate([keys, padding_keys]))
    padded_scores = np.concatenate([scores, np.zeros(len(padding_keys))]).astype(np.float32)
    top = select_top_k(rows, padded_scores, k)
    return {
        "query_index": rows[top],
        "rank": rank_within_runs(rows[top]) + 1,
        "prediction": items.take(item_indices[top]).to_numpy(zero_copy_only=False),
        "score": padded_scores[top].astype(np.float64),
    }
