"""The temporal split of the training rows on which ensemble weights and calibration are fitted."""

import numpy as np

MIN_TRAIN_ROWS = 80  # with fewer, nothing is held out and the transformer's output is used unchanged
VALIDATION_FRACTION = 0.25
# The range of the training fraction within which the split moves to a boundary between two timestamps.
MIN_TRAIN_FRACTION = 0.5
MAX_TRAIN_FRACTION = 0.9
MAX_EARLY_ROWS = 9000  # a validation model only sets hyperparameters, so it needs fewer rows


def find_validation_start(times: np.ndarray) -> int:
    """Return the index of the first validation row among ascending `times`, at a change of time if one is near."""
    default_start = int(len(times) * (1 - VALIDATION_FRACTION))
    boundaries = np.flatnonzero(np.diff(times) > 0) + 1
    nearest = boundaries[np.abs(boundaries - default_start).argmin()] if len(boundaries) else 0
    return int(nearest) if MIN_TRAIN_FRACTION <= nearest / len(times) <= MAX_TRAIN_FRACTION else default_start


def select_early_rows(validation_start: int) -> slice:
    """Select the rows that a validation model is fitted on: at most MAX_EARLY_ROWS before `validation_start`."""
    return slice(0, validation_start, validation_start // MAX_EARLY_ROWS + 1)
