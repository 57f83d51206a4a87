"""The input and output layout of the built-in model: cell roles, value channels and quantile levels.

Trained checkpoints depend on every value and on the order of the channels. Imports no torch.
"""

from enum import IntEnum

import numpy as np

VALUE_WIDTH = 8  # channels in the value of one cell
HISTORY_VALUE_WIDTH = 16  # channels of a history cell; a model that reads those pads the other cells with zeros
ROLE_COUNT = 24  # rows of the role embedding table, of which `Role` uses a prefix

# The number decoder outputs these quantiles of the standardized label.
QUANTILE_LEVELS = np.array([0.025, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.96, 0.99, 0.998])
MEDIAN_INDEX = 4


class Role(IntEnum):
    """The function of a cell in its context. The comments name the enum of the cell's value channels."""

    TARGET = 0  # masked, so it has no value
    BASE_RATE = 1  # BaseRateChannel
    ADDITIVE_SCORE = 2  # AdditiveScoreChannel
    FEATURE = 3  # FeatureChannel
    LABEL_FEATURE = 4  # FeatureChannel
    OWN_LABEL = 5  # LabelChannel
    PEER_LABEL = 6  # LabelChannel
    RANDOM_LABEL = 7  # LabelChannel
    ANCESTOR = 8  # RowChannel
    ANCESTOR_VALUE = 9  # ValueChannel
    EVENT = 10  # RowChannel
    EVENT_VALUE = 11  # ValueChannel
    DISTANT_VALUE = 12  # ValueChannel
    # The history cells. `encoding/history_values.py` defines their channels.
    HISTORY_LEVEL = 13  # decayed means of the entity's earlier windows
    RECENT_WINDOWS = 14  # the entity and its peers in each of the last five windows
    EARLIER_WINDOWS = 15  # the same, in five widening ranges of the windows before those
    PREVIOUS_CYCLE = 16  # the same, around the target window's position in the latest cycle
    SEASON = 17  # that position's level in all earlier cycles, and how well cycles have recurred


LABEL_ROLES = (Role.OWN_LABEL, Role.PEER_LABEL, Role.RANDOM_LABEL)
TABLE_ROLES = tuple(Role(value) for value in range(Role.ANCESTOR, Role.HISTORY_LEVEL))
HISTORY_ROLES = tuple(role for role in Role if role >= Role.HISTORY_LEVEL)


class BaseRateChannel(IntEnum):
    """The distribution of the training labels. For a binary task, P10, MEDIAN and P90 are zero."""

    BASELINE = 0  # half the logit of the positive rate, or the standardized minimum
    P10 = 1
    MEDIAN = 2
    P90 = 3
    POSITIVE_RATE = 4  # 2 × rate - 1; a number is positive if it exceeds the minimum label
    SAMPLE_SIZE = 5  # see `encode_sample_size`
    TIME_GAP = 6  # log1p of the time from the reference time to the query time, halved
    IS_INTEGER = 7


class AdditiveScoreChannel(IntEnum):
    """The additive model's prediction, which the transformer's shortcut passes to the decoders."""

    SCORE = 0  # half the logit, or the standardized label
    P10 = 1  # for a binary task, SCORE minus half the logit of the positive rate
    MEDIAN = 2
    P90 = 3
    POSITIVE_RATE = 4  # 2 × probability - 1
    EXPLAINED_VARIANCE = 5
    SAMPLE_SIZE = 6  # see `encode_sample_size`
    LOG_SCALE = 7  # the logarithm of the unit of the history cells, or 0 in a context without them


class FeatureChannel(IntEnum):
    """The target statistics of one aggregate feature."""

    TARGET_SHIFT = 0  # mean label in the feature's bin, relative to the overall mean
    RANK = 1
    STRENGTH = 2
    IS_MISSING = 3
    LABEL_VALUE = 4  # the feature's value, if it is itself a standardized label
    ADDITIVE_EFFECT = 5
    SLOPE = 6
    LOG_PRIOR = 7


class LabelChannel(IntEnum):
    """One past label, of the query row's entity, of a peer or of a random row."""

    VALUE = 0
    LOG_AGE = 1
    FAST_DECAY = 2  # exponential decay of the age over 1 time unit
    SLOW_DECAY = 3  # and over 5 time units
    IS_POSITIVE = 4
    RECENCY_RANK = 5
    PARENT_SIMILARITY = 6  # parents shared with the query row
    CATEGORY_SIMILARITY = 7  # categories shared with the query row


class RowChannel(IntEnum):
    """The cell that represents an ancestor or event row and its timestamp."""

    SLOPE = 0  # correlation of such rows with the label
    LOG_AGE = 1
    FAST_DECAY = 2
    SLOW_DECAY = 3
    RECENCY_RANK = 4
    PREVIOUS_GAP = 5  # time since the previous event
    NEXT_EVENT_TIME = 6  # when the next event would occur if that gap repeated
    NAME_SIMILARITY = 7  # between the cell's name and the target's name


class ValueChannel(IntEnum):
    """One column value of a sampled row."""

    EFFECT = 0  # the standardized value times the column's correlation with the label
    LOG_AGE = 1
    FAST_DECAY = 2
    SLOW_DECAY = 3
    STANDARDIZED_VALUE = 4  # halved
    ABSOLUTE_SLOPE = 5
    IS_CATEGORY = 6
    NAME_SIMILARITY = 7


def encode_sample_size(sample_size: int) -> float:
    """Map `sample_size` to the logarithmic scale of the SAMPLE_SIZE channels."""
    return float(np.log1p(sample_size) / 3 - 2)
