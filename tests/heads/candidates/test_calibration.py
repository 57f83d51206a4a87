"""Multiclass calibration: no bias on noise, and no loss of real changes in the class frequencies."""

import numpy as np
import pyarrow as pa
import pytest

from duckrt.heads.candidates.calibration import compute_poststratification_weights

CLASS_FREQUENCIES = [[0.6, 0.2, 0.2], [0.25] * 4, [0.9, 0.07, 0.03], [0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05, 0.05]]
DRAW_COUNT = 16
QUERY_ROW_COUNT = 50


def predict_probabilities(con, classes, rng, is_ordered, head):
    """[query rows, classes], from a table with `classes` as labels and one uninformative column."""
    row_count = len(classes) + QUERY_ROW_COUNT
    columns = {
        "id": np.arange(row_count),
        "noise": rng.integers(50, size=row_count),
        "color": [f"class{index}" for index in classes] + [None] * QUERY_ROW_COUNT,
    }
    # The order of unordered labels is a hash of the anchor, which defaults to the current date.
    anchor_argument = ", anchor := '2025-01-01'"
    if is_ordered:
        offsets = np.minimum(np.arange(row_count), len(classes)) * np.timedelta64(6, "h")
        columns["created_at"] = np.datetime64("2022-01-01", "us") + offsets
        anchor_argument = ""
    con.execute("DROP TABLE IF EXISTS draws")
    con.from_arrow(pa.table(columns)).create("draws")
    call = f"SELECT probabilities FROM rt_predict('draws', 'color', head := '{head}'{anchor_argument})"
    maps = [row[0] for row in con.execute(call).fetchall()]
    return np.array([[row.get(f"class{index}", 0) for index in range(classes.max() + 1)] for row in maps])


@pytest.mark.slow
@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize(("label_count", "head"), [(150, "none"), (150, "auto"), (650, "none"), (650, "auto")])
def test_probabilities_on_noise_are_unbiased_over_many_draws(con, label_count, head, is_ordered):
    con.execute("SET threads = 1")
    biases = []
    for seed in range(DRAW_COUNT):
        rng = np.random.default_rng([seed, label_count])
        frequencies = CLASS_FREQUENCIES[seed % len(CLASS_FREQUENCIES)]
        classes = rng.choice(len(frequencies), label_count, p=frequencies)
        probabilities = predict_probabilities(con, classes, rng, is_ordered, head)
        biases.append(np.abs(probabilities.mean(0) - np.bincount(classes) / label_count).max())
    standard_error = 0.5 / np.sqrt(label_count)  # of a class frequency near 0.5
    assert np.mean(biases) < 1.25 * standard_error
    assert np.max(biases) < 3.5 * standard_error


@pytest.mark.slow
@pytest.mark.parametrize("head", ["none", "auto"])
def test_probabilities_follow_change_in_class_frequencies(con, head):
    probabilities = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        classes = np.concatenate([rng.choice(3, 450, p=[0.7, 0.2, 0.1]), rng.choice(3, 200, p=[0.1, 0.2, 0.7])])
        probabilities.append(predict_probabilities(con, classes, rng, True, head).mean(0))
    # Over all labels, the frequencies of the first and last class are 0.52 and 0.28.
    first_class, _, last_class = np.mean(probabilities, 0)
    assert first_class < 0.3
    assert last_class > 0.45


def test_poststratification_removes_sampling_error():
    classes = np.repeat([0, 1, 0, 1], [245, 155, 55, 45])
    rows = np.arange(400, 500)
    weights = compute_poststratification_weights(classes, rows, np.array([0.6, 0.4]))
    assert np.bincount(classes[rows], weights) == pytest.approx([60, 40])


def test_poststratification_keeps_drift():
    classes = np.repeat([0, 1, 0, 1], [290, 110, 10, 90])
    rows = np.arange(400, 500)
    weights = compute_poststratification_weights(classes, rows, np.array([0.6, 0.4]))
    assert np.bincount(classes[rows], weights) == pytest.approx([10, 90], abs=3)
