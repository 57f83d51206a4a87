"""Fits end on a geometric grid of label times, and more often where the labels drift."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from duckrt.tasks.fit_times import find_fit_cutoff_times
from duckrt.tasks.label_tables import LabelTable

LABEL_COUNT = 9900  # just short of a grid point, with the one before it at 7,708
SHIFT_START = 8000


def find_cutoffs(labels, cutoff_times):
    """Label `i` becomes available at time `i`."""
    workspace = SimpleNamespace(fetch_arrow=lambda _: pa.table({"label": labels}))
    return find_fit_cutoff_times(workspace, LabelTable("labels", np.arange(len(labels))), np.array(cutoff_times))


def draw_labels(kind, shift, seed=0):
    values = np.random.default_rng(seed).normal(size=LABEL_COUNT) + shift * (np.arange(LABEL_COUNT) >= SHIFT_START)
    return {
        "skewed": np.exp(3 * values),
        "rare true": (values > 1.7).astype(float),
        "rare false": (values < 1.7).astype(float),
        "classes": np.round(values).astype(str),
    }[kind]


@pytest.mark.parametrize("kind", ["skewed", "rare true", "rare false", "classes"])
def test_only_drifting_labels_get_fits_between_grid_points(kind):
    assert set(find_cutoffs(draw_labels(kind, 0), range(SHIFT_START, LABEL_COUNT))) == {7707}
    assert find_cutoffs(draw_labels(kind, 1), [LABEL_COUNT])[0] > 0.96 * LABEL_COUNT


@pytest.mark.parametrize("seed", range(5))
def test_a_cutoff_depends_on_neither_later_labels_nor_other_rows(seed):
    labels = draw_labels("classes", 0.3, seed)
    times = np.random.default_rng(seed).integers(-1, LABEL_COUNT, 20)
    cutoffs = find_cutoffs(labels, times)
    assert (cutoffs <= times).all()
    assert cutoffs.tolist() == [find_cutoffs(labels[: time + 1], [time])[0] for time in times]
